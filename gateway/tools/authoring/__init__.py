"""Writing a policy and trying it out: what lies behind `onceward init` and `onceward policy`."""

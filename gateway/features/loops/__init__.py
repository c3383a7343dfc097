"""Warning and stopping a run that makes no progress."""

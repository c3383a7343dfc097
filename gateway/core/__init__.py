"""What a call is, and what it gets. No I/O."""

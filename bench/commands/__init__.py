"""Times a gateway's start and the commands, each at a usual size and at ten times that."""

"""What a run has declared that it will do."""

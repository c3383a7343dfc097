"""The transports by which clients reach the pipeline."""

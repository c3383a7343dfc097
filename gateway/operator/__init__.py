"""What operators see and do, through the API and the console."""

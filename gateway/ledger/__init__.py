"""The record of operations and runs that every feature shares."""

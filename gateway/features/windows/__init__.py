"""Giving each window of a client that names no run an unnamed run of its own."""

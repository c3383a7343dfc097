"""Asking an upstream about its state, before a write and after it."""

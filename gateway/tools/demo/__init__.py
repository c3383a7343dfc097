"""`onceward demo`: a shop that loses replies, a client that retries, and a real gateway between them."""

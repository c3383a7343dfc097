"""Questions that the gateway puts to the person at the client, where it would otherwise refuse a write."""

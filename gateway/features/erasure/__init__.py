"""Erasure: removes what the ledger holds about one subject, and keeps what stops a retry."""

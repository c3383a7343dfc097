"""The ledger's tables. Times are milliseconds since 1970, digests are SHA-256, and amounts are decimals in text."""

from gateway.db.tables import gateways, hourly_stats, operations, reviews, runs, usage
from gateway.db.tables.base import metadata

__all__ = ["gateways", "hourly_stats", "metadata", "operations", "reviews", "runs", "usage"]

"""Limits on what a run or a principal may do, and caps on totals."""

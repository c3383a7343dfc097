"""The database engine under the ledger: connections, transactions, tables and migrations."""

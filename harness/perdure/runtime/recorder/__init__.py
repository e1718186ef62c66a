"""Writes history and the ledger behind the journal."""

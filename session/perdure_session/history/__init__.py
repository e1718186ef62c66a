"""Session history: what was said and called, what it cost, and how sessions nest. `_ledger` builds on this."""

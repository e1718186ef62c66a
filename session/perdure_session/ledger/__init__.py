"""The run ledger: runs, events, telemetry, teams, claims and recovery. It shares the database of `_history`."""

"""Store protocols for agent loops other than Perdure's own, each in SQLite and in memory."""

"""Storage for Perdure. Nothing here is public: import from `perdure`.

codec/     values to JSON and back, and patches between them
journal/   the chain of checksummed records, group commit, and verified reading
storage/   the interface to a database, its rows, and the SQL that both databases share
sqlite/    the SQLite backend, and opening any SQLite file
postgres/  the PostgreSQL backend, with its connections and leases
system/    files, locks, fork and threads, on each operating system

`opening.py` chooses a backend, and `errors.py` has the errors that every package shares.
"""

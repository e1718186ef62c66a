"""A workspace in version 2 of the journal and of history, and the program that wrote it."""

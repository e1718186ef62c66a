"""A workspace in version 1 of every stored format, and the program that wrote it."""

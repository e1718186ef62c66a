"""Runs in version 1 of the journal that stopped amid concurrent calls, and the program that wrote them."""

"""Keeps credentials, and whatever comes from `deps`, out of stored errors and questions."""

from .references import put_back, searchable, take_out
from .secrets import HIDDEN, SECRETS, Search, Secrets, current_secrets, scrubbed

__all__ = [
    "HIDDEN",
    "SECRETS",
    "Search",
    "Secrets",
    "current_secrets",
    "put_back",
    "scrubbed",
    "searchable",
    "take_out",
]

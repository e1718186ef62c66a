"""Keeps credentials, and whatever comes from `deps`, out of stored errors and questions."""

from .deps_contents import names_a_credential
from .references import put_back, searchable, take_out
from .secrets import HIDDEN, SECRETS, Search, Secrets, current_secrets, scrubbed
from .tracebacks import traceback_of

__all__ = [
    "HIDDEN",
    "SECRETS",
    "Search",
    "Secrets",
    "current_secrets",
    "names_a_credential",
    "put_back",
    "scrubbed",
    "searchable",
    "take_out",
    "traceback_of",
]

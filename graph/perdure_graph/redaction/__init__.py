"""Keeps credentials, and whatever comes from `deps`, out of stored errors and questions."""

from .arguments import kept_for_undo, object_at, shown_arguments
from .deps_contents import SHORTEST_CREDENTIAL, names_a_credential
from .references import put_back, searchable, take_out
from .secrets import HIDDEN, SECRETS, Search, Secrets, current_secrets, scrubbed, texts_in
from .tracebacks import traceback_of

__all__ = [
    "HIDDEN",
    "SECRETS",
    "SHORTEST_CREDENTIAL",
    "Search",
    "Secrets",
    "current_secrets",
    "kept_for_undo",
    "names_a_credential",
    "object_at",
    "put_back",
    "scrubbed",
    "searchable",
    "shown_arguments",
    "take_out",
    "texts_in",
    "traceback_of",
]

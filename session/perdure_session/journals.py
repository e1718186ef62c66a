"""How the ledger learns of a Runtime's runs, which own the work that is begun inside them.

A Runtime imports this at its first commit, so it imports nothing heavy.
"""

from collections.abc import Collection
from typing import NamedTuple, Protocol

from perdure_checkpoint.system import in_forked_child

__all__ = ["OPEN", "RUN_PREFIX", "Caller", "Journal", "root_in"]

RUN_PREFIX = "run:"


class Caller(NamedTuple):
    """The code of a run that is calling the ledger."""

    run_id: str
    root_id: str
    call: str  # names its step or node, and is the same on every try
    attempt: str  # differs between tries

    @property
    def token(self) -> str:
        return f"{RUN_PREFIX}{self.root_id}:{self.call}:{self.attempt}"

    def repeats(self, token: str | None) -> bool:
        """Whether this is a later try of the code that has that token."""
        return token != self.token and (token or "").rpartition(":")[0] == self.token.rpartition(":")[0]


def root_in(token: str) -> str:
    return token.removeprefix(RUN_PREFIX).rsplit(":", 2)[0]


class Journal(Protocol):
    """The runs of one open Runtime."""

    @property
    def place(self) -> object:
        """Its workspace's folder, or its connections to PostgreSQL."""

    def caller(self) -> Caller | None:
        """None unless the calling code is inside one of these runs."""

    def ended(self, root_ids: Collection[str]) -> set[str]:
        """Those of these runs that can never go on."""


OPEN: set[Journal] = set()  # other threads change it, so iterate over a copy
in_forked_child(OPEN.clear)

"""The conformance suite. SQLite and PostgreSQL both pass it."""

from ._failure_checks import FailureChecks
from ._journal_checks import JournalChecks
from ._race_checks import RaceChecks
from ._store_checks import StoreChecks
from ._waiting_checks import WaitingChecks


class BackendSuite(JournalChecks, WaitingChecks, FailureChecks, RaceChecks, StoreChecks):
    """Under pytest, subclass it and give it a fixture named `backend`, new and empty. Elsewhere, call its `run`."""

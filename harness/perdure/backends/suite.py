"""The conformance suite. SQLite and PostgreSQL both pass it."""

from .failure_checks import FailureChecks
from .journal_checks import JournalChecks
from .race_checks import RaceChecks
from .store_checks import StoreChecks
from .waiting_checks import WaitingChecks


class BackendSuite(JournalChecks, WaitingChecks, FailureChecks, RaceChecks, StoreChecks):
    """Under pytest, subclass it and give it a fixture named `backend`, new and empty. Elsewhere, call its `run`."""

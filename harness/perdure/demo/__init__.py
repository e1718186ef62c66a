"""The app that `perdure demo` runs: a refund workflow as a user would write it, a bank, and a worker process."""

from .workflow import COMPLAINT, Services, Ticket, refund

__all__ = ["COMPLAINT", "Services", "Ticket", "refund"]

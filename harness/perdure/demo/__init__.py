"""`perdure demo`: a refund that survives a kill. `_workflow` is what a user would write; `_story` stages it."""

from .bank import Payment
from .workflow import COMPLAINT, Services, Ticket, refund

__all__ = ["COMPLAINT", "Payment", "Services", "Ticket", "refund"]

"""A bank outside the workflow. It pays whenever it is asked, so a repeated call would show in its ledger."""

import json
import threading
from dataclasses import asdict, dataclass
from pathlib import Path


@dataclass(frozen=True)
class Payment:
    receipt: str
    order: str
    cents: int
    reference: str


@dataclass(frozen=True)
class Bank:
    """With `replies` off, the money moves and the caller never hears of it, which is the worst moment to die."""

    ledger: Path
    replies: bool = True

    def refund(self, order: str, cents: int, reference: str) -> str:
        payment = Payment(f"R-{1001 + len(self.payments())}", order, cents, reference)
        with self.ledger.open("a") as file:
            file.write(json.dumps(asdict(payment)) + "\n")
        if not self.replies:
            threading.Event().wait()
        return payment.receipt

    def payments(self) -> list[Payment]:
        text = self.ledger.read_text() if self.ledger.exists() else ""
        return [Payment(**json.loads(line)) for line in text.split("\n")[:-1]]  # the last may be half written

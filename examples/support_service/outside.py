"""Stand-ins for the world outside: a bank and a chat. Each keeps a file, so that you can watch it."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FOLDER = Path(".perdure")
ACCOUNTS = {"sk-acme-5f1c9d27": "acme", "sk-globex-b83e04a6": "globex"}


def append_line(name: str, line: str) -> None:
    FOLDER.mkdir(exist_ok=True)
    with (FOLDER / name).open("a") as file:
        file.write(f"{line}\n")


def post_to_chat(channel: str, text: str) -> None:
    append_line("chat.log", f"#{channel} {text}")


@dataclass
class Bank:
    """It pays each time that it is asked, even for a reference that it has seen."""

    api_key: str

    def pay(self, order: str, cents: int, reference: str) -> None:
        payment = {"account": ACCOUNTS[self.api_key], "order": order, "cents": cents, "reference": reference}
        append_line("bank.log", json.dumps(payment))

    def payments(self) -> list[dict[str, Any]]:
        ledger = FOLDER / "bank.log"
        everyones = map(json.loads, ledger.read_text().splitlines() if ledger.exists() else [])
        return [payment for payment in everyones if payment["account"] == ACCOUNTS[self.api_key]]


@asynccontextmanager
async def connect_to_bank(api_key: str) -> AsyncIterator[Bank]:
    yield Bank(api_key)

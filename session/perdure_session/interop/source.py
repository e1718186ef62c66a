"""What a format offers to the importer."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..jsonl import Damage
from ..message import Message


@dataclass(frozen=True)
class Loaded:
    """`session` has the fields of a `Session` but its id and parent. Its `session_key` is the same under any name.

    `details` is what else the file says about the session, such as its recorded tools or its goal. `read_from`
    has for each message the row that it was made of, where the two can differ.
    """

    session: dict[str, Any]
    messages: Sequence[Message]
    skipped: Sequence[Damage]
    details: dict[str, Any]
    read_from: Sequence[Message] | None = None


@dataclass(frozen=True)
class Source:
    """One session, not yet read. `name` and `parent` are ids as its own format knows them."""

    path: Path
    name: str
    parent: str | None
    load: Callable[[], Loaded]


def digest(*parts: object) -> str:
    return hashlib.blake2b(json.dumps(parts, default=str).encode(), digest_size=8).hexdigest()


def is_partial(message: Message) -> bool:
    """Whether a message in history is a reply that was cut off."""
    return message.extra.get("interrupted") is True

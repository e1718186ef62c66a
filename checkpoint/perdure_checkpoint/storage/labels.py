"""Labels, which say whom a thread is for. They are stored as JSON with sorted keys, so equal labels are equal text."""

import json
from collections.abc import Mapping
from typing import TypeAlias

from ..errors import InvalidInput
from ..system import is_utf8

MOST_LABELS, LONGEST_NAME, LONGEST_VALUE = 16, 64, 256
NO_LABELS = "{}"  # as a request for none, where None asks for whatever the thread has. It is stored as None.

Labels: TypeAlias = Mapping[str, str]


def checked_labels(labels: object) -> dict[str, str]:
    if not isinstance(labels, Mapping):
        raise InvalidInput(f'labels is a dict of text, as in {{"tenant": "acme"}}, not {labels!r:.60}.')
    if len(labels) > MOST_LABELS:
        raise InvalidInput(f"There may be {MOST_LABELS} labels, and here are {len(labels):,}. Put the rest in context.")
    for name, value in labels.items():
        _require_text("A label's name", name, LONGEST_NAME)
        _require_text(f"The label {name!r}", value, LONGEST_VALUE)
    return json.loads(json.dumps(dict(labels), sort_keys=True))  # type: ignore[no-any-return]  # as plain text


def encode_labels(labels: Labels | None) -> str | None:
    return None if labels is None else json.dumps(checked_labels(labels), ensure_ascii=False, separators=(",", ":"))


def decode_labels(stored: str | None) -> dict[str, str]:
    return dict(json.loads(stored)) if stored else {}


def has_labels(stored: str | None, wanted: Labels) -> bool:
    return wanted.items() <= decode_labels(stored).items()


def labels_for(thread: str, wanted: str | None, existing: str | None) -> str | None:
    """What to store for a run or signal that asks for `wanted`. `existing` is None if the thread is new."""
    if None not in (wanted, existing) and wanted != existing:
        # It does not say which labels the thread has, since they may be another user's.
        raise InvalidInput(
            f"Thread {thread!r} has other labels than {decode_labels(wanted)}, and a thread's labels never change. "
            "Use another thread."
        )
    return None if (labels := existing or wanted) == NO_LABELS else labels


def _require_text(what: str, given: object, longest: int) -> None:
    if not isinstance(given, str) or not 0 < len(given) <= longest or "\0" in given or not is_utf8(given):
        remedy = "Shorten or correct it." if isinstance(given, str) else "Convert it with str(), or leave it out."
        raise InvalidInput(f"{what} must be text of 1 to {longest} characters, not {given!r:.60}. {remedy}")

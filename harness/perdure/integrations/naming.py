"""How a replay knows a run of an agent again: by its context and prompt, apart from any reading of the clock."""

import hashlib
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple, Self

from perdure_checkpoint.codec import canonical_bytes
from perdure_checkpoint.system import escape_surrogates

from ..agents import CallingNode, without_secrets
from .changes import Branch
from .origins import Origin
from .timestamps import has_date, split_timestamps

_LONGEST_SHOWN, _MOST_NAMES = 200, 50
_ID = re.compile(r"(id|pk|number|no|order|ticket|invoice|account|customer|user)s?(\[\d+])?$", re.IGNORECASE)
_STATE = re.compile(r"status|state|stage|phase|error|token", re.IGNORECASE)
_OF_ONE_TRY = re.compile(r"(request|run|session|trace|correlation|span)_?id$|idempotency|nonce", re.IGNORECASE)
_RANDOM = re.compile(r"[0-9a-f]{8}")


class Beginning(NamedTuple):
    """The result of the step with which a run begins."""

    token: str
    note: Any  # the adapter's
    prompt: str = ""  # as a person is shown it
    retried: str | None = None  # the id of the trail that it takes over
    may_be_a_repeat: bool = False

    @classmethod
    def read(cls, stored: Any) -> Self | None:
        """None for a value that a person gave as the step's outcome."""
        is_ours = isinstance(stored, list) and 2 <= len(stored) <= len(cls._fields) and isinstance(stored[0], str)
        return cls(*stored) if is_ours else None


class RunName:
    """The `Naming` of that step. A timestamp that the clock has shown during this try fits any recorded one."""

    def __init__(self, node: CallingNode, origin: Origin, context: Any) -> None:
        shape, timestamps = split_timestamps(origin.prompt, node.began)
        self.digest, self._agent = _digest(shape), origin.agent
        self.traits = {str(index): _digest(text) for index, (text, _) in enumerate(timestamps)}
        self.compared = {index: each for index, each in self.traits.items() if not timestamps[int(index)][1]}
        if context is not None and not node.is_long_lived(context):  # which holds what every job has done to it
            of_job = _naming_a_job(origin.contexts[0])
            self.traits, self.compared = self.traits | of_job, self.compared | of_job
        said = escape_surrogates(without_secrets(node.ctx, origin.said))
        self.shown = said if len(said) <= _LONGEST_SHOWN else f"{said[:_LONGEST_SHOWN]}…"
        self.replaces_another = False

    def mismatch(self, earlier: Any) -> str:
        return (
            f"ran {self._change(earlier)} A workflow runs again from its first line after a wait or a crash, and an "
            "agent's calls are found by its name, prompt and context, so going on could repeat them. Take whatever "
            "varies in those from ctx.uuid(), ctx.now() or a step. To go on with this run, resume it: you will be "
            "asked whether the two are the same job."
        )

    def question(self, earlier: Any) -> str:
        return (
            f"The workflow now runs {self._change(earlier)} Are they the same job? If so, the agent goes on from where "
            "it was, and repeats no call. If not, it starts anew, and each call that is not idempotent needs approval."
        )

    def note_other_work(self) -> None:
        self.replaces_another = True

    def _change(self, earlier: Any) -> str:
        before = began.prompt if (began := Beginning.read(earlier)) else ""
        other = (
            f"the prompt {before!r}" if before and before != self.shown else "another context, prompt or agent's name"
        )
        return f"agent {self._agent!r} with the prompt {self.shown!r}, where an earlier try had {other}."


def _naming_a_job(picture: Any) -> dict[str, str]:
    """A digest of each text and id in a context, by its place. Amounts and states may rightly differ on a replay."""
    found = dict(islice(_names_in(picture, ""), _MOST_NAMES))
    lasting = {path: name for path, name in found.items() if not (_OF_ONE_TRY.search(path) and _RANDOM.search(name))}
    return {_digest(path): _digest(name) for path, name in (lasting or found).items()}


def _names_in(value: Any, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict) and "$" in value:  # as the codec marks a type that JSON lacks
        yield from _names_in(value.get("v"), path) if value["$"] in ("uuid", "path", "tuple") else ()
    elif isinstance(value, Branch | dict):
        members = value.members if isinstance(value, Branch) else value["v"] if "@" in value else value
        for key, member in members.items() if isinstance(members, dict) else ():
            yield from () if _STATE.search(str(key)) else _names_in(member, f"{path}.{key}")
    elif isinstance(value, list):
        for index, member in enumerate(value):
            yield from _names_in(member, f"{path}[{index}]")
    elif type(value) is int and (not path or _ID.search(path)):
        yield path, str(value)
    elif type(value) is str and value and not has_date(value):
        yield path, value


def _digest(value: Any) -> str:
    return hashlib.blake2b(canonical_bytes(value), digest_size=8).hexdigest()

"""How a replay knows a run of an agent again: by its prompt, apart from any reading of the clock in that."""

import hashlib
from typing import Any, NamedTuple, Self

from perdure_checkpoint.codec import canonical_bytes
from perdure_checkpoint.system import escape_surrogates

from ..agents import CallingNode, without_secrets
from .origins import Origin
from .timestamps import split_timestamps

_LONGEST_SHOWN = 200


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

    def __init__(self, node: CallingNode, origin: Origin) -> None:
        shape, timestamps = split_timestamps(origin.prompt, node.began)
        self.digest, self._agent = _digest(shape), origin.agent
        self.traits = {str(index): _digest(text) for index, (text, _) in enumerate(timestamps)}
        self.compared = {index: each for index, each in self.traits.items() if not timestamps[int(index)][1]}
        said = escape_surrogates(without_secrets(node.ctx, origin.said))
        self.shown = said if len(said) <= _LONGEST_SHOWN else f"{said[:_LONGEST_SHOWN]}…"
        self.replaces_another = False

    def mismatch(self, earlier: Any) -> str:
        return (
            f"ran {self._change(earlier)} A workflow runs again from its first line after a wait or a crash, and an "
            "agent's calls are found by its name and prompt, so going on could repeat them. Take whatever varies in "
            "the prompt from ctx.uuid(), ctx.now() or a step. To go on with this run, resume it: you will be asked "
            "whether the two are the same job."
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
        other = f"the prompt {before!r}" if before and before != self.shown else "another prompt or agent's name"
        return f"agent {self._agent!r} with the prompt {self.shown!r}, where an earlier try had {other}."


def _digest(value: Any) -> str:
    return hashlib.blake2b(canonical_bytes(value), digest_size=8).hexdigest()

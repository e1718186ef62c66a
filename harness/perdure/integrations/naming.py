"""How a replay knows a run of an agent again: by its prompt, earlier messages, context and ids."""

import hashlib
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

from perdure_checkpoint.codec import canonical_bytes
from perdure_checkpoint.system import escape_surrogates

from ..agents import CallingNode
from .differences import MOST_SHOWN, shown_name, shown_place, shown_prompt
from .jobs import ID, Names, names_in
from .origins import Origin
from .timestamps import split_timestamps, without_times

_MOST_RECORDED = 10  # of the user's earlier messages


class Beginning(NamedTuple):
    """The result of the step with which a run begins."""

    token: str
    note: Any  # the adapter's
    prompt: str = ""  # as a person is shown it
    retried: str | None = None  # the id of the trail that it takes over
    may_be_a_repeat: bool = False
    agent: str = ""
    names: dict[str, list[str]] | None = None  # by the digest of its place: each one's digest, and an id's text too
    said: Sequence[str] = ()  # the digests of the user's last messages, which end with the prompt

    @classmethod
    def read(cls, stored: Any) -> Self | None:
        """None for a value that a person gave as the step's outcome."""
        is_ours = isinstance(stored, list) and 2 <= len(stored) <= len(cls._fields) and isinstance(stored[0], str)
        return cls(*stored) if is_ours else None


class UserMessages:
    """Tells another conversation from this one, which may have grown or been trimmed since an earlier try.

    It is another if a recorded message is gone, and an unknown one has come in its place.
    """

    def __init__(self, node: CallingNode, origin: Origin, ahead: Sequence[Beginning]) -> None:
        self._since, self._texts, self._ahead = node.began, [text for text in origin.said_before if text], ahead
        self.to_store = self._digests([*self._texts[-_MOST_RECORDED:], origin.said])

    def traits(self) -> dict[str, str]:
        return {digest_of(self.to_store): "this"} if self._texts else {}

    def compared(self) -> dict[str, str]:
        """Traits are compared only for equality. So this contradicts the trait of each record that does not fit."""
        namesakes = (began for began in self._ahead if began.said[-1:] == self.to_store[-1:])
        return {digest_of(began.said): "another" for began in namesakes if self.differ_from(began)}

    def differ_from(self, began: Beginning) -> bool:
        recorded, present = began.said[:-1], self._present
        if set(recorded).issubset(present):
            return False
        if recorded[-1] in present:  # what follows it has been added since
            present = present[: len(present) - present[::-1].index(recorded[-1])]
        return any(each not in recorded and each not in self._prompts_ahead for each in present)

    @cached_property
    def _present(self) -> list[str]:
        return self._digests(self._texts)

    @cached_property
    def _prompts_ahead(self) -> set[str]:
        """An earlier try may have added these to a stored history, and so pushed all else out of its window."""
        return {began.said[-1] for began in self._ahead if began.said}

    def _digests(self, texts: Sequence[str]) -> list[str]:
        return [digest_of(without_times(text, self._since)) for text in texts]


class RunName:
    """The `Naming` of that step. A timestamp that the clock has shown during this try fits any recorded one."""

    def __init__(
        self,
        node: CallingNode,
        origin: Origin,
        context: Any,
        set_by_tools: Collection[tuple[str, str]],
        ahead: Sequence[Beginning],
    ) -> None:
        """`set_by_tools` has the names that recorded calls put in a context. One that outlived their try has them.

        `ahead` has the runs that an earlier try began, and that this one has yet to come to.
        """
        shape, timestamps = split_timestamps(origin.prompt, node.began)
        self.digest, self._agent = digest_of(shape), origin.agent
        self.traits = {str(index): digest_of(text) for index, (text, _) in enumerate(timestamps)}
        self.compared = {index: each for index, each in self.traits.items() if not timestamps[int(index)][1]}
        self._node, ids = node, origin.ids
        self._names, self._lasting = Names.of(ids.names, "other ids", node.began, ids.fresh)
        if context is not None and not node.is_long_lived(context):  # which holds what every job has done to it
            names, lasting = Names.of(names_in(origin.contexts[0]), ".(the rest)", node.began)
            self._names |= names
            self._lasting |= {path: name for path, name in lasting.items() if (path, name) not in set_by_tools}
        self.traits |= {digest_of(path): digest_of(name) for path, name in self._names.items()}
        self.compared |= {digest_of(path): digest_of(name) for path, name in self._lasting.items()}
        self.messages = UserMessages(node, origin, ahead)
        self.traits |= self.messages.traits()
        self.compared |= self.messages.compared()
        self.shown = shown_prompt(node, origin)
        self.replaces_another = False

    def names_to_store(self) -> dict[str, list[str]]:
        """Only ids are stored as text. The rest of a context may be private."""
        return {
            digest_of(path): [digest_of(name), *([shown_name(self._node, path, name)] if ID.search(path) else ())]
            for path, name in self._names.items()
        }

    def mismatch(self, earlier: Any) -> str:
        return (
            f"ran {self._change(earlier)} A workflow runs again from its first line after a wait or a crash, and an "
            "agent's calls are found by its name, messages and context, so going on could repeat them. Take whatever "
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
        began = Beginning.read(earlier) or Beginning("", None)
        others = [f"the agent {began.agent!r}"] if began.agent not in ("", self._agent) else []
        others += [f"the prompt {began.prompt!r}"] if began.prompt not in ("", self.shown) else []
        now = [f"the prompt {self.shown!r}"]
        for path, before in list(self._changed_names(began.names or {}).items())[:MOST_SHOWN]:
            place = shown_place(self._node, path)
            now.append(f"{place} = {shown_name(self._node, path, self._names[path])}")
            others.append(f"{place} = {before[0]}" if before else f"another {place}")
        others += ["earlier messages that differ"] if self.messages.differ_from(began) else []
        other = " and ".join(others) or "another context, prompt or agent's name"
        return escape_surrogates(f"agent {self._agent!r} with {' and '.join(now)}, where an earlier try had {other}.")

    def _changed_names(self, stored: dict[str, list[str]]) -> dict[str, list[str]]:
        """By its place, the earlier text of each name that differs, if that was stored."""
        found = ((path, stored.get(digest_of(path))) for path in self._lasting)
        changed = [path.rstrip() for path, before in found if before and before[0] != digest_of(self._lasting[path])]
        return {path: stored.get(digest_of(path), [])[1:] for path in changed if path in self._names}


def digest_of(value: Any) -> str:
    return hashlib.blake2b(canonical_bytes(value), digest_size=8).hexdigest()

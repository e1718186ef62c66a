"""Tool specs, and the rules for which tools a turn sends and when a conversation's first messages may change.

Agents and transcripts both follow these rules. Agents import this module, so it imports nothing else of the package.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile, zip_longest
from typing import Any, Protocol, TypeAlias

from perdure_checkpoint.errors import InvalidInput

__all__ = [
    "ToolSnapshot",
    "ToolSpec",
    "Tools",
    "frozen_prefix_change",
    "prefix_length",
    "tools_after_turn",
    "tools_to_send",
]


@dataclass(frozen=True, init=False, repr=False)
class ToolSpec:
    """A tool as the model is told of it. Two are equal whatever the order of their keys."""

    name: str
    description: str
    # Held as text, so nothing can alter it. The order of keys is kept, because a provider's prompt cache sees it.
    _text: str = field(compare=False)
    _canonical: str

    def __init__(
        self, name: str, description: str = "", parameters: Any = None, *, extra: Mapping[str, Any] | None = None
    ) -> None:
        if not isinstance(name, str) or not name.strip() or not isinstance(description, str):
            raise InvalidInput(f"A tool needs a name and a description, both text, but the name given is {name!r}.")
        if parameters is None:
            parameters = {"type": "object", "properties": {}}
        fields = {"name": name, "description": description, "parameters": parameters}
        fields |= {key: value for key, value in (extra or {}).items() if key not in fields}
        try:
            text = json.dumps(fields, allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidInput(f"The tool {name!r} is not plain JSON: {error}. Give it a JSON Schema.") from error
        canonical = json.dumps(json.loads(text), sort_keys=True)
        self.__dict__.update(name=name, description=description, _text=text, _canonical=canonical)

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "ToolSpec":
        """Read `{name, description, parameters}`, keeping any other fields."""
        if not isinstance(fields, Mapping):
            raise InvalidInput(f"A tool is a ToolSpec or a dict with a name, not {type(fields).__name__}.")
        return cls(fields.get("name", ""), fields.get("description") or "", fields.get("parameters"), extra=fields)

    def to_json(self) -> dict[str, Any]:
        """A fresh dict of `name`, `description`, `parameters` and any other fields."""
        fields: dict[str, Any] = json.loads(self._text)
        return fields

    @property
    def parameters(self) -> Any:
        """A fresh copy of the JSON Schema of the arguments."""
        return self.to_json()["parameters"]

    def __repr__(self) -> str:
        return f"ToolSpec({self.name!r}, {self.description!r}, {self.parameters!r})"


Tools: TypeAlias = Iterable[ToolSpec | Mapping[str, Any]]


@dataclass(frozen=True, init=False)
class ToolSnapshot:
    """The tools of one turn, sorted by name.

    An `exact` set is sent as given for one turn, and is never merged, recorded or carried forward. `retained` names
    the tools that `merge` brought in, which the host may be unable to run.
    """

    tools: tuple[ToolSpec, ...]
    exact: bool
    retained: tuple[str, ...] = field(compare=False)

    def __init__(self, tools: Tools = (), *, exact: bool = False) -> None:
        by_name: dict[str, ToolSpec] = {}
        for tool in tools:
            spec = tool if isinstance(tool, ToolSpec) else ToolSpec.from_json(tool)
            if by_name.setdefault(spec.name, spec) != spec:
                raise InvalidInput(f"Two different tools are named {spec.name!r}. Rename one, or leave it out.")
        self.__dict__.update(tools=tuple(by_name[name] for name in sorted(by_name)), exact=exact, retained=())

    @classmethod
    def of(cls, tools: Tools) -> "ToolSnapshot":
        """`tools` itself if it is a snapshot, so that an exact one stays exact; otherwise an ordinary one."""
        return tools if isinstance(tools, ToolSnapshot) else cls(tools)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(tool.name for tool in self.tools)

    def merge(self, recorded: "ToolSnapshot | None") -> "ToolSnapshot":
        """These tools and the recorded ones that they omit. Where a name is in both, this set's tool wins."""
        if self.exact or recorded is None or recorded.exact:
            return self
        offered = set(self.names)
        kept = [tool for tool in recorded if tool.name not in offered]
        merged = ToolSnapshot([*self.tools, *kept])
        merged.__dict__.update(retained=tuple(tool.name for tool in kept))
        return merged

    def to_json(self) -> list[dict[str, Any]]:
        return [tool.to_json() for tool in self.tools]

    def __iter__(self) -> Iterator[ToolSpec]:
        return iter(self.tools)

    def __len__(self) -> int:
        return len(self.tools)


def tools_to_send(offered: Tools, recorded: ToolSnapshot | None, *, retain: bool = False) -> ToolSnapshot:
    """What a turn sends, given the host's tools and those that the conversation last recorded."""
    snapshot = ToolSnapshot.of(offered)
    return snapshot.merge(recorded) if retain else snapshot


def tools_after_turn(sent: ToolSnapshot, recorded: ToolSnapshot | None) -> ToolSnapshot | None:
    """The recorded tools once a turn that sent `sent` has succeeded. None means no record, unlike an empty set."""
    return recorded if sent.exact else ToolSnapshot(sent.tools)


class _Said(Protocol):
    @property
    def role(self) -> str: ...

    @property
    def content(self) -> object: ...


def prefix_length(messages: Sequence[_Said], recorded_count: int | None) -> int:
    """How many stored messages are the frozen prefix: the recorded count, or else the leading system messages."""
    if recorded_count is not None:
        return min(recorded_count, len(messages))
    return sum(1 for _ in takewhile(lambda message: message.role == "system", messages))


def frozen_prefix_change(stored: Sequence[_Said], wanted: Sequence[_Said], committed_turns: int) -> str | None:
    """In what way `wanted` would change a frozen prefix, or None if it may be used. A committed turn freezes it."""
    if committed_turns == 0:
        return None
    for number, (old, new) in enumerate(zip_longest(stored, wanted), 1):
        if old is None or new is None:
            return f"it has {len(wanted)} messages, and the stored one has {len(stored)}"
        if (old.role, old.content) != (new.role, new.content):
            return f"its message {number} differs from the stored one"
    return None

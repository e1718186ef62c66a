"""What nodes and routers return to say where a run goes next."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final, TypeAlias

START: Final = "__start__"
END: Final = "__end__"


@dataclass(frozen=True, slots=True)
class Send:
    """Runs `node` once with `arg` in place of the state."""

    node: str
    arg: Any


Route: TypeAlias = str | Send | Sequence[str | Send]


@dataclass(frozen=True, slots=True)
class Command:
    """An update together with where to go next. `goto` is among the node's `to`, and replaces the node's edges."""

    update: Mapping[str, Any] | None = None
    goto: Route | None = None

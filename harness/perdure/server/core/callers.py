"""Who is calling, and what each role may do."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Literal, TypeAlias

from perdure_checkpoint.errors import InvalidInput
from perdure_checkpoint.storage import checked_labels

Role: TypeAlias = Literal["viewer", "approver", "user", "admin"]
# `answer` is for an ask, and `approve` for an approval or an unknown outcome. `manage` is all the rest.
Action: TypeAlias = Literal["read", "answer", "approve", "submit", "signal", "cancel", "manage"]

ACTIONS_OF: dict[Role, set[Action]] = {
    "viewer": {"read"},
    "approver": {"read", "answer", "approve"},
    "user": {"read", "answer", "submit", "signal", "cancel"},
    "admin": {"read", "answer", "approve", "submit", "signal", "cancel", "manage"},
}


@dataclass(frozen=True)
class Caller:
    """What `authenticate` may return in place of a name.

    A `viewer` reads, and an `approver` also answers. A `user` reads, submits, signals, cancels and answers an `ask`.
    An `admin` does all. With `labels`, the caller finds only the threads that have them, and gives them to new ones.
    """

    name: str
    _: KW_ONLY
    role: Role
    labels: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise InvalidInput(f"A caller's name is text, not {self.name!r:.60}. To refuse a caller, return None.")
        if not isinstance(self.role, str) or self.role not in ACTIONS_OF:
            raise InvalidInput(f"There is no role {self.role!r:.60}. Use one of {', '.join(map(repr, ACTIONS_OF))}.")
        if self.labels is not None:
            object.__setattr__(self, "labels", checked_labels(self.labels))
            if not self.labels:
                raise InvalidInput("Empty labels would show this caller everyone's runs. If that is meant, give None.")

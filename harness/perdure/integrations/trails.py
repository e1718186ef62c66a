"""What a run of an agent has done, kept in memory so that a later run in the same try of the task can take it over.

Code that retries a whole agent would otherwise get new replies from the model, and so make each call again. A replay
builds the same trails, since it comes to the same errors and timeouts.
"""

from dataclasses import dataclass, field
from typing import Any, TypeAlias

from .calls import Result

Place: TypeAlias = tuple[int, str, int]  # how many replies came before a call, its id, and which occurrence of that


@dataclass
class Trail:
    contexts: list[Any]  # pictures of the run's context, at its start and at its end
    token: str = ""  # of the run that has it now
    note: Any = None
    replies: list[Any] = field(default_factory=list)
    decisions: dict[Place, Any] = field(default_factory=dict)  # of approvers
    steps: dict[Place, str] = field(default_factory=dict)  # the call id of each tool's step
    results: dict[Place, Result] = field(default_factory=dict)
    changes: dict[Place, list[Any]] = field(default_factory=dict)  # to the context
    errors: dict[Place, Result] = field(default_factory=dict)

    def add_reply(self, reply: Any) -> None:
        """The framework has evidently handled the errors before it, so they are results too."""
        self.replies.append(reply)
        self.results |= self.errors
        self.errors = {}

    def trim(self) -> bool:
        """Drop the replies after the last call of a tool, since a retry wants better ones. False if none came."""
        turns = [place[0] for place in (*self.steps, *self.results, *self.decisions)]
        del self.replies[max(turns, default=0) :]
        self.errors = {}
        return bool(turns)

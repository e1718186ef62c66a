"""What an agent's thread holds."""

from typing import Annotated, Any, Generic

from pydantic import BaseModel, ConfigDict, Field
from typing_extensions import TypedDict, TypeVar

from perdure_graph.state import append, merge

from ..conversation import Message

Output = TypeVar("Output", default=str)


class Internal(TypedDict, total=False):
    """What the agent's nodes tell each other. Keys may be added, so each is read with a default."""

    incoming: list[Message]  # where format 1 kept the input
    given_instructions: str  # the leading system messages of the latest input that had any
    written_instructions: dict[str, str]  # what each agent's instructions function has returned in this run
    needs_instructions: bool  # a handoff has gone to an agent whose instructions are a function
    exact_tools: list[str] | None
    run_from: int  # where the messages that followed this run's input start
    repairs: int
    has_detached: bool  # this run has gone on without the result of a call that was waiting
    continues: bool  # `messages` follow on from a conversation in the parent's state
    sent_from: int  # earlier messages are no longer sent


def queue(waiting: list[Message], more: list[Message]) -> list[Message]:
    """Queue an input behind those of runs that stopped before their first task. An empty update clears the queue."""
    return [*waiting, *more] if more else []


class AgentState(BaseModel, Generic[Output]):
    """The state of an agent's thread.

    `messages` only grows: trimming and compaction change what is sent, not what is kept, and `summary` stands for
    what is no longer sent. `output` is the last run's answer. `agent` has the conversation, which a handoff changes.
    `instructions` and `tools` are those that the thread has recorded. An input waits in `incoming` until a run's
    first task adds it to `messages`. `internal` is Perdure's own, and may change.
    """

    model_config = ConfigDict(defer_build=True)

    messages: Annotated[list[Message], append] = []
    output: Output | None = None
    agent: str | None = None
    instructions: str | None = None
    tools: list[dict[str, Any]] | None = None
    summary: str = ""
    # Not put in `messages` at once, since calls that the last run left open need their results first.
    incoming: Annotated[list[Message], queue] = Field(default=[], repr=False)
    internal: Annotated[Internal, merge] = Field(default=Internal(), repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle finds a class by its name, and `AgentState[str]` has none that can be imported."""
        return _blank_state, self.__pydantic_generic_metadata__["args"], self.__getstate__()


def _blank_state(*output: Any) -> AgentState[Any]:
    cls: Any = AgentState.__class_getitem__(output) if output else AgentState
    blank: AgentState[Any] = cls.__new__(cls)
    return blank

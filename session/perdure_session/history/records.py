"""What history holds and returns."""

from collections.abc import Iterator
from typing import Any, Literal

from ..database import Cost, Count, Id, Time
from ..message import Message, TokenUsage
from ..records import Record

SessionStatus = Literal["running", "completed", "failed", "interrupted"]


class Session(Record):
    """One conversation or run of an agent. A `cost_usd` of None is unknown."""

    id: Id
    agent_definition_id: str
    agent_definition_name: str
    session_key: str
    parent_session_id: str | None = None
    thread_id: str | None = None
    source_channel: str | None = None
    status: SessionStatus
    model: str | None = None
    turn_count: Count = 0
    input_tokens: Count = 0
    output_tokens: Count = 0
    cached_input_tokens: Count = 0
    cost_usd: Cost | None = None
    transcript_path: str | None = None
    started_at: Time
    ended_at: Time | None = None
    labels: dict[str, str] = {}

    def __hash__(self) -> int:
        return hash(self.id)  # since pydantic's own would fail on the dict


class SessionMessage(Record):
    """A message as history numbers it. `details` holds the other fields of a `Message`, such as its tool calls."""

    id: int
    session_id: str
    role: str
    content: str
    model: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cost_usd: float | None = None
    created_at: Time
    details: dict[str, Any] = {}

    def to_message(self) -> Message:
        """The message in the form that transcripts, file-backed sessions and stores take."""
        used = {"input": self.input_tokens, "output": self.output_tokens, "cost_usd": self.cost_usd}
        known = {name: value for name, value in used.items() if value is not None}
        # `details` leaves out zeros, and only the column tells a reply that was free from one of unknown cost.
        usage = TokenUsage.model_validate(known | self.details.get("usage", {})) if known else None
        columns = {"role": self.role, "content": self.content, "model": self.model, "timestamp": self.created_at}
        return Message.model_validate({**columns, **self.details, "usage": usage})


class SessionToolCall(Record):
    """A tool's call and its result."""

    id: int
    session_id: str
    message_id: int | None = None
    tool_name: str
    tool_input: str | None = None
    tool_output: str | None = None
    status: str
    duration_ms: int | None = None
    created_at: Time


class SessionPage(Record):
    """Some sessions, and how many there are on all pages."""

    sessions: list[Session]
    total: int


class Snippet(Record):
    """Plain text around a match. `matches` has the start and end of each matched term in `text`.

    `session_id` has the text, and `message_id` is the message that says it, or that asked for the tool call. `offset`
    is that message's place in `list_messages`, or with no message, the call's in `list_tool_calls`.
    """

    source: Literal["session", "message", "tool_call", "question"]
    source_id: int | None
    text: str
    matches: list[tuple[int, int]]
    score: float
    session_id: str = ""
    message_id: int | None = None
    offset: int | None = None
    question_id: str | None = None


class SearchPage(SessionPage):
    """A page of matching sessions, with each one's best snippets under its id, best first."""

    snippets: dict[str, list[Snippet]]


class Spending(Record):
    """Tokens and cost. If any part's cost is unknown, `cost_usd` is None and `known_cost_usd` sums the rest.

    `unpriced_tokens` are the input and output tokens of the parts whose cost is unknown.
    """

    sessions: int
    input_tokens: int
    output_tokens: int
    cost_usd: float | None
    known_cost_usd: float
    unpriced_tokens: int = 0


class CostLine(Spending):
    """The spending of one agent, model, day or value of a label. The key is None for no model, or no such label."""

    key: str | None


class SessionTree(Record):
    """A session and its descendants. `own` is what it spent itself, and `total` includes all below it."""

    session: Session
    own: Spending
    total: Spending
    children: list["SessionTree"]

    def walk(self) -> Iterator[tuple[int, "SessionTree"]]:
        """Each node with its depth, parents before their children."""
        stack: list[tuple[int, SessionTree]] = [(0, self)]
        while stack:
            depth, node = stack.pop()
            yield depth, node
            stack.extend((depth + 1, child) for child in reversed(node.children))


class ImportReport(Record):
    """How many rows an import added."""

    sessions: int = 0
    messages: int = 0
    tool_calls: int = 0


class RetentionReport(Record):
    """How many rows each prune removed. Those that went with their session are not counted."""

    sessions: int = 0
    messages: int = 0
    tool_calls: int = 0
    run_events: int = 0
    run_telemetry: int = 0

    @property
    def total(self) -> int:
        """The sum of the counts."""
        return self.sessions + self.messages + self.tool_calls + self.run_events + self.run_telemetry

"""What the API takes and returns. The field names are those of the library's own classes."""

import re
from collections.abc import Callable, Sequence
from datetime import date, datetime
from typing import Annotated, Any, Generic, Literal, TypeVar

from fastapi import Query
from pydantic import AfterValidator, AwareDatetime, BaseModel, BeforeValidator, ConfigDict, Field, field_validator

from perdure_checkpoint.storage import Holds, Overlap, Status

from ...display import plain
from ..core import KINDS, Answer, Code, Labels, Name, NodeStatus, RequestBody, TaskStatus, next_offset, parse_offset

S = TypeVar("S")
T = TypeVar("T")


def _written_as(pattern: str, complaint: str) -> BeforeValidator:
    """pydantic alone would take a number for a date, and `on` for true."""

    def check(value: Any) -> Any:
        if isinstance(value, str) and not re.fullmatch(pattern, value):
            raise ValueError(complaint)
        return value

    return BeforeValidator(check)


def _moment(value: Any) -> Any:
    """A strict field takes no text for a time, and a lax one would take a number."""
    return datetime.fromisoformat(value) if isinstance(value, str) else value


Day = Annotated[date | None, _written_as(r"\d{4}-\d\d-\d\d", "a day is written like 2030-12-31")]
Flag = Annotated[bool, _written_as("(?i)true|false", "it is true or false")]
Json = Annotated[Any, AfterValidator(plain)]
Count = Annotated[int, Field(ge=0, le=2**53)]
Amount = Annotated[float, Field(ge=0, le=1e15)]
Limit = Annotated[int, Query(ge=1, le=500, description="The most items on a page.")]
Wait = Annotated[float, Query(ge=0, le=60, description="Seconds to wait for the run to stop. It goes on regardless.")]


class _Response(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    @field_validator("*", mode="before")
    @classmethod
    def _encodable(cls, value: Any) -> Any:
        """Half of a surrogate pair, as in a file name that was not UTF-8, cannot be written as UTF-8."""
        return plain(value) if type(value) is str and not value.isascii() else value


class Limits(RequestBody):
    """Bounds on a run with its children. Null lifts one."""

    steps: Count | None = 10_000
    tokens: Count | None = None
    cost_usd: Amount | None = None
    seconds: Amount | None = None
    concurrency: Annotated[int, Field(ge=1, le=2**53)] = 256


class Submit(RequestBody):
    graph: Name
    input: Any = Field(
        default={}, description="A workflow's arguments, a graph's state, or an agent's text or messages."
    )
    thread: Name | None = None
    limits: Limits | None = None
    key: Name | None = Field(default=None, description="The same key gives the same run.")
    labels: Labels = None
    context: Any = Field(default=None, description="Kept with the run, for its nodes. Only an admin may give one.")
    at: Annotated[AwareDatetime, BeforeValidator(_moment)] | None = Field(default=None, description="Not before then.")
    priority: int = Field(default=0, description="Higher goes first. Only an admin may give one above 0.")
    on_busy: Literal["queue", "steer"] = Field(
        default="queue", description="With `steer`, an agent's unfinished run on the thread is given the input."
    )


class PutSchedule(RequestBody):
    graph: Name
    input: Any = {}
    cron: str
    tz: str = "UTC"
    overlap: Overlap = "skip"
    labels: Labels = None
    context: Any = None


class Erase(RequestBody):
    labels: dict[str, str]
    namespace: list[str] | None = None


class Cancel(RequestBody):
    undo: bool = Field(default=False, description="Undo the run's steps first. Only an admin may.")


class Resume(RequestBody):
    limits: Limits | None = Field(default=None, description="Those that are left out stay as they were.")
    update: dict[str, Any] | None = None


class Fork(RequestBody):
    update: dict[str, Any] | None = None
    thread: Name | None = None


class Signal(RequestBody):
    thread: Name
    name: Name
    value: Any = None
    labels: Labels = None


class Put(RequestBody):
    value: Any
    ttl: Annotated[float, Field(gt=0, le=36_500 * 86400)] | None = Field(
        default=None, description="Seconds until it expires."
    )
    if_version: Count | None = Field(default=None, description="Write only at this version. 0 stands for no item.")


class Page(_Response, Generic[T]):
    items: list[T]
    next: str | None = Field(description="The `cursor` of the next page, or null on the last.")


class TwoWayPage(Page[T], Generic[T]):
    previous: str | None = Field(description="The `cursor` of the page before, or null on the first.")


def page_at(cursor: str | None, limit: int, items: Sequence[S], response: Callable[[S], T]) -> TwoWayPage[T]:
    """A page of a list that is paged by position."""
    offset = parse_offset(cursor)
    return TwoWayPage(
        items=[response(each) for each in items[offset : offset + limit]],
        previous=str(max(offset - limit, 0)) if offset else None,
        next=next_offset(offset, limit, len(items)),
    )


class Spending(_Response):
    sessions: int
    input_tokens: int
    output_tokens: int
    cost_usd: float | None = Field(description="Null when some of it has no known price.")
    known_cost_usd: float
    unpriced_tokens: int


class Usage(_Response):
    steps: int
    input_tokens: int
    output_tokens: int
    cached_input_tokens: int
    tokens: int
    cost_usd: float | None = Field(description="Null when some of it has no known price.")
    seconds: float


class Question(_Response):
    id: str
    run_id: str
    kind: Literal["ask", "approval", "unknown_outcome"]
    prompt: str
    created_at: datetime
    expires_at: datetime | None = Field(description="From then on it takes no answer. Null if it has no deadline.")
    json_schema: Annotated[dict[str, Any], AfterValidator(plain)] = Field(alias="schema")
    tool: str | None
    arguments: Annotated[dict[str, Any] | None, AfterValidator(plain)]
    key: str | None
    operation_id: str | None
    rejected: str | None
    labels: dict[str, str]


class Counted(_Response):
    count: int


class StepInDoubt(_Response):
    run_id: str
    step: str
    key: str
    operation_id: str | None


class LateOutcome(_Response):
    """A step that ended after its run was cancelled."""

    run_id: str
    step: str
    key: str
    value: Json
    error: str | None


class RunLimits(_Response):
    steps: int | float | None
    tokens: int | float | None
    cost_usd: float | None
    seconds: float | None
    concurrency: int | float


class ListedRun(_Response):
    """`questions` and `usage` cover the run's children too."""

    id: str
    graph: str
    thread: str
    labels: dict[str, str]
    priority: int
    parent_id: str | None
    status: Status
    questions: list[Question]
    usage: Usage
    error: str | None
    created_at: datetime
    updated_at: datetime
    wake_at: datetime | None
    holds: Holds | None = Field(description="Why a failed run keeps its thread until it is resumed or cancelled.")
    held_by: str | None = Field(description="For a queued run, the failed run that it waits behind.")


class Run(ListedRun):
    state: Json
    output: Json
    context: Json
    limits: RunLimits | None = Field(description="Null until the run starts, and once it has been pruned.")
    traceback: str | None
    waiting_for: list[str] = Field(description="The names of the signals that it and its children wait for.")
    unknown_outcomes: list[StepInDoubt]
    late_outcomes: list[LateOutcome]
    undone: Annotated[list[str], AfterValidator(plain)] = Field(
        description="The names of the steps that were undone, in the order in which they were."
    )


class ClosedQuestion(_Response):
    question: Question
    status: Literal["answered", "expired", "withdrawn"]
    answer: Answer | None = Field(description="As it would be sent, with whom it is `by`. Null unless it was answered.")
    at: datetime | None


class PlanStep(_Response):
    text: str
    status: Literal["todo", "doing", "done"]


class Plan(_Response):
    goal: str
    steps: list[PlanStep]


class RunInFull(Run):
    plan: Plan | None = Field(description="That of an agent with the `Plan` toolset.")
    answers: list[ClosedQuestion] = Field(description="Of the run and its children, in the order of their asking.")
    spending: Spending | None = Field(description="Only if `usage` has no cost: the part of that which is known.")
    forked_from: str | None = Field(description="For a fork, the id of the checkpoint that it began at.")
    why_not_resumable: str | None = Field(description="For a failed run, why this server would not resume it.")


class ListedTask(_Response):
    id: int
    node: str
    status: TaskStatus
    retries: int
    error: str | None = Field(description="The latest, even if a retry then went well.")


class Call(_Response):
    kind: Literal["step", "child", "join", "question", "signal"]
    name: str
    status: Literal["unfinished", "completed", "failed"]
    arguments: Any = Field(description="Only for a step of a task that failed, and without what came from `deps`.")
    result: Any
    error: str | None
    run_id: str | None = Field(description="Of a child, which `join` waits for.")
    question_id: str | None


class TaskFailure(_Response):
    at: datetime
    error: str
    traceback: str | None
    retried: bool


class Task(_Response):
    id: int
    node: str
    state: Any = Field(description="What it saw on its latest try.")
    is_sent: bool = Field(description="Whether a `Send` gave it `argument` in place of the state.")
    argument: Any
    scheduled_at: str | None = Field(description="The id of the checkpoint of the task that led to it.")
    calls: list[Call]
    failures: list[TaskFailure]


class Confirmed(_Response):
    runs: int = Field(description="How many restored runs may now go on without asking.")


class Erased(_Response):
    runs: int = Field(description="How many went, children included.")


class Schedule(_Response):
    name: str
    graph: str
    input: Json
    cron: str
    tz: str
    overlap: Overlap
    labels: dict[str, str]
    context: Json
    next_at: datetime | None
    last_at: datetime | None
    last_run_id: str | None
    skipped: int = Field(description="How many ticks found the last run unfinished.")


class Delivery(_Response):
    run: Run | None = Field(description="The root run that took the signal, or null if it is kept for later.")


class Edge(_Response):
    source: str
    target: str
    kind: Literal["always", "router", "goto"]


class Graph(_Response):
    name: str
    version: int
    kind: str
    nodes: list[str]
    edges: list[Edge]


class ServedGraph(Graph):
    input_schema: Annotated[dict[str, Any], AfterValidator(plain)] = Field(description="Empty if it is not known.")


class RunGraph(Graph):
    statuses: dict[str, NodeStatus] = Field(description="For each node, the most urgent status among its tasks.")


class ListedCheckpoint(_Response):
    id: str
    run_id: str
    thread: str
    node: str
    created_at: datetime


class Change(_Response):
    path: list[str]
    kind: Literal["added", "removed", "replaced", "appended"]
    before: Any
    after: Any = Field(description="For `appended`, only the new items.")


class Checkpoint(ListedCheckpoint):
    state: Any
    changes: list[Change]


class ToolCall(_Response):
    id: str
    name: str
    arguments: str


class Message(_Response):
    role: str
    content: str
    timestamp: datetime | None
    model: str | None
    tool_calls: list[ToolCall]
    tool_call_id: str | None
    tool_name: str | None
    tool_args: str | None
    tool_is_error: bool


class ListedModelCall(_Response):
    number: int = Field(description="Its place among the calls of the run that was asked for, from 1.")
    run_id: str
    task_id: int
    agent: str
    model: str | None
    at: datetime
    is_summary: bool
    usage: Usage
    reply: Json = Field(description="The model's message. Null if the call failed, or its process died.")
    error: str | None


class ModelRequest(_Response):
    instructions: str
    messages: Json
    tools: Json
    output_schema: Json


class ModelCall(ListedModelCall):
    request: ModelRequest


class Snippet(_Response):
    source: Literal["session", "message", "tool_call", "question"]
    text: str
    matches: list[tuple[int, int]] = Field(description="The start and end of each match, in code points.")
    session_id: str = Field(description="The session that has the text, which may be an earlier one of the thread.")
    message_id: int | None
    offset: int | None = Field(
        description="With a `message_id`, the `cursor` at which its messages begin with that one."
    )
    question_id: str | None


class Match(_Response):
    """A session of history. A run's session has the run's id."""

    id: str
    agent: str
    thread: str | None
    labels: dict[str, str]
    status: Literal["running", "completed", "failed", "interrupted"]
    started_at: datetime
    snippets: list[Snippet]


class Cost(Spending):
    key: str | None


class Item(_Response):
    namespace: list[str]
    key: str
    value: Any
    version: int
    created_at: datetime
    updated_at: datetime
    expires_at: datetime | None
    score: float | None


class Address(_Response):
    namespace: list[str]
    key: str


class ItemPage(Page[Item]):
    damaged: list[Address] = Field(description="Items in this stretch of the store that cannot be read.")


class Stored(_Response):
    version: int


class Deleted(_Response):
    deleted: bool


class Error(_Response):
    code: Code
    message: str = Field(description="The cause.")
    remedy: str
    first_answer: Answer | None = Field(
        default=None, description="With `already_answered`, unless the question was withdrawn or expired."
    )
    expired: bool | None = Field(default=None, description="With `already_answered`: whether its time ran out.")
    repeated: bool | None = Field(default=None, description="True if the first answer is this one, by this person.")


class Failure(_Response):
    error: Error


def failures(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """A route's `responses`."""
    return {
        status: {"model": Failure, "description": ", ".join(code for code in KINDS if KINDS[code][0] == status)}
        for status in statuses
    }

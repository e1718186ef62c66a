"""The tools with which a model follows the agents that it has started in the background."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Annotated, Any

from pydantic import Field

from perdure_checkpoint.errors import NotFound
from perdure_checkpoint.storage import UNFINISHED, RunRow
from perdure_graph.calls import current_step
from perdure_graph.runs import RunFailed

from ...context import Context
from ..conversation import Message
from ..engine import STAND_IN, BackgroundRuns, StoredRuns, has_calls, is_detached, join_until_steered, pure_step
from ..tools import Tool, as_text
from .members import has_tool_middleware
from .parent_conversation import conversation_of
from .stopped_runs import report_on_child
from .task_marks import ENDINGS, GONE, heading, open_tasks, tasks_in

_IN_DOUBT = (
    "one of its calls may or may not have taken effect, and a person is finding that out. Do not have that work done "
    "again. Until it is settled, the task cannot be cancelled and its agent takes no new task."
)


async def check_task(ctx: Context, task_id: str) -> str:
    """Say how a background task stands, with its result if it has ended. It does not wait."""
    await BackgroundRuns(ctx).keep_going(row := await _task(ctx, task_id))
    return await _report(ctx, row)


async def wait_for_task(ctx: Context, task_id: str, seconds: Annotated[float, Field(ge=0)] | None = None) -> str:
    """Wait for a background task to end, and give its result. A new message ends the wait.

    Args:
        seconds: The longest to wait.
    """
    return await _report(ctx, await _task(ctx, task_id))


async def message_task(ctx: Context, task_id: str, message: str) -> str:
    """Send a message to a background task that is still at work. It reads it before its next tool call."""
    if await BackgroundRuns(ctx).send(await _task(ctx, task_id), message, current_step().key):
        return "The message has been sent."
    return "The task has ended, and did not get the message."


async def cancel_task(ctx: Context, task_id: str) -> str:
    """Stop a background task for good, and say what it had done."""
    runs, row = BackgroundRuns(ctx), await _task(ctx, task_id)
    if not await runs.in_doubt([row.id], row.graph):  # a cancel would withdraw the question, and leave it unsettled
        await runs.cancel(row)
    return await _report(ctx, await _task(ctx, task_id))


class TaskTool(Tool[..., str]):
    def __init__(self, fn: Callable[..., Any]) -> None:
        super().__init__(fn, idempotent=True)


class WaitTool(TaskTool):
    """A step cannot wait durably, so the wait comes first, and the step then reads the task."""

    async def _perform(
        self, ctx: Context, shown: Mapping[str, Any], values: Mapping[str, Any], *args: Any, **options: Any
    ) -> Any:
        task_id = values["task_id"]
        if await pure_step(ctx, "task can go on", partial(_can_go_on, ctx, task_id)):
            with suppress(TimeoutError, RunFailed):
                await join_until_steered(ctx, task_id, values.get("seconds"))
        return await super()._perform(ctx, shown, values, *args, **options)


TASK_TOOLS = (TaskTool(check_task), WaitTool(wait_for_task), TaskTool(message_task), TaskTool(cancel_task))


async def has_ended_tasks(ctx: Context, messages: Sequence[Message]) -> bool:
    """For a task that has not begun its work. It commits nothing, and a replay may get another answer."""
    if has_calls(ctx) or not (told := open_tasks(messages)) or STAND_IN.get():
        return False
    return bool(await _newly_ended(ctx, told))


async def has_task_in_doubt(ctx: Context, graph: str) -> bool:
    """Whether a task that this conversation gave to that agent has an unknown outcome."""
    if STAND_IN.get() or not (told := open_tasks(conversation_of(ctx))):  # a recording has the refusal
        return False
    return await BackgroundRuns(ctx).in_doubt(list(told), graph)


async def ended_tasks(ctx: Context) -> dict[str, str]:
    """A report on each task whose ending the model has not been told of."""

    async def read() -> dict[str, str]:
        reports = {}
        for task_id in await _newly_ended(ctx, told):
            if (row := await BackgroundRuns(ctx).own(task_id)) is None:
                why = "It was deleted, or belongs to the thread that this conversation was copied from."
                reports[task_id] = f"{heading(task_id, GONE)}: its result will not come here. {why}"
            elif row.status in ENDINGS:
                reports[task_id] = await _report(ctx, row)
        return reports

    if not (told := open_tasks(conversation_of(ctx))):
        return {}
    reports: dict[str, str] = await pure_step(ctx, "ended tasks", read)
    return reports


async def _newly_ended(ctx: Context, told: dict[str, str]) -> list[str]:
    now = await BackgroundRuns(ctx).statuses(list(told))
    return [task_id for task_id, last in told.items() if now.get(task_id, GONE) not in (last, *UNFINISHED)]


async def _task(ctx: Context, task_id: str) -> RunRow:
    """An input can bring any messages, so the conversation's word for it is not enough."""
    is_known = is_detached(ctx) or task_id in tasks_in(conversation_of(ctx))
    if is_known and (row := await BackgroundRuns(ctx).own(task_id)):
        return row
    raise NotFound(f"This conversation has no task {task_id!r:.80}. Use an id that starting a task gave you.")


async def _can_go_on(ctx: Context, task_id: str) -> bool:
    runs, row = BackgroundRuns(ctx), await _task(ctx, task_id)
    return row.status in UNFINISHED or (await runs.stopped_at_limit(row) and await runs.shares_limits(row))


async def _report(ctx: Context, row: RunRow) -> str:
    runs, head = BackgroundRuns(ctx), heading(row.id, row.status)
    if row.status == "completed":
        stored = StoredRuns(ctx, Message)
        return f"{head}:\n{as_text(await stored.in_thread(stored.output_of, row))}"
    is_in_doubt = await runs.in_doubt([row.id], row.graph)
    if row.status in UNFINISHED:
        if is_in_doubt:
            return f"{head}: {_IN_DOUBT} A later message will give its result."
        doing = "waiting for a person" if await runs.has_questions(row) else "still at work"
        return f"{head}: it is {doing}. A later message will give its result."
    done = await report_on_child(row.id, ctx, has_tool_middleware=has_tool_middleware(runs.graph_of(row)))
    report = f"{head}: {row.error or 'it gave no answer.'}\n{done.text}"
    if is_in_doubt:
        return f"{report}\nAs listed, {_IN_DOUBT}"
    if not await runs.stopped_at_limit(row):
        return report
    if await runs.shares_limits(row):
        return f"{report}\nDo not start it again: wait_for_task continues it where it stopped."
    return f"{report}\nIt met the limit of the earlier run that started it, and only a person can let it go on."

"""Commands that start, continue and end runs. Their exit status says where the run stands afterwards."""

import signal as signals
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Annotated, Any, NoReturn, cast

import typer

from perdure_checkpoint.errors import InvalidInput, ThreadBusy
from perdure_checkpoint.storage import UNFINISHED
from perdure_graph.definition import Graph
from perdure_graph.errors import LimitExceeded
from perdure_graph.functions import Workflow
from perdure_graph.runs import Limits, Run, RunFailed, schema_of
from perdure_graph.state import fields_of

from ..runtime import Runtime, own_handlers
from .internals import converts_input, is_agent, was_undone
from .loader import source_location
from .reading import RunId, Thread, note_if_undoing, run_or_latest
from .settings import open_runtime, settings_of
from .terminal import (
    DONE,
    FAILED,
    WAITING,
    AsJson,
    Board,
    complain,
    note,
    on_terminal,
    print_json,
    print_result,
    print_traceback,
    showing,
    watching,
)
from .values import (
    parse_caps,
    parse_context,
    parse_labels,
    parse_moment,
    parse_seconds,
    read_for_agent,
    read_json,
    read_json_or_text,
    read_object,
)
from .views import print_run, print_runs, run_json, warning_fields, with_cli_options

GraphName = Annotated[str, typer.Argument(metavar="GRAPH", help="The name of a workflow, graph or agent in the app.")]
Input = Annotated[str | None, typer.Argument(metavar="INPUT", help="JSON, or text for an agent; @FILE; - for stdin.")]
OnThread = Annotated[str | None, typer.Option("--thread", metavar="ID", help="The thread to run on.")]
Update = Annotated[str | None, typer.Option("--update", metavar="JSON", help="Change these fields of the state.")]
MaxSteps = Annotated[int | None, typer.Option("--max-steps", metavar="N", min=0, help="Limit the tasks.")]
MaxTokens = Annotated[int | None, typer.Option("--max-tokens", metavar="N", min=0, help="Limit the tokens.")]
MaxCost = Annotated[float | None, typer.Option("--max-cost", metavar="USD", min=0, help="Limit the cost.")]
MaxSeconds = Annotated[float | None, typer.Option("--max-seconds", metavar="N", min=0, help="Limit the working time.")]
MaxTasks = Annotated[int | None, typer.Option("--concurrency", metavar="N", min=1, help="Limit the tasks at once.")]
Grace = Annotated[
    str, typer.Option("--grace", metavar="TIME", help="How long running steps get after SIGTERM or Ctrl-C.")
]
Labels = Annotated[
    list[str] | None, typer.Option("--label", metavar="NAME=VALUE", help="Whom the thread is for. Repeatable.")
]
Context = Annotated[str | None, typer.Option("--context", metavar="VALUE", help="ctx.context: JSON or text; @FILE.")]
Per = Annotated[
    list[str] | None, typer.Option("--per", metavar="LABEL=N", help="Runs at once for each value of a label.")
]
WebhookUrl = Annotated[
    str | None, typer.Option("--webhook", metavar="URL", help="Post notices here, signed. The URL, or @FILE.")
]

_MAX_WATCHED = 8  # runs whose progress `recover` shows
_LIMIT_FLAGS = {
    "steps": "--max-steps N",
    "tokens": "--max-tokens N",
    "cost_usd": "--max-cost USD",
    "seconds": "--max-seconds N",
}


def run(
    ctx: typer.Context,
    name: GraphName,
    given: Input = None,
    thread: OnThread = None,
    on_busy: Annotated[
        str, typer.Option("--on-busy", metavar="WHAT", help="If the thread is busy: reject, queue, replace or steer.")
    ] = "reject",
    labels: Labels = None,
    context: Context = None,
    steps: MaxSteps = None,
    tokens: MaxTokens = None,
    cost: MaxCost = None,
    seconds: MaxSeconds = None,
    concurrency: MaxTasks = None,
    as_json: AsJson = False,
) -> None:
    """Run a workflow, graph or agent until it completes or waits."""
    graph = settings_of(ctx).app.graph(name)
    value, limits = input_for(graph, given), Limits(**_limits(steps, tokens, cost, seconds, concurrency))
    options = {"on_busy": on_busy, "labels": parse_labels(labels), "context": parse_context(context)}
    with open_runtime(ctx, app=True, create=True) as rt:
        start: Callable[..., Run[Any]] = _run_with_progress if on_terminal() else Runtime.run
        finish(ctx, lambda: start(rt, graph, value, thread=thread, limits=limits, **options), as_json)


def submit(
    ctx: typer.Context,
    name: GraphName,
    given: Input = None,
    thread: OnThread = None,
    on_busy: Annotated[
        str, typer.Option("--on-busy", metavar="WHAT", help="If the thread is busy: queue, or steer an agent.")
    ] = "queue",
    key: Annotated[str | None, typer.Option("--key", metavar="KEY", help="The same key gives the same run.")] = None,
    labels: Labels = None,
    context: Context = None,
    at: Annotated[
        str | None, typer.Option("--at", metavar="WHEN", help="Not before this: 2030-01-31T09:00, or 15m from now.")
    ] = None,
    priority: Annotated[int, typer.Option("--priority", metavar="N", help="Workers take a higher one first.")] = 0,
    steps: MaxSteps = None,
    tokens: MaxTokens = None,
    cost: MaxCost = None,
    seconds: MaxSeconds = None,
    concurrency: MaxTasks = None,
    as_json: AsJson = False,
) -> None:
    """Queue a run for a worker, and print its id."""
    graph = settings_of(ctx).app.graph(name)
    value, limits = input_for(graph, given), Limits(**_limits(steps, tokens, cost, seconds, concurrency))
    whose, shared = parse_labels(labels), parse_context(context)
    moment = None if at is None else parse_moment(at, "--at")
    with open_runtime(ctx, app=True, create=True, notify=False) as rt:
        queued = rt.submit(
            graph,
            value,
            thread=thread,
            limits=limits,
            key=key,
            labels=whose,
            context=shared,
            at=moment,
            priority=priority,
            on_busy=cast(Any, on_busy),  # which `submit` checks
        )
        print_result(as_json, run_json(queued), queued.id)


def wait(
    ctx: typer.Context,
    run_id: RunId,
    timeout: Annotated[str | None, typer.Option("--timeout", metavar="TIME", help="Give up after this: 90s.")] = None,
    as_json: AsJson = False,
) -> None:
    """Wait until a run ends or asks. With an app, execute it here if nobody else does."""
    seconds = None if timeout is None else parse_seconds(timeout, "--timeout")
    with open_runtime(ctx, app=True) as rt:
        run_id = run_or_latest(rt, run_id).id

        def waited() -> Run[Any]:
            try:
                return rt.wait(run_id, seconds)
            except TimeoutError:
                note(f"Run {run_id} neither ended nor asked within {timeout}.")
                return rt.get(run_id)

        finish(ctx, waited, as_json, watching(rt, [run_id]))


def resume(
    ctx: typer.Context,
    run_id: RunId,
    update: Update = None,
    steps: MaxSteps = None,
    tokens: MaxTokens = None,
    cost: MaxCost = None,
    seconds: MaxSeconds = None,
    concurrency: MaxTasks = None,
    as_json: AsJson = False,
) -> None:
    """Continue a failed or orphaned run."""
    raised = _limits(steps, tokens, cost, seconds, concurrency)
    with open_runtime(ctx, app=True) as rt:
        run_id, limits = run_or_latest(rt, run_id).id, Limits(**raised) if raised else None
        changes = _read_update(ctx, update, rt, run_id)
        progress = watching(rt, [root_of(rt, run_id).id])
        finish(ctx, lambda: rt.resume(run_id, limits=limits, update=changes), as_json, progress)


def recover(
    ctx: typer.Context,
    limit: Annotated[
        str | None, typer.Option("--wait", metavar="TIME", help="Stop after this, leaving the rest.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Continue every run that can go on and has no living owner."""
    settings, runs, timed_out = settings_of(ctx), [], False
    seconds = None if limit is None else parse_seconds(limit, "--wait")
    settings.app.required()
    if settings.has_workspace:  # at a service's first boot there is none, and that is no error
        with open_runtime(ctx, app=True) as rt:
            orphans = rt.runs(status="running", children=False, limit=_MAX_WATCHED)
            with watching(rt, [each.id for each in orphans]):
                began = time.monotonic()
                runs = rt.recover(wait=seconds)
                timed_out = seconds is not None and time.monotonic() - began >= seconds
    if as_json:
        print_json([run_json(each) for each in runs])
    elif len(runs) == 1:
        print_run(runs[0], settings.repeated_options, state=False, traceback=settings.traceback)
    elif runs:
        print_runs(runs)
    elif not timed_out:
        note(f"Nothing to recover in {settings.place}.")
    if timed_out:
        note(f"Stopped after {limit}. A worker, or `perdure recover`, goes on with what is left.")
    statuses = {WAITING if timed_out else DONE, *map(_exit_status, runs)}
    raise typer.Exit(FAILED if FAILED in statuses else max(statuses))


def worker(
    ctx: typer.Context,
    concurrency: Annotated[int, typer.Option("--concurrency", metavar="N", min=1, help="Runs at once.")] = 32,
    until_idle: Annotated[bool, typer.Option("--until-idle", help="Exit when nothing can go on.")] = False,
    per: Per = None,
    webhook: WebhookUrl = None,
    grace: Grace = "5s",
) -> None:
    """Fire schedules, and serve queued, due and orphaned runs, until stopped."""
    settings, seconds = settings_of(ctx), parse_seconds(grace, "--grace")
    caps, code = parse_caps(per), settings.app_posting_to(webhook).required()
    names = ", ".join(graph.name for graph in code.graphs)
    # SIGTERM is the usual way to stop a service, so it ends a worker as Ctrl-C does, and with success.
    with suppress(KeyboardInterrupt), sigterm_as_interrupt(), settings.runtime(Runtime, code, seconds) as rt:
        note(f"Serving {names} in {settings.place}.")
        rt.work(concurrency, until_idle=until_idle, per=caps)
    note("Stopped.")


def signal(
    ctx: typer.Context,
    thread: Thread,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The name that a node waits for.")],
    value: Annotated[str | None, typer.Argument(metavar="VALUE", help="JSON or text; @FILE; - for stdin.")] = None,
    labels: Labels = None,
    as_json: AsJson = False,
) -> None:
    """Send a signal to a thread. If nothing waits for it yet, it is kept."""
    payload = None if value is None else read_json_or_text(value, "VALUE")
    whose = parse_labels(labels)
    with open_runtime(ctx, app=True) as rt:
        finish(ctx, lambda: rt.signal(thread, name, payload, labels=whose), as_json)
    note(f"Nothing on thread {thread!r} waits for {name!r} now, so the signal is kept.")
    if as_json:
        print_json(None)


def fork(
    ctx: typer.Context,
    checkpoint: Annotated[str, typer.Argument(metavar="CHECKPOINT", help="An id from `perdure checkpoints`.")],
    update: Update = None,
    thread: Annotated[str | None, typer.Option("--thread", metavar="ID", help="A name for the new thread.")] = None,
    as_json: AsJson = False,
) -> None:
    """Run on from a checkpoint on a new thread. Every effect from there on happens anew."""
    with open_runtime(ctx, app=True) as rt:
        changes = _read_update(ctx, update, rt, checkpoint.partition(":")[0])
        finish(ctx, lambda: rt.fork(checkpoint, changes, thread), as_json, watching(rt, []))


def cancel(
    ctx: typer.Context,
    run_id: RunId,
    undo: Annotated[
        bool, typer.Option("--undo", help="Undo its steps first: here with an app, or else by a worker.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """End a run and its children for good, and list the steps that may have taken effect."""
    with open_runtime(ctx, app=undo) as rt:
        cancelled = rt.cancel(run_or_latest(rt, run_id).id, undo=undo)
        if as_json:
            print_json(run_json(cancelled))
        else:
            print_run(cancelled, settings_of(ctx).repeated_options, state=False)
        if undo and cancelled.status == "completed":
            complain(f"Run {cancelled.id} has completed, so nothing was undone. Take its steps back yourself.")
            raise typer.Exit(FAILED)
        if undo and cancelled.status in UNFINISHED:
            note_if_undoing(rt, cancelled)
            raise typer.Exit(WAITING)
        if cancelled.unknown_outcomes and not undo:
            note("A step that is still running may yet end. `perdure show` then lists its outcome as late.")


def finish(
    ctx: typer.Context,
    work: Callable[[], Run[Any] | None],
    as_json: bool,
    progress: AbstractContextManager[None] | None = None,
) -> None:
    """Call `work` while `progress` shows. If it gives a run, even a failed one, print that and exit with its status."""
    try:
        with progress or nullcontext():
            run = work()
    except RunFailed as failure:
        _report_failure(ctx, failure, as_json)
    except ThreadBusy as busy:
        raise ThreadBusy(with_cli_options(str(busy))) from busy
    except KeyboardInterrupt:
        note("Interrupted. `perdure recover` continues from here.")
        raise
    if run is None:
        return
    if as_json:
        print_json(run_json(run))
    else:
        settings, with_state = settings_of(ctx), run.status == "completed" and run.output is None
        print_run(run, settings.repeated_options, state=with_state, traceback=settings.traceback)
    raise typer.Exit(_exit_status(run))


@contextmanager
def sigterm_as_interrupt() -> Iterator[None]:
    with own_handlers():
        earlier = signals.signal(signals.SIGTERM, signals.default_int_handler)
        try:
            yield
        finally:
            signals.signal(signals.SIGTERM, earlier)


def root_of(rt: Runtime, run_id: str) -> Run[Any]:
    run = rt.get(run_id)
    return root_of(rt, run.parent_id) if run.parent_id else run


def _report_failure(ctx: typer.Context, failure: RunFailed, as_json: bool) -> NoReturn:
    cause, run = failure.__cause__ or failure, failure.run
    if as_json:
        print_json(run_json(run))
    if settings_of(ctx).traceback:
        print_traceback(cause)
    message, limit = with_cli_options(str(failure)), cause.limit if isinstance(cause, LimitExceeded) else None
    if limit:  # its last sentence says how to raise the limit in Python
        message = message.rpartition(". ")[0]
    options = (f" {_LIMIT_FLAGS[limit]}" if limit else "") + settings_of(ctx).repeated_options
    may_resume = run.status == "failed" and not was_undone(run)
    remedy = f" To continue it: perdure resume {run.id}{options}" if may_resume else ""
    complain(f"{message.rstrip('.')}{source_location(cause)}.{remedy}")
    for label, line in warning_fields(run, settings_of(ctx).repeated_options):
        note(f"{label}: {line}")
    raise typer.Exit(FAILED)


def _run_with_progress(rt: Runtime, graph: Graph[Any], given: Any, *, thread: str | None, **options: Any) -> Run[Any]:
    with showing(board := Board()):
        for event in rt.stream(graph, given, thread=thread, **options):
            board.add(event)
    # A run that is queued behind a waiting one has no events yet.
    return rt.get(board.roots[0]) if board.roots else rt.runs(thread=thread, limit=1)[0]


def input_for(graph: Graph[Any], argument: str | None) -> Any:
    if argument is None:
        if is_agent(graph):
            raise InvalidInput(f'The agent {graph.name!r} needs a message: perdure run {graph.name} "Hello"')
        return {}
    if is_agent(graph):
        return read_for_agent(argument)
    if converts_input(graph) and not isinstance(graph, Workflow):
        return read_json_or_text(argument, "INPUT")
    return read_json(argument, "INPUT", lambda: _state_schema(graph))


def _read_update(ctx: typer.Context, update: str | None, rt: Runtime, run_id: str) -> dict[str, Any] | None:
    def schema() -> dict[str, Any]:
        name = rt.get(run_id).graph
        return next((_state_schema(each) for each in settings_of(ctx).app.graphs if each.name == name), {})

    return None if update is None else read_object(update, "--update", schema)


def _state_schema(graph: Graph[Any]) -> dict[str, Any]:
    """The state's own schema has its aliases, but there is none if any one field lacks a schema."""
    fields = {name: schema_of(field.annotation) for name, field in fields_of(graph.State).items()}
    return {"anyOf": [schema_of(graph.State), {"properties": fields}]}


def _limits(*values: float | None) -> dict[str, Any]:
    names = ("steps", "tokens", "cost_usd", "seconds", "concurrency")
    return {name: value for name, value in zip(names, values, strict=True) if value is not None}


def _exit_status(run: Run[Any]) -> int:
    return {"completed": DONE, "failed": FAILED, "cancelled": FAILED}.get(run.status, WAITING)

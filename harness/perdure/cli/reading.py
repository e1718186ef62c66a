"""Commands that only read. They never import the user's code, so they work when it is missing or broken."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Annotated, Any, cast

import typer

from perdure_checkpoint.errors import AlreadyAnswered, NotFound
from perdure_checkpoint.storage import Status
from perdure_graph.progress import Event
from perdure_graph.runs import Question, QuestionKind, Run

from ..display import counted, json_text, one_line
from ..runtime import Runtime
from . import history
from .internals import awaits_undo, is_undoing, last_stored_event, orphans_among, started_in_background
from .settings import open_runtime, settings_of
from .summaries import Summary
from .terminal import AsJson, note, print_json, print_table, say, styled, when
from .values import HavingLabels, parse_labels
from .views import event_text, offer_the_rest, print_background, print_question, print_run, print_runs, run_json

RunId = Annotated[str, typer.Argument(metavar="RUN", help="A run's id, or a thread's name for its latest run.")]
Thread = Annotated[str, typer.Argument(metavar="THREAD", help="A thread's name.")]
Limit = Annotated[int, typer.Option("--limit", metavar="N", min=1, max=10**9, help="List at most this many.")]
Before = Annotated[str | None, typer.Option("--before", metavar="ID", help="The next page: those older than this one.")]
Last = Annotated[int | None, typer.Option("--last", metavar="N", min=1, max=10**9, help="Print only the last N.")]
All = Annotated[bool, typer.Option("--all", help="Leave nothing out, however long it is.")]

# How many a person is shown. JSON is for programs, so it has them all.
_LAST_EVENTS, _LAST_CHECKPOINTS = 200, 50


def runs(
    ctx: typer.Context,
    status: Annotated[
        str | None,
        typer.Option("--status", metavar="STATUS", help="pending, running, waiting, completed, failed or cancelled."),
    ] = None,
    thread: Annotated[str | None, typer.Option("--thread", metavar="ID", help="Only this thread's runs.")] = None,
    graph: Annotated[str | None, typer.Option("--graph", metavar="NAME", help="Only this graph's runs.")] = None,
    labels: HavingLabels = None,
    children: Annotated[bool, typer.Option("--children", help="Child runs too.")] = False,
    limit: Limit = 50,
    before: Before = None,
    as_json: AsJson = False,
) -> None:
    """List runs, newest first."""
    with open_runtime(ctx) as rt:
        if before:
            rt.get(before)  # a mistyped id must not look like the last page
        found = rt.runs(
            status=cast(Status | None, status),
            thread=thread,
            graph=graph,
            labels=parse_labels(labels),
            children=children,
            before=before,
            limit=limit + 1,
        )
        if as_json:
            print_json([run_json(run, contents=False) for run in found[:limit]])
        elif found:
            print_runs(found[:limit])
        else:
            note("No runs.")
        _offer_recovery(orphans_among(rt, found[:limit]))
    _offer_more(found, limit)


def show(
    ctx: typer.Context,
    run_id: RunId,
    last: Annotated[
        int | None, typer.Option("--last", metavar="N", min=1, help="Print an agent's last N messages, whole.")
    ] = None,
    everything: All = False,
    as_json: AsJson = False,
) -> None:
    """Show a run's status, state, questions, answers and children, or an imported session. A long run is summarized."""
    with open_runtime(ctx, history=True) as rt:
        try:
            run = run_or_latest(rt, run_id)
        except NotFound:
            if history.show_session(rt, run_id, as_json):
                return
            raise
        lineage, background = history.lineage(rt, run.id), started_in_background(rt, run)
        if as_json:
            children = [run_json(child, contents=False) for child in background]
            print_json(run_json(run) | {"background": children, "lineage": history.lineage_json(lineage)})
        else:
            options, summary = settings_of(ctx).repeated_options, Summary(everything=everything, last=last)
            print_run(run, options, traceback=True, summary=summary)
            print_background(background, summary)
            history.print_lineage(lineage)
            offer_the_rest(run, options, summary)
        note_if_undoing(rt, run)
        _offer_recovery(orphans_among(rt, [run, *background]))


def questions(
    ctx: typer.Context,
    labels: HavingLabels = None,
    text: Annotated[
        str | None, typer.Option("--text", metavar="WORDS", help="Words of the prompt, tool, arguments or thread.")
    ] = None,
    kind: Annotated[
        str | None, typer.Option("--kind", metavar="KIND", help="ask, approval or unknown_outcome.")
    ] = None,
    graph: Annotated[str | None, typer.Option("--graph", metavar="NAME", help="Only this graph's.")] = None,
    thread: Annotated[str | None, typer.Option("--thread", metavar="ID", help="Only this thread's.")] = None,
    limit: Limit = 50,
    before: Before = None,
    as_json: AsJson = False,
) -> None:
    """List open questions, newest first."""
    with open_runtime(ctx) as rt:
        if before:
            with suppress(AlreadyAnswered):
                rt.question(before)  # a mistyped id must not look like an empty inbox
        found = rt.questions(
            labels=parse_labels(labels),
            text=text,
            kind=cast(QuestionKind | None, kind),
            graph=graph,
            thread=thread,
            before=before,
            limit=limit + 1,
        )
    if as_json:
        print_json(found[:limit])
    elif not found:
        note("No open questions match." if labels or text or kind or graph or thread else "No open questions.")
    else:
        for index, question in enumerate(found[:limit]):
            if index:
                say()
            print_question(question, settings_of(ctx).repeated_options, with_run=True)
    _offer_more(found, limit)


def events(
    ctx: typer.Context,
    run_id: RunId,
    after: Annotated[
        int, typer.Option("--after", metavar="OFFSET", min=0, max=2**63 - 1, help="Start after this event.")
    ] = 0,
    follow: Annotated[bool, typer.Option("--follow", help="Go on through waits, until the run ends.")] = False,
    last: Last = None,
    everything: All = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each event.")] = False,
) -> None:
    """Print the events of a run and its children, until it ends or waits."""
    with open_runtime(ctx) as rt:
        run_id = run_or_latest(rt, run_id).id
        found = rt.events(run_id, after=after, through_waits=follow)
        most = last or (None if everything or as_json or after else _LAST_EVENTS)
        if most and (end := last_stored_event(rt, run_id)) > after:
            found = chain(_last_until(found, end, most), found)
        for event in found:
            if as_json:
                print_json(event, indent=None)
            else:
                child = "" if event.run_id == run_id else f"{event.run_id}  "
                say(styled(f"{when(event.at)}  {child}", "dim"), event_text(event))


def checkpoints(
    ctx: typer.Context, thread: Thread, last: Last = None, everything: All = False, as_json: AsJson = False
) -> None:
    """List a thread's checkpoints, oldest first."""
    with open_runtime(ctx) as rt:
        found = rt.checkpoints(thread)
        if most := last or (None if everything or as_json else _LAST_CHECKPOINTS):
            _note_skipped(len(found) - most, "checkpoint")
            found = found[-most:]
        if as_json:
            names = ("id", "run_id", "thread", "node", "created_at", "state")
            print_json([{name: getattr(each, name) for name in names} for each in found])
        else:
            print_table(
                ["checkpoint", "after", "at", "state"],
                ([each.id, each.node, when(each.created_at), one_line(json_text(each.state), 80)] for each in found),
            )


def run_or_latest(rt: Runtime, name: str) -> Run[Any]:
    try:
        return rt.get(name)
    except NotFound:
        if latest := rt.runs(thread=name, limit=1):
            return latest[0]
        raise


def note_if_undoing(rt: Runtime, run: Run[Any]) -> None:
    if is_undoing(run):
        note(f"Run {run.id} is being undone." + (" That waits for an answer." if run.questions else ""))
    elif awaits_undo(rt, run):
        note(f"Run {run.id} has yet to be undone. A worker, or `perdure --app ... recover`, does that.")


def _last_until(found: Iterator[Event], end: int, most: int) -> Iterable[Event]:
    """Read events as far as the offset `end`, and keep the last so many."""
    kept, count = deque[Event](maxlen=most), 0
    for event in found:
        kept.append(event)
        count += 1
        if event.offset >= end:
            break
    _note_skipped(count - most, "event")
    return kept


def _note_skipped(count: int, noun: str) -> None:
    if count > 0:
        note(f"Leaving out {counted(count, f'earlier {noun}')}. For more, add --last N or --all.")


def _offer_recovery(orphans: Sequence[str]) -> None:
    if orphans:
        which = f"run {orphans[0]}" if len(orphans) == 1 else f"{len(orphans)} of these runs"
        note(f"No process is executing {which}. A worker, or `perdure --app ... recover`, goes on from there.")


def _offer_more(found: Sequence[Run[Any] | Question], limit: int) -> None:
    if len(found) > limit:
        note(f"There are more. For the next page, add --before {found[limit - 1].id}")

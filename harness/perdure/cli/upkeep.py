"""Commands that look after a workspace."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from perdure_checkpoint.errors import InvalidInput

from ..display import counted, json_text, one_line
from ..runtime import Problem, move_workspace
from .reading import RunId, Thread, run_or_latest
from .settings import open_runtime, settings_of
from .terminal import FAILED, AsJson, note, print_json, print_result, say
from .values import parse_labels, parse_namespace, parse_seconds, parse_yes_no
from .views import labels_text


def check(
    ctx: typer.Context,
    replay: Annotated[
        bool, typer.Option("--replay", help="Also replay each unfinished task, calling no step.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Before a deploy: report each unfinished run that the app could not continue."""
    for graph in settings_of(ctx).app.required().graphs:
        graph.check()
    with open_runtime(ctx, app=True, notify=False) as rt:
        _report(rt.check(replay=replay), "The app can continue every unfinished run.", as_json)


def record(
    ctx: typer.Context,
    run_id: RunId,
    path: Annotated[Path, typer.Argument(metavar="PATH", help="The file to write, such as tests/refund.json.")],
    as_json: AsJson = False,
) -> None:
    """Write a run and its children to a file, which `perdure.testing.replay` runs as a test."""
    from .. import testing

    with open_runtime(ctx, app=True, notify=False) as rt:
        run = run_or_latest(rt, run_id)
        testing.record(rt, run.id, path)
    print_result(as_json, {"run_id": run.id, "path": str(path)}, f"Recorded run {run.id} in {path}.")
    if not settings_of(ctx).app.graphs:
        note("With no --app, the secrets of its deps are unknown. If a step may have returned one, pass --app.")


def verify(ctx: typer.Context, as_json: AsJson = False) -> None:
    """Read everything that is stored, and report what is damaged."""
    with open_runtime(ctx) as rt:
        _report(rt.verify(), "Nothing is damaged.", as_json)


def prune(
    ctx: typer.Context,
    older_than: Annotated[
        str | None, typer.Option("--older-than", metavar="TIME", help="Only those older than this: 12h, 30d.")
    ] = None,
    keep_last: Annotated[
        int | None, typer.Option("--keep-last", metavar="N", min=1, help="Keep each thread's last so many.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Drop old checkpoints. Every run can still be resumed."""
    if older_than is None and keep_last is None:
        raise InvalidInput("prune needs --older-than, --keep-last or both, to know what may go.")
    if older_than is not None and older_than.strip().replace(".", "", 1).isdecimal() and float(older_than):
        raise InvalidInput(f"--older-than needs a unit. Write {older_than}d for days, or {older_than}s for seconds.")
    age = None if older_than is None else parse_seconds(older_than, "--older-than")
    with open_runtime(ctx) as rt:
        count = rt.prune(older_than=age, keep_last=keep_last)
    print_result(as_json, {"pruned": count}, f"Pruned {counted(count, 'checkpoint')}.")


def delete(ctx: typer.Context, thread: Thread, as_json: AsJson = False) -> None:
    """Delete a thread that has no unfinished run, with its child runs and its history."""
    with open_runtime(ctx) as rt:
        count = rt.delete_thread(thread)
    print_result(as_json, {"deleted": count}, f"Deleted {counted(count, 'run')}.")


def erase(
    ctx: typer.Context,
    labels: Annotated[list[str], typer.Option("--label", metavar="NAME=VALUE", help="Whose data. Repeatable.")],
    namespace: Annotated[
        str | None, typer.Option("--namespace", metavar="NAMESPACE", help="The store's items under this too.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask first.")] = False,
    as_json: AsJson = False,
) -> None:
    """Cancel and delete every thread that has all of these labels, with its schedules and history."""
    whose, parts = parse_labels(labels) or {}, None if namespace is None else parse_namespace(namespace)
    with open_runtime(ctx) as rt:
        if not yes:
            items = "" if parts is None else f", and the store's items under {json_text(parts)}"
            _confirm(f"This erases for good all in {settings_of(ctx).place} that has {labels_text(whose)}{items}.")
        count = rt.erase(labels=whose, namespace=parts)
    print_result(as_json, {"erased": count}, f"Erased {counted(count, 'run')}.")


def backup(
    ctx: typer.Context,
    destination: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    as_json: AsJson = False,
) -> None:
    """Copy the workspace, even while it is in use. The copy opens as a workspace."""
    with open_runtime(ctx) as rt:
        path = rt.backup(destination)
    print_result(as_json, {"path": path}, f"Backed up to {path}.")


def confirm_restore(ctx: typer.Context, as_json: AsJson = False) -> None:
    """In a restored backup, say that the original never went on, so that its runs need not ask."""
    with open_runtime(ctx) as rt:
        count = rt.confirm_restore()
    print_result(as_json, {"runs": count}, f"{counted(count, 'restored run')} may now go on without asking.")


def copy(
    ctx: typer.Context,
    url: Annotated[str, typer.Argument(metavar="URL", help="A PostgreSQL URL, with a new or empty schema.")],
    as_json: AsJson = False,
) -> None:
    """Move the workspace's runs, store and history from SQLite to PostgreSQL. Stop all that use it first."""
    counts = move_workspace(settings_of(ctx).workspace, url)
    if as_json:
        print_json({"runs": counts["runs"], "items": counts["store_items"]})
    else:
        say(f"Copied {counted(counts['runs'], 'run')} and {counted(counts['store_items'], 'store item')}.")
        note("From now on, give that URL as --database or database=.")


def _confirm(warning: str) -> None:
    if not (sys.stdin and sys.stdin.isatty()):
        raise InvalidInput(f"{warning} To go ahead, add --yes.")
    note(f"{warning} Go ahead? Type yes or no.")
    if not parse_yes_no(sys.stdin.readline()):
        note("Nothing was changed.")
        raise typer.Exit(FAILED)


def _report(problems: Sequence[Problem], all_clear: str, as_json: bool) -> None:
    if as_json:
        print_json(problems)
    else:
        for line in [problem.message for problem in problems] or [all_clear]:
            say(one_line(line))
    if problems:
        note(f"Found {counted(len(problems), 'problem')}.")
        raise typer.Exit(FAILED)

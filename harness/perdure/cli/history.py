"""Commands on session history. Each imports the session package itself, so that other commands do not pay for it."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer
from rich.text import Text

from perdure_checkpoint.errors import InvalidInput, NotFound, StorageError

from ..display import counted, one_line, split_at_matches
from ..runtime import Runtime
from .settings import open_runtime
from .terminal import (
    FAILED,
    AsJson,
    console,
    note,
    print_fields,
    print_json,
    print_result,
    print_table,
    say,
    status_text,
    styled,
    when,
)
from .values import HavingLabels, parse_labels

if TYPE_CHECKING:
    from perdure_session import SessionStatus, SessionTree, Snippet, Spending

_LINEAGE_LINES = 200


class Format(StrEnum):
    markdown = "markdown"
    tars = "tars"
    tinyagents = "tinyagents"


def search(
    ctx: typer.Context,
    words: Annotated[
        list[str] | None, typer.Argument(metavar="[TEXT]", help="Words that must all be in the session or its thread.")
    ] = None,
    agent: Annotated[str | None, typer.Option("--agent", metavar="NAME", help="Only this agent's or graph's.")] = None,
    tool: Annotated[str | None, typer.Option("--tool", metavar="NAME", help="Only those that called this.")] = None,
    thread: Annotated[str | None, typer.Option("--thread", metavar="ID", help="Only this thread's.")] = None,
    status: Annotated[
        str | None, typer.Option("--status", metavar="STATUS", help="running, completed, failed or interrupted.")
    ] = None,
    labels: HavingLabels = None,
    imported: Annotated[bool, typer.Option("--imported", help="Only imported sessions.")] = False,
    newest: Annotated[bool, typer.Option("--newest", help="Newest first, and not best first.")] = False,
    limit: Annotated[int, typer.Option("--limit", metavar="N", min=1, max=500, help="List at most this many.")] = 20,
    offset: Annotated[int, typer.Option("--offset", metavar="N", min=0, max=10**9, help="Skip this many.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Search what was said and called, in runs and imported sessions. With no TEXT, list the sessions."""
    with open_runtime(ctx, history=True) as rt:
        page = rt.history.search_sessions(
            " ".join(words or ()),
            limit=limit,
            offset=offset,
            agent_id=agent,
            tool_name=tool,
            thread_id=thread,
            status=cast("SessionStatus | None", status),
            imported=imported or None,
            labels=parse_labels(labels),
            order="newest" if newest else "relevance",
        )
    if as_json:
        print_json(page)
        return
    for session in page.sessions:
        name, began = one_line(session.agent_definition_name, 60), styled(when(session.started_at), "dim")
        say(styled(one_line(session.id), "bold"), f"  {name}  ", status_text(session.status), "  ", began)
        for snippet in page.snippets.get(session.id, ()):
            say("    ", _highlighted(snippet))
    if not page.sessions:
        note("No sessions match.")
    elif (seen := offset + len(page.sessions)) < page.total:
        note(f"There are {page.total:,} in all. For the next page, add --offset {seen}")


def costs(
    ctx: typer.Context,
    by: Annotated[str, typer.Option("--by", metavar="WHAT", help="agent, model, day or label:NAME.")] = "agent",
    labels: HavingLabels = None,
    since: Annotated[
        datetime | None, typer.Option("--since", metavar="DATE", formats=["%Y-%m-%d"], help="The first day, in UTC.")
    ] = None,
    until: Annotated[
        datetime | None, typer.Option("--until", metavar="DATE", formats=["%Y-%m-%d"], help="The last day, in UTC.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Add up tokens and cost by agent, model, day or label."""
    first, last = (day.date() if day else None for day in (since, until))
    with open_runtime(ctx, history=True) as rt:
        lines = rt.history.cost_by(cast(Any, by), since=first, until=last, labels=parse_labels(labels))
    if as_json:
        print_json(lines)
    elif lines:
        rows = ([line.key or "-", f"{line.sessions:,}", _spent(line) or "nothing"] for line in lines)
        print_table([by.removeprefix("label:"), "sessions", "spent"], rows)
    else:
        note("Nothing was spent.")


def import_(
    ctx: typer.Context,
    path: Annotated[Path, typer.Argument(help="A TARS store, a tinyagents workspace, or one transcript.")],
    as_json: AsJson = False,
) -> None:
    """Add conversations from other programs to history. Importing again adds only what is new."""
    from perdure_session import DamagedFile, import_path

    if not (path := path.expanduser()).exists():  # before a workspace is made for it
        raise NotFound(f"There is nothing at {path}. Check the path.")
    with open_runtime(ctx, create=True) as rt, _progress() as progress:
        try:
            summary = import_path(rt.history, path, progress=progress)
        except DamagedFile as error:
            if error.line != 1 or not path.is_file():
                raise
            raise StorageError(f"{error} Only transcripts of TARS and tinyagents can be imported.") from error
    for label, problems in (("skipped", summary.skipped), ("refused", summary.refused)):
        for damage in problems:
            place = f"{damage.path}, line {damage.line}" if damage.line else str(damage.path)
            note(styled(f"{label}: ", "yellow"), one_line(f"{place}: {damage.problem}"))
    read, calls = counted(len(summary.session_ids), "session"), counted(summary.tool_calls, "tool call")
    added = f"{counted(summary.sessions, 'session')}, {counted(summary.messages, 'message')} and {calls}"
    print_result(as_json, summary, f"Read {read}, and added {added}.")
    if summary.refused:
        raise typer.Exit(FAILED)


def export(
    ctx: typer.Context,
    session: Annotated[
        str, typer.Argument(metavar="SESSION", help="A session's or run's id, or a thread's name for all its runs.")
    ],
    destination: Annotated[
        Path | None, typer.Argument(metavar="[PATH]", help="A Markdown file, or the store or workspace to add to.")
    ] = None,
    format: Annotated[Format, typer.Option("--format", help="What to write.")] = Format.markdown,
    as_json: AsJson = False,
) -> None:
    """Write a conversation as Markdown, or for TARS or tinyagents. With no PATH, print Markdown."""
    from perdure_session import export_session, render_markdown

    if destination == Path("-"):
        destination = None
    if destination is None and format != Format.markdown:
        raise InvalidInput(f"--format {format} writes into a folder. Name one after the session.")
    with open_runtime(ctx, history=True) as rt:
        session, earlier = _conversation(rt, session)
        if destination is None:
            text = render_markdown(rt.history, session, earlier=earlier)
            result, line = {"markdown": text}, text.removesuffix("\n")
        else:
            path = export_session(rt.history, session, destination.expanduser(), format.value, earlier=earlier)
            result, line = {"path": str(path)}, f"Wrote {path}."
        if not rt.history.list_messages(session, limit=1) and rt.history.list_children(session):
            note(f"Run {session} has no messages of its own. `perdure show {session}` lists its children, to export.")
    print_result(as_json, {"session_id": session} | result, line)


def rebuild_history(ctx: typer.Context, as_json: AsJson = False) -> None:
    """Repair history from the journals that remain. All that can still be read is kept."""
    with open_runtime(ctx, history=True) as rt:
        count = rt.rebuild_history()
    print_result(as_json, {"runs": count}, f"History has been rebuilt from {counted(count, 'run')}.")


def lineage(rt: Runtime, run_id: str) -> "SessionTree | None":
    """A run's tree. It has none while it is queued, and `show` can do without one when history cannot be read."""
    try:
        return rt.history.get_session_tree(run_id)
    except NotFound:
        return None
    except StorageError as error:
        note(styled("warning: ", "yellow"), one_line(f"The lineage is left out. {error}"))
        return None


def lineage_json(tree: "SessionTree | None") -> list[dict[str, Any]] | None:
    """Flat, with parents first, since an imported lineage may be deeper than JSON readers allow."""
    if tree is None:
        return None
    return [{"depth": depth, **dict(node.session), "own": node.own, "total": node.total} for depth, node in tree.walk()]


def print_lineage(tree: "SessionTree | None") -> None:
    if tree is None or not tree.children:
        return
    lines, stack = list[Text](), [(tree, "", "")]
    while stack and len(lines) < _LINEAGE_LINES:
        node, branch, indent = stack.pop()
        session, spent = node.session, _spent(node.total)
        if node.children and (own := _spent(node.own)) != spent:
            spent += f" (itself {own or 'nothing'})"
        label = f"{branch}{one_line(session.id)}  {one_line(session.agent_definition_name, 40)}  "
        # A session stays `running` while its run waits.
        status = "unfinished" if session.status == "running" else status_text(session.status)
        lines.append(Text.assemble(label, status, spent and f"  {spent}"))
        for place, child in enumerate(reversed(node.children)):
            stack.append((child, indent + ("├─ " if place else "└─ "), indent + ("│  " if place else "   ")))
    if stack:
        lines.append(Text(f"and {tree.total.sessions - len(lines):,} more, which --json lists"))
    say()
    print_fields([("lineage", Text("\n").join(lines))])


def show_session(rt: Runtime, session_id: str, as_json: bool) -> bool:
    """Show a session that is no run here, such as an imported one. False if there is none."""
    if (tree := lineage(rt, session_id)) is None:
        return False
    session = tree.session
    if as_json:
        print_json(dict(session) | {"lineage": lineage_json(tree)})
        return True
    print_fields(
        [
            ("session", one_line(session.id)),
            ("agent", one_line(session.agent_definition_name)),
            ("thread", session.thread_id),
            ("parent", session.parent_session_id),
            ("status", status_text(session.status)),
            ("started", when(session.started_at)),
            ("model", session.model),
            ("usage", _spent(tree.total)),
            ("source", session.transcript_path),
        ]
    )
    print_lineage(tree)
    return True


def _conversation(rt: Runtime, name: str) -> tuple[str, bool]:
    """The session that a name stands for, and whether the earlier ones of its thread are wanted too."""
    try:
        return rt.history.get_session(name).id, False
    except NotFound:
        if latest := rt.history.search_sessions(thread_id=name, limit=1).sessions:
            return latest[0].id, True
        raise NotFound(f"There is no session {name!r} in this workspace. `perdure search TEXT` finds them.") from None


def _spent(spending: "Spending") -> str:
    tokens = spending.input_tokens + spending.output_tokens
    parts = [counted(tokens, "token")] if tokens else []
    if spending.cost_usd is None:
        parts.append(f"at least ${spending.known_cost_usd:.4f}" if spending.known_cost_usd else "cost unknown")
        if 0 < spending.unpriced_tokens < tokens:
            parts[0] += f" ({spending.unpriced_tokens:,} unpriced)"
    elif spending.cost_usd or tokens:
        parts.append(f"${spending.cost_usd:.4f}")
    return ", ".join(parts)


def _highlighted(snippet: "Snippet") -> Text:
    pieces = split_at_matches(re.sub(r"\s", " ", snippet.text), snippet.matches)
    return Text.assemble(*(styled(text, "bold yellow" if matched else "") for text, matched in pieces))


@contextmanager
def _progress() -> Iterator[Callable[[int, int], object]]:
    """A bar on a terminal. Elsewhere, a line for each tenth of the files."""
    from rich.progress import MofNCompleteColumn, Progress

    if (errors := console(stderr=True)).is_terminal:
        with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=errors, transient=True) as bar:
            task = bar.add_task("Importing", total=None)
            yield lambda done, total: bar.update(task, completed=done, total=total)
        return
    tenths = {0}

    def report(done: int, total: int) -> None:
        if total and (tenth := 10 * done // total) not in tenths:
            tenths.add(tenth)
            note(f"Read {done:,} of {counted(total, 'file')}.")

    yield report

"""Writing a session in history as a file."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, TypeAlias

from ..atomic import StrPath, write_new
from ..database import require_choice
from ..facade import History
from ..history import Session
from ..jsonl import format_time
from ..message import Message
from .conversation import history_of, read_session
from .source import is_partial
from .tars import export_tars
from .tinyagents import export_tinyagents

ExportFormat: TypeAlias = Literal["tars", "tinyagents", "markdown"]

# Markdown is often printed, and these would act on a terminal.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_MARKUP = re.compile(r"[\\`*_\[\]<>&#|~!$]")


def export_session(
    workspace: StrPath | History, session_id: str, destination: StrPath, format: ExportFormat, *, earlier: bool = False
) -> Path:
    """Write a session's conversation, and return the file. Nothing that exists is replaced.

    `destination` is the file itself for Markdown. For the other formats it is a store or workspace, new or not.
    `earlier` is as for `load_conversation`.
    """
    require_choice(format or "", ExportFormat, "format")
    with history_of(workspace) as history:
        session, conversation = read_session(history, session_id, earlier)
        details = history.get_import_details(session_id)
    destination = Path(destination)
    if format == "tars":
        return export_tars(session, conversation, details, destination)
    if format == "tinyagents":
        return export_tinyagents(session, conversation, details, destination)
    write_new(destination, _markdown(session, conversation).encode())
    return destination


def render_markdown(workspace: StrPath | History, session_id: str, *, earlier: bool = False) -> str:
    """A session's conversation for people to read. What was said stays text: it is never taken for markup."""
    return _markdown(*read_session(workspace, session_id, earlier))


def _markdown(session: Session, conversation: Sequence[Message]) -> str:
    facts = {
        "Session": session.id,
        "Parent": session.parent_session_id,
        "Thread": session.thread_id,
        "Model": session.model,
        "Status": session.status,
        "Started": format_time(session.started_at),
        "Tokens": f"{session.input_tokens:,} in, {session.output_tokens:,} out",
        "Cost": "unknown" if session.cost_usd is None else f"{session.cost_usd:.4f} USD",
    }
    summary = "\n".join(f"- {name}: {_inline(value)}" for name, value in facts.items() if value is not None)
    parts = [part for message in conversation for part in _section(message)]
    return "\n\n".join([f"# {_inline(session.agent_definition_name)}", summary, *parts]) + "\n"


def _section(message: Message) -> Iterator[str]:
    if message.role == "tool":
        yield f"## {'Error from' if message.tool_is_error else 'Result of'} {_inline(message.tool_name or '')}"
    else:
        yield f"## {_inline(message.role.capitalize())}{' (incomplete)' if is_partial(message) else ''}"
    if message.content or not message.tool_calls:
        yield _fenced(message.content)
    for request in message.tool_calls:
        yield f"Calls {_inline(request.name)} with:"
        yield _fenced(request.arguments)


def _visible(text: str) -> str:
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text.replace("\r\n", "\n"))


def _inline(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(_visible(text).split()))


def _fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{_visible(text)}\n{fence}"

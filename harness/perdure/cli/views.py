"""Runs, questions and events, as JSON for programs and as text for people."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from rich.text import Text

from perdure_graph.progress import CustomEvent, Event, QuestionEvent, RunEvent, StepEvent, TaskEvent
from perdure_graph.runs import Answer, Approve, Deny, Question, Run, Usage

from ..display import WHY_HOLDING, counted, json_text, one_line, plain, revealed, revealed_prose
from .summaries import Summary
from .terminal import note, print_fields, print_table, say, status_text, styled, when

_SUMMARY_FIELDS = (
    "id",
    "thread",
    "graph",
    "parent_id",
    "labels",
    "priority",
    "status",
    "questions",
    "error",
    "created_at",
    "updated_at",
    "wake_at",
    "holds",
    "held_by",
)
_JOURNAL_FIELDS = (
    "state",
    "output",
    "context",
    "limits",
    "traceback",
    "unknown_outcomes",
    "late_outcomes",
    "undone",
    "waiting_for",
    "answers",
)
_AGENT_FIELDS = {"messages", "output", "agent", "instructions", "tools"}


def run_json(run: Run[Any], *, contents: bool = True) -> dict[str, Any]:
    """Without `contents`, nothing is read from the run's journal."""
    data = {name: getattr(run, name) for name in _SUMMARY_FIELDS} | {
        "usage": asdict(run.usage) | {"tokens": run.usage.tokens}
    }
    if contents:
        data |= {name: getattr(run, name) for name in _JOURNAL_FIELDS}
    return data


def print_runs(runs: Sequence[Run[Any]]) -> None:
    print_table(
        ["run", "graph", "status", "started", "thread", "note"],
        (
            [run.id, run.graph, status_text(run.status), when(run.created_at), _thread(run) or "-", _note_on(run)]
            for run in runs
        ),
    )


def print_run(
    run: Run[Any], options: str, *, state: bool = True, traceback: bool = False, summary: Summary | None = None
) -> None:
    """`options` are added to the commands that it suggests.

    `show` gives a `summary` of its own. Other commands print the output whole, since it is what they were run for.
    """
    output = run.output if isinstance(run.output, str | None) else json_text(run.output, indent=2)
    is_shown, summary = summary is not None, summary or Summary()
    print_fields(
        [
            ("run", run.id),
            ("graph", run.graph),
            ("thread", _thread(run)),
            ("parent", run.parent_id),
            ("labels", labels_text(run.labels)),
            ("context", None if not state or run.context is None else summary.data(plain(run.context))),
            ("status", status_text(run.status)),
            ("priority", str(run.priority) if run.priority else None),
            ("started", when(run.created_at)),
            ("wakes", when(run.wake_at) if run.wake_at else None),
            ("signals", one_line(f"waits for {', '.join(run.waiting_for)}", 2000) if run.waiting_for else None),
            ("usage", usage_text(run.usage)),
            ("error", run.error and summary.text(with_cli_options(run.error))),
            ("traceback", summary.text((run.traceback or "").rstrip(), lines=80) if traceback else None),
            *summary.fields(warning_fields(run, options)),
            _state_field(run.state if state else None, summary),
            ("output", summary.text(output) if output and is_shown else output),
            ("answers", summary.rows([_answer_line(each) for each in run.answers]) if is_shown else None),
        ]
    )
    for question in summary.first(run.questions):
        say()
        print_question(question, options)
    if len(run.questions) > len(summary.first(run.questions)):
        say()
        say(f"There are {len(run.questions):,} open questions in all.")
    if not is_shown:
        offer_the_rest(run, options, summary)


def offer_the_rest(run: Run[Any], options: str, summary: Summary) -> None:
    if summary.has_left_out:
        note(f"This is a summary. `perdure show {run.id} --all{options}` prints everything, and so does --json.")


def print_background(children: Sequence[Run[Any]], summary: Summary) -> None:
    """Those that have not completed come last, which is the end that a summary keeps."""
    ordered = sorted(children, key=lambda run: run.status != "completed")
    lines = [one_line(f"{run.id} {run.graph} {run.status} {_note_on(run)}") for run in ordered]
    print_fields([("background", summary.rows(lines))])


def warning_fields(run: Run[Any], options: str) -> Iterator[tuple[str, str]]:
    """What a person has to know about a run that stopped short or cannot start, as labels and lines."""
    if run.undone:
        yield "undone", one_line(", ".join(run.undone), 2000)
    for step in run.unknown_outcomes:
        yield "unknown", f"step {step.step!r}, key {step.key}"
    for late in run.late_outcomes:
        outcome = f"raised {late.error}" if late.error else f"returned {json_text(late.value)}"
        yield "late", one_line(f"step {late.step!r}, key {late.key}, {outcome}")
    if run.holds:
        yield "holds", f"its thread, since {WHY_HOLDING[run.holds]}"
    if run.held_by:
        yield "held by", f"the failed run {run.held_by}"
    if holder := run.id if run.holds else run.held_by:
        yield "release", f"perdure resume|cancel {holder}{options}"


def with_cli_options(message: str) -> str:
    """Rewrite the Python arguments that an error's remedy names as command-line options."""
    message = message.replace('on_busy="queue" or "replace"', "--on-busy queue or replace")
    return message.replace("Runtime(max_crashes=...)", "--max-crashes")


def print_question(question: Question, options: str, *, with_run: bool = False) -> None:
    print_fields(
        [
            ("question", styled(revealed_prose(question.prompt), "bold")),
            ("run", f"{question.run_id}, asked {when(question.created_at)}" if with_run else None),
            ("labels", labels_text(question.labels) if with_run else None),
            ("call", question.tool and revealed(f"{question.tool} {json_text(question.arguments)}")),
            ("key", question.key),
            ("operation", question.operation_id),
            ("rejected", question.rejected),
            ("expires", when(question.expires_at) if question.expires_at else None),
            ("answer", f"perdure answer {question.id} {answer_hint(question)}{options}"),
        ]
    )


def answer_hint(question: Question) -> str:
    if question.kind == "approval":
        return "yes|no"
    if question.kind == "unknown_outcome":
        return "done|failed|retry"
    if choices := question.schema.get("enum"):
        return "|".join(map(str, choices))
    hints = {"boolean": "yes|no", "string": "TEXT", "integer": "NUMBER", "number": "NUMBER"}
    return hints.get(str(question.schema.get("type")), "JSON")


def labels_text(labels: Mapping[str, str]) -> str:
    """Quoted as for a shell, so that one value cannot pass for two labels."""
    return one_line(revealed(" ".join(f"{shlex.quote(name)}={shlex.quote(value)}" for name, value in labels.items())))


def usage_text(usage: Usage) -> str:
    parts = [counted(usage.steps, "task"), f"{usage.seconds:.1f} s"]
    if usage.tokens:
        parts.append(counted(usage.tokens, "token"))
    if usage.cost_usd != 0:
        parts.append("cost unknown" if usage.cost_usd is None else f"${usage.cost_usd:.4f}")
    return ", ".join(parts)


def event_text(event: Event) -> Text:
    match event:
        case RunEvent():
            return Text.assemble("run ", status_text(event.status))
        case TaskEvent():
            return _progress_text(f"task {event.node}", event.status, event.error)
        case StepEvent():
            return _progress_text(f"step {event.name}", event.status, event.error)
        case QuestionEvent():
            return Text(one_line(f"question {event.question.id}: {event.question.prompt}", 200))
        case CustomEvent():
            return Text(one_line(f"{event.node} emitted {json_text(event.value)}", 200))


def _state_field(state: Any, summary: Summary) -> tuple[str, str | None]:
    """An agent's state is mostly its own bookkeeping, so only its conversation is shown."""
    data = plain(state)
    if isinstance(data, dict) and data.keys() >= _AGENT_FIELDS:
        with suppress(AttributeError, KeyError, TypeError):  # a graph's own fields of the same names
            return "messages", summary.messages([list(_message_lines(message)) for message in data["messages"]])
    return "state", None if state is None else summary.data(data)


def _answer_line(answer: Answer) -> str:
    outcome = answer.status if answer.at is None else f"{one_line(_answer_text(answer.value), 120)}, {when(answer.at)}"
    return f"{one_line(revealed(answer.question.prompt), 120)}  {outcome}" + (
        f" by {one_line(answer.by)}" if answer.by else ""
    )


def _answer_text(value: Any) -> str:
    match value:
        case Approve(arguments):
            return "approved" if arguments is None else f"approved with {json_text(arguments)}"
        case Deny(reason):
            return f"denied: {reason}" if reason else "denied"
    return json_text(value)


def _message_lines(message: dict[str, Any]) -> Iterator[str]:
    who = message.get("agent") or message.get("tool_name") or message["role"]
    if message.get("content") or not message.get("tool_calls"):
        said = " failed" if message.get("tool_is_error") else " returned" if message["role"] == "tool" else ""
        content = message.get("content", "") + " (a picture)" * len(message.get("images", ()))
        yield f"{who}{said}: {content}".replace("\n", "\n  ")
    for call in message.get("tool_calls", ()):
        yield one_line(f"{who} calls {call['name']} {call.get('arguments', '{}')}")


def _progress_text(subject: str, status: str, error: str | None) -> Text:
    return Text.assemble(one_line(subject), " ", status_text(status), f": {one_line(error)}" if error else "")


def _thread(run: Run[Any]) -> str | None:
    """A thread that nobody named goes by its first run's id, which is not worth printing twice."""
    return None if run.thread == run.id else run.thread


def _note_on(run: Run[Any]) -> str:
    undoing = "undoing: " if run.status == "waiting" and run.error else ""
    if run.questions:
        first = run.questions[0]
        return (
            undoing + one_line(first.prompt, 60) + (f" (expires {when(first.expires_at)})" if first.expires_at else "")
        )
    if run.status in ("waiting", "pending") and run.wake_at and not run.held_by:
        return f"{undoing}wakes {when(run.wake_at)}"
    if run.held_by:
        return f"held by the failed run {run.held_by}"
    holding = f"holds its thread, since {WHY_HOLDING[run.holds]}: " if run.holds else ""
    return holding + one_line(run.error or "", 60)

"""`perdure answer`. How it reads what was typed depends on the question's kind and schema."""

from typing import Annotated, Any

import typer

from perdure_checkpoint.errors import InvalidInput
from perdure_graph.runs import Question, Run

from ..display import ACTIONS, JSON_TYPES, reply_for
from .running import finish, root_of
from .settings import open_runtime, settings_of
from .terminal import AsJson, note, watching
from .values import parse_yes_no, read_argument, read_for_schema, read_object

_OPTIONS = {"arguments": "--arguments", "reason": "--reason", "value": "--result"}


def answer(
    ctx: typer.Context,
    question_id: Annotated[str, typer.Argument(metavar="ID", help="An id from `perdure questions`.")],
    value: Annotated[
        str, typer.Argument(metavar="VALUE", help="yes or no; text, a number or JSON; done, failed or retry.")
    ],
    arguments: Annotated[
        str | None, typer.Option("--arguments", metavar="JSON", help="With yes to an approval: arguments to change.")
    ] = None,
    reason: Annotated[
        str | None, typer.Option("--reason", metavar="TEXT", help="With no to an approval, or with failed: why.")
    ] = None,
    result: Annotated[
        str | None, typer.Option("--result", metavar="VALUE", help="With done: what the step returned.")
    ] = None,
    by: Annotated[str | None, typer.Option("--by", metavar="NAME", help="Record who answered.")] = None,
    as_json: AsJson = False,
) -> None:
    """Answer a question. With an app, also continue the run."""
    with open_runtime(ctx, app=True) as rt:
        question = rt.question(question_id)
        details = {"--arguments": arguments, "--reason": reason, "--result": result}
        reply = _reply(question, value, details)
        # Dropping an option in silence could approve a call other than the one that was meant.
        if unused := [option for option, given in details.items() if given is not None]:
            raise InvalidInput(
                f"{unused[0]} does not go with {value!r:.60} for an {question.kind}. Nothing was stored."
            )
        root = root_of(rt, question.run_id)

        def answered() -> Run[Any]:
            run = rt.answer(question_id, reply, by=by)
            if all(graph.name != root.graph for graph in settings_of(ctx).app.graphs):
                note("The answer is stored. A worker, or `perdure --app ... recover`, continues the run.")
            return run

        finish(ctx, answered, as_json, watching(rt, [root.id]))


def _reply(question: Question, value: str, details: dict[str, str | None]) -> Any:
    """Removes from `details` the option that it uses."""
    if question.kind == "ask":
        return read_for_schema(value, "The answer", question.schema)
    text = read_argument(value)
    action, actions = text.strip().lower(), ACTIONS[question.kind]
    if (approved := parse_yes_no(action)) is not None:
        action = "approve" if approved else "deny"
    if action not in actions:
        if question.kind == "approval":
            raise InvalidInput(f"Question {question.id} is an approval. Answer yes or no, not {text!r:.60}.")
        raise InvalidInput(
            f"Question {question.id} asks what became of a step. Answer done (with --result), failed (with --reason), "
            f"or retry to call it again, not {text!r:.60}."
        )
    detail: Any = details.pop(_OPTIONS[name]) if (name := actions[action]) else None
    if action == "approve" and detail is not None:
        detail = (question.arguments or {}) | read_object(detail, "--arguments", lambda: question.schema)
    elif action == "done" and detail is not None:
        detail = read_for_schema(detail, "--result", question.schema)
    elif action == "done" and question.schema.get("type") in JSON_TYPES.values():
        raise InvalidInput(f"Step {question.tool!r} returns a value. Give it with --result. Nothing was stored.")
    return reply_for(action, detail)

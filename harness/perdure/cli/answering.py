"""`perdure answer`: what is typed is read in the light of the question."""

from typing import Annotated, Any

import typer

from perdure_checkpoint.errors import InvalidInput
from perdure_graph import Approve, Deny, Outcome, Question, Run

from .output import AsJson, note
from .running import finish, in_view, root_of
from .settings import open_runtime, settings_of
from .values import fitted, object_in, text_of, truth_in

_NOT_NULL = ("string", "integer", "number", "boolean", "array", "object")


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
        reply = _reply(question, text_of(value), details)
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

        finish(ctx, in_view(rt, root.id, answered), as_json)


def _reply(question: Question, text: str, details: dict[str, str | None]) -> Any:
    """Takes from `details` the option that it uses."""
    if question.kind == "ask":
        return fitted(text, question.schema, "The answer")
    word = text.strip().lower()
    if question.kind == "approval":
        approved = {"approve": True, "deny": False}.get(word, truth_in(word))
        if approved is None:
            raise InvalidInput(f"Question {question.id} is an approval. Answer yes or no, not {text!r:.60}.")
        if not approved:
            return Deny(details.pop("--reason") or "")
        if (edits := details.pop("--arguments")) is None:
            return Approve()
        return Approve((question.arguments or {}) | object_in(edits, "--arguments"))
    if word == "done":
        result = details.pop("--result")
        if result is None and question.schema.get("type") in _NOT_NULL:
            raise InvalidInput(f"Step {question.tool!r} returns a value. Give it with --result. Nothing was stored.")
        return Outcome.done(None if result is None else fitted(text_of(result), question.schema, "--result"))
    if word == "failed":
        return Outcome.failed(details.pop("--reason") or "It was reported as failed.")
    if word == "retry":
        return Outcome.retry()
    raise InvalidInput(
        f"Question {question.id} asks what became of a step. Answer done (with --result), failed (with --reason), "
        f"or retry to call it again, not {text!r:.60}."
    )

"""A call that needs a person's input. Its step ends, the run asks, and the call goes on in another step."""

import json
from typing import Annotated, Any, NamedTuple

from pydantic import WithJsonSchema

from perdure_checkpoint.errors import PerdureError
from perdure_graph.state import objects_in

from ...context import Context
from .parameters import checkable
from .results import plain


class InputRequest(NamedTuple):
    """`form` is the JSON Schema of an object. One with no properties asks only for a yes or a no."""

    prompt: str
    form: dict[str, Any]


class InputRequired(PerdureError):
    """Ends a tool's step with questions. `state` is plain JSON that the tool gets back with their answers."""

    def __init__(self, requests: list[InputRequest], state: Any) -> None:
        super().__init__("The call is waiting for input")
        # In hex, because whatever looks like a token or a URL's query is taken out of a stored error. This is a
        # server's reply, and must come back whole, as a result does.
        self.encoded = json.dumps([requests, state]).encode().hex()


class Resumed(NamedTuple):
    """An answer is the form's values, or None if the person declined or nobody answered in time."""

    state: Any
    answers: list[dict[str, Any] | None]


async def ask_for_input(ctx: Context, required: InputRequired, timeout: float | None) -> Resumed:
    requests, state = json.loads(bytes.fromhex(required.encoded))
    return Resumed(state, [await _ask(ctx, InputRequest(*request), timeout) for request in requests])


async def _ask(ctx: Context, request: InputRequest, timeout: float | None) -> dict[str, Any] | None:
    form = request.form
    fields = form.get("properties") or {}
    try:
        if not fields:
            about = {"description": form["description"]} if "description" in form else {}
            yes_or_no = Annotated[bool, WithJsonSchema({"type": "boolean"} | about)]
            return {} if await ctx.ask(request.prompt, yes_or_no, timeout=timeout) else None
        if not checkable(form) or any("$ref" in part for part in objects_in(form)):  # the server will check it
            form = {"type": "object", "properties": {name: {} for name in fields}}
        values_or_none = Annotated[Any, WithJsonSchema({"anyOf": [form, {"type": "null"}]})]
        values = await ctx.ask(request.prompt, values_or_none, timeout=timeout)
    except TimeoutError:
        return None
    defaults = {name: it["default"] for name, it in fields.items() if isinstance(it, dict) and "default" in it}
    return None if values is None else defaults | plain(values)

"""The `output=` of `as_node`: where the result of a graph, an agent or a tool goes in the state."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from ..errors import GraphError

if TYPE_CHECKING:
    from ..calls.context import Context

F = TypeVar("F", bound=Callable[..., Any])


def into(ctx: "Context", field: str, value: Any) -> dict[str, Any]:
    """The update that puts a result in a field. One that appends takes a single result as an item."""
    known = ctx._attempt.execution.plan.schema.fields.get(field)
    is_item = known is not None and known.kind == "append" and not isinstance(value, list | tuple | None)
    return {field: [value] if is_item else value}


def writing(node: F, output: Any, **functions: Any) -> F:
    """Check the arguments of `as_node`, and note the field, so that a mistake shows before anything is paid for."""
    for name, fn in functions.items():
        if fn is not None and not callable(fn):
            raise GraphError(f"as_node takes a function as {name}, as in {name}=lambda state: ..., not {fn!r:.60}.")
    if isinstance(output, str):
        vars(node)["_output_field"] = output
    elif output is not None and not callable(output):
        raise GraphError(f"as_node takes a field's name or a function as output, not {output!r:.60}.")
    return node


def field_written_by(node: Callable[..., Any]) -> str | None:
    field = getattr(node, "_output_field", None)
    return field if isinstance(field, str) else None

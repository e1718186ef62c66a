"""Graphs, agents and tools used as nodes: what they are given, and where their results go in the state."""

import copy
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar

from perdure_checkpoint.codec import can_take_apart, kind_of, same

from ..errors import GraphError
from ..runs import Run
from ..state import Field, fields_of
from .routing import Command

if TYPE_CHECKING:
    from .builder import Graph

F = TypeVar("F", bound=Callable[..., Any])
Update: TypeAlias = Mapping[str, Any] | Command | None
NodeFunction: TypeAlias = Callable[..., Update | Awaitable[Update]]


class NodeContext(Protocol):
    """What these nodes need of their `ctx`."""

    @property
    def _fields(self) -> Mapping[str, Field]: ...

    @property
    def _was_sent(self) -> bool: ...

    async def run(self, graph: "Graph[Any]", input: Any) -> Run[Any]: ...


def into(ctx: NodeContext, field: str, value: Any) -> dict[str, Any]:
    """The update that puts a result in a field. One that appends takes a single result as an item."""
    known = ctx._fields.get(field)
    is_item = known is not None and known.kind == "append" and not isinstance(value, list | tuple | None)
    return {field: [value] if is_item else value}


def writing(node: F, output: Any, **functions: Any) -> F:
    """Check the arguments of `as_node`, and note its output field, so that a mistake shows before the graph runs."""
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


def sharing_state(parent: "Graph[Any]", child: "Graph[Any]") -> NodeFunction:
    """A node that runs `child` on the fields that both graphs' states have."""
    ours, theirs = fields_of(parent.State), fields_of(child.State)
    shared = [field for name, field in ours.items() if name in theirs]
    remedy = f"Use {child.name}.as_node(...) to say what goes in and what comes back."
    if not shared:
        raise GraphError(f"Graphs {parent.name!r} and {child.name!r} have no field in common. {remedy}")
    for field in shared:
        if field.kind == "custom":
            raise GraphError(f"What {child.name!r} adds to {field.name!r} cannot be told from its reducer. {remedy}")

    def sent(argument: Any) -> Any:
        """A `Send`'s argument is the child's input, without the fields that only the parent has."""
        cls = kind_of(argument)
        if cls is child._planned().schema.type or (child._input and cls is not parent._planned().schema.type):
            return argument
        if isinstance(argument, Mapping):
            return {name: value for name, value in argument.items() if name in theirs or name not in ours}
        return _pick(argument, list(theirs.values())) if can_take_apart(cls) else argument

    async def node(state: Any, ctx: NodeContext) -> Update:
        given = before = _pick(state, shared)
        if ctx._was_sent:
            given = sent(state)
            before = _starting_values(child, given)
        after = _pick((await ctx.run(child, given)).state, shared)
        return {
            field.name: _addition(field, before.get(field.name), after[field.name], remedy)
            for field in shared
            if field.name in after and not (field.name in before and same(before[field.name], after[field.name]))
        }

    node.__annotations__["state"] = child.State  # so that an instance of it can be sent
    return node


def _starting_values(child: "Graph[Any]", given: Any) -> dict[str, Any]:
    """The child's first state, with its defaults, so that a default is not taken for a change by the child."""
    plan = child._planned()
    return plan.schema.first(plan.read_input(copy.deepcopy(given)))


def _pick(state: Any, fields: list[Field]) -> dict[str, Any]:
    if isinstance(state, Mapping):
        return {field.name: state[field.name] for field in fields if field.name in state}
    return {field.name: getattr(state, field.name) for field in fields if hasattr(state, field.name)}


def _addition(field: Field, old: Any, new: Any, remedy: str) -> Any:
    """The update that takes the parent's field from `old` to `new`, so that nothing is counted twice."""
    if old is None or field.kind == "replace":
        return new
    if field.kind == "add":
        return new - old
    if field.kind == "merge":
        if old.keys() - new.keys():
            raise GraphError(f"The child run removed keys of {field.name!r}, which its parent only adds to. {remedy}")
        return {key: value for key, value in new.items() if key not in old or not same(old[key], value)}
    if not same(list(old), list(new[: len(old)])):
        raise GraphError(f"The child run changed items of {field.name!r}, which its parent only appends to. {remedy}")
    return new[len(old) :]

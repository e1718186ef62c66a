"""A graph used directly as a node. It runs as a child on the fields that both states have."""

import copy
from collections.abc import Mapping
from typing import Any

from perdure_checkpoint.codec import can_take_apart, kind_of, same

from ..calls.context import Context
from ..errors import GraphError
from ..state.fields import Field, fields_of
from .builder import Graph, NodeFunction, Update


def sharing_state(parent: Graph[Any], child: Graph[Any]) -> NodeFunction:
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

    async def node(state: Any, ctx: Context) -> Update:
        given = before = _pick(state, shared)
        if ctx._attempt.task.arg:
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


def _starting_values(child: Graph[Any], given: Any) -> dict[str, Any]:
    """With its defaults, which are no change to the fields that a `Send` left out."""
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

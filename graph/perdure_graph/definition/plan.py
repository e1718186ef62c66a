"""A graph made ready to run: checked, with its state's validators built and its functions' signatures read."""

import dataclasses
import enum
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from perdure_checkpoint.codec import Codec, Json, brief, describe_type, hints_of, require_one_record
from perdure_checkpoint.errors import PerdureError, did_you_mean

from ..errors import GraphError
from ..introspection import cells_of, names_used
from ..state import describe_members, schema_for, uses_heaps
from .langgraph_hints import OF_A_NODES_PARAMETER
from .nesting import field_written_by
from .retry import Retry
from .routing import END, Send
from .shape import Shape

if TYPE_CHECKING:
    from .builder import Graph

MAX_FAN_OUT = 100_000


class Node(NamedTuple):
    name: str
    fn: Callable[..., Any]
    is_async: bool
    ctx: inspect.Parameter | None
    retry: Retry | None
    timeout: float | None
    to: list[str]
    # Its tasks begin before what led to them is on disk, so that a step's intent can share that commit. This is only
    # for Perdure's own nodes, which make a `ctx` call or commit before they wait or let any other effect happen.
    starts_early: bool = False

    @staticmethod
    def of(name: str, fn: Any, retry: Retry | None, timeout: float | None, to: list[str]) -> "Node":
        if not callable(fn):
            raise GraphError(f"Node {name!r} must be a function of the state, or a graph, not {fn!r:.60}.")
        if not isinstance(retry, Retry | None):
            raise GraphError(f"The retry of node {name!r} must be a Retry, as in Retry(attempts=3), not {retry!r}.")
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise GraphError(f"The timeout of node {name!r} must be a number of seconds above 0, not {timeout!r}.")
        return Node(name, fn, is_async(fn), _ctx_parameter(name, fn), retry, timeout, to)

    def call(self, state: Any, make_ctx: Callable[[], Any]) -> Any:
        if self.ctx is None:
            return self.fn(state)
        if self.ctx.kind is inspect.Parameter.KEYWORD_ONLY:
            return self.fn(state, **{self.ctx.name: make_ctx()})
        return self.fn(state, make_ctx())

    def mentions(self) -> Iterator[Any]:
        """What the function refers to by name or closure. Child graphs are found among it before they first run."""
        fn = unwrapped(self.fn)
        if isinstance(fn, types.FunctionType):
            yield from (fn.__globals__.get(name) for name in names_used(fn.__code__))
            yield from (value for _, _, value in cells_of(fn))


class Router(NamedTuple):
    source: str
    fn: Callable[[Any], Any]
    targets: list[str]
    aliases: dict[Any, str]


class Migration(NamedTuple):
    fn: Callable[[dict[str, Any]], dict[str, Any]] | None
    nodes: dict[str, str]


class Steering(NamedTuple):
    """How a graph takes messages while it runs."""

    node: str  # reads them. A run that would end with one unread goes there.
    inbox: str | None  # the name of a signal that carries messages too
    read: Callable[[Any], Any]  # checks an input, and gives the message for it
    stand_in: Callable[[Any], Mapping[str, Any]]  # from a `Send`'s argument, the update for a task that goes on waiting
    goes_first: Callable[[Any], bool] = lambda _: False  # from the same, whether the held tasks wait for this one


class Plan:
    def __init__(self, graph: "Graph[Any]") -> None:
        self.name, self.graph = graph.name, graph
        self.undoes_on_failure = graph._on_failure == "undo"
        self.steering = graph._steering
        self.schema = schema = schema_for(graph.State)
        self.nodes = dict(graph._nodes)
        self.migrations = dict(graph._migrations)
        self.read_input: Callable[[Any], Any] = graph._input or (lambda given: given)
        self.always: dict[str, list[Json]] = {}
        self.routers: dict[str, list[Router]] = {}
        for source, target, kind in graph._edges:
            if kind == "always":
                self.always.setdefault(source, []).append([target])
        for router in graph._routers:
            self.routers.setdefault(router.source, []).append(router)
        outputs = {f"node {node.name!r}": field_written_by(node.fn) for node in self.nodes.values()}
        for who, field in ({f"graph {self.name!r}": graph._output} | outputs).items():
            if field is not None and field not in schema.fields:
                hint = did_you_mean(field, schema.fields)
                raise GraphError(f"The output of {who} is the unknown field {field!r}. {hint}")
        of_state = [field.annotation for field in schema.fields.values()]
        self._annotations = [PerdureError, *of_state, graph.State, *map(_argument_type, self.nodes.values())]
        self._codecs: dict[tuple[Any, ...], Codec] = {}
        classes = Codec(of_state).types.annotated()
        of_sends = Codec(map(_argument_type, self.nodes.values())).types.annotated()
        schema.uses_heaps = uses_heaps(
            [
                *(node.fn for node in self.nodes.values()),
                *(router.fn for router in graph._routers),
                *(field.reducer for field in schema.fields.values()),
                *(schema.type, *classes),
            ]
        )
        self.shape = Shape(
            graph.name,
            graph.version,
            list(self.nodes),
            [list(edge) for edge in graph._edges],
            {name: [field.kind, field.describe()] for name, field in schema.fields.items()},
            {describe_type(cls): _members(cls) for cls in classes},
            graph._output,
            graph._kind,
            describe_members(schema.fields, [*classes, *(cls for cls in of_sends if cls is not schema.type)]),
        )
        self.shape.check_names()

    def codec(self, registered: tuple[Any, ...]) -> Codec:
        if registered not in self._codecs:
            self._codecs[registered] = Codec([*self._annotations, *registered])
        return self._codecs[registered]

    @functools.cached_property
    def descendants(self) -> "list[Graph[Any]]":
        found = [self.graph]
        for graph in found:
            found += [child for child in dict.fromkeys(graph._children()) if child not in found]
        return found[1:]


def choices(codec: Codec, chosen: Any, targets: Sequence[str], who: str, aliases: dict[Any, str] | None = None) -> Json:
    """A router's or `goto`'s choice as it is stored: `[node]` for an edge, `[node, argument]` for a Send.

    An empty list with one possible target is `[node, None, None]`: that node is skipped, and what follows it runs.
    """
    items = chosen if isinstance(chosen, list | tuple) else [chosen]
    if len(items) > MAX_FAN_OUT:
        raise GraphError(f"{who} chose {len(items):,} tasks, and the limit is {MAX_FAN_OUT:,}. Send them in batches.")
    if not items:
        return [[targets[0], None, None]] if len(targets) == 1 else []
    if len(items) > 4:  # fewer cannot fill a record
        require_one_record([item.arg for item in items if isinstance(item, Send)], f"{who} chose Sends that together")
    stored = []
    for item in items:
        node = item.node if isinstance(item, Send) else item
        if aliases and not isinstance(item, Send):
            node = next((name for alias, name in aliases.items() if alias == node), node)
        if node not in targets and item != END:
            raise GraphError(f"{who} chose {brief(node)}, which is not among its targets. {_advice(node, targets)}")
        node = END if node == END else targets[targets.index(node)]
        stored.append([node, codec.encode(item.arg, f"Send({node!r}).arg")] if isinstance(item, Send) else [node])
    return stored


def _advice(node: Any, targets: Sequence[str]) -> str:
    if isinstance(node, Iterator):
        return "To choose several, return a list."
    if not targets:
        return "List where it may go in add_node(..., to=[...])."
    return did_you_mean(node if isinstance(node, str) else brief(node), targets)


def is_async(fn: Any) -> bool:
    if type(fn) is types.FunctionType and not vars(fn):  # the usual case, and every step asks
        return bool(fn.__code__.co_flags & inspect.CO_COROUTINE)
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


def takes(fn: Any, *arguments: Any) -> bool:
    try:
        inspect.signature(fn, follow_wrapped=False).bind(*arguments)
    except TypeError:
        return False
    except ValueError:  # a built-in
        pass
    return True


def unwrapped(fn: Any) -> Any:
    """The function behind partials, bound methods, decorators and callable objects."""
    if type(fn) is types.FunctionType and not hasattr(fn, "__wrapped__"):  # the usual case, and every step asks
        return fn
    while isinstance(fn, functools.partial):
        fn = fn.func
    if not inspect.isroutine(fn) and not isinstance(fn, type) and not hasattr(fn, "__wrapped__"):
        fn = type(fn).__call__
    return inspect.unwrap(getattr(fn, "__func__", fn))


def _ctx_parameter(name: str, fn: Any) -> inspect.Parameter | None:
    """The second parameter, unless it has a default and another name, as `i` has in `lambda state, i=i: ...`."""
    try:
        signature = inspect.signature(fn)
    except ValueError:  # a built-in
        return None
    rest = [p for p in list(signature.parameters.values())[1:] if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    ctx = next((p for p in rest if p.name == "ctx" or p.default is p.empty), None)
    if ctx and ctx.name in OF_A_NODES_PARAMETER:
        raise GraphError(
            f"Node {name!r} takes `{ctx.name}`, and a node takes (state) or (state, ctx). "
            f"Use {OF_A_NODES_PARAMETER[ctx.name]}."
        )
    if ctx and ctx is not rest[0] and ctx.kind is ctx.POSITIONAL_OR_KEYWORD:
        ctx = ctx.replace(kind=ctx.KEYWORD_ONLY)
    try:
        if ctx is None or ctx.kind is ctx.KEYWORD_ONLY:
            signature.bind(None, **({ctx.name: None} if ctx else {}))
        else:
            signature.bind(None, None)
    except TypeError:
        raise GraphError(f"Node {name!r} must take (state) or (state, ctx), and it takes {signature}.") from None
    return ctx


def _argument_type(node: Node) -> Any:
    """The annotation of a node's first parameter, which is the type of what is sent to it."""
    fn = unwrapped(node.fn)
    with suppress(ValueError, StopIteration):
        return hints_of(fn).get(next(iter(inspect.signature(node.fn).parameters)))
    return None


def _members(cls: Any) -> list[str]:
    if issubclass(cls, enum.Enum):
        return list(cls.__members__)
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return list(getattr(cls, "__pydantic_fields__", None) or getattr(cls, "_fields", ()))

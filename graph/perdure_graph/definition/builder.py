"""The graph builder."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeAlias, get_args

from typing_extensions import TypeVar

from perdure_checkpoint.codec import bounded

from ..errors import GraphError, check_name
from ..runs import Limits, Run
from .langgraph_hints import OF_A_GRAPH, no_attribute
from .nesting import NodeContext, NodeFunction, Update, into, sharing_state, writing
from .plan import Migration, Node, Plan, Router, Steering, takes
from .retry import Retry
from .routing import END, START, Route

if TYPE_CHECKING:
    import networkx

S = TypeVar("S")
Output = TypeVar("Output", covariant=True, default=Any)
OnFailure: TypeAlias = Literal["stop", "undo"]


class Graph(Generic[S, Output]):
    """Nodes and edges over a state, which is a pydantic model, a dataclass or a TypedDict.

    `input` turns what is passed to `run` into an update of the state. `output` names the field that `Run.output` gives.
    With `on_failure="undo"`, a run that fails takes back its steps, newest first.
    """

    _kind = "graph"
    _steering: Steering | None = None

    def __init__(
        self,
        name: str,
        State: type[S],
        version: int = 1,
        *,
        input: Callable[[Any], Any] | None = None,
        output: str | None = None,
        on_failure: OnFailure = "stop",
    ) -> None:
        check_name("A graph's name", name, GraphError)
        if not isinstance(version, int) or version < 1:
            raise GraphError(f"The version of graph {name!r} must be a whole number from 1 up, not {version!r}.")
        if on_failure not in get_args(OnFailure):
            raise GraphError(f"The on_failure of graph {name!r} is 'stop' or 'undo', not {on_failure!r}.")
        self.name = name
        self.State = State
        self.version = version
        self._input = input
        self._output = output
        self._on_failure = on_failure
        self._nodes: dict[str, Node] = {}
        self._edges: list[list[str]] = []
        self._routers: list[Router] = []
        self._migrations: dict[int, Migration] = {}
        self._plan: Plan | None = None

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            raise no_attribute(self, name, OF_A_GRAPH)

    def add_node(
        self,
        name: str,
        fn: "NodeFunction | Graph[Any]",
        *,
        retry: Retry | None = None,
        timeout: float | None = None,
        to: Iterable[str] = (),
    ) -> None:
        """Add `fn(state)` or `fn(state, ctx)`, plain or async, or another graph. `to` lists where it may `goto`."""
        check_name("A node's name", name, GraphError)
        if name in self._nodes or name in (START, END):
            raise GraphError(f"Graph {self.name!r} already has a node {name!r}. Give this one another name.")
        if isinstance(fn, Graph):
            fn = fn._as_node_of(self)
        elif hasattr(type(fn), "as_node"):  # a tool, which called directly would skip its approval and its step
            raise GraphError(f"Node {name!r} is {fn!r:.60}. To call it in a graph, add its as_node(output=...).")
        targets = _names(to)
        self._nodes[name] = Node.of(name, fn, retry, timeout, targets)
        self._add_edges(name, targets, "goto")

    def add_edge(self, a: str, b: str) -> None:
        """Run `b` after `a`. Several edges out run in parallel; several in make a join."""
        self._add_edges(a, [b], "always")

    def add_conditional_edges(
        self, a: str, fn: Callable[[S], Route | Awaitable[Route]], targets: Iterable[str] | Mapping[Any, str]
    ) -> None:
        """After `a`, go where `fn(state)` says: a target, `END`, or a list of targets and `Send`s.

        `targets` may be a dict from what `fn` returns to node names.
        """
        if not callable(fn):
            raise GraphError(f"The router after {a!r} must be a function of the state, not {fn!r}.")
        if not takes(fn, None):
            raise GraphError(f"The router after {a!r} must take only the state. What needs ctx belongs in a node.")
        aliases = dict(targets) if isinstance(targets, Mapping) else {}
        names = _names(aliases.values() if aliases else targets)
        if not names:
            raise GraphError(f"The router after {a!r} has no targets. List the nodes that it may return.")
        self._routers.append(Router(a, fn, names, aliases))
        self._add_edges(a, names, "router")

    def add_migration(
        self,
        from_version: int,
        fn: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
        nodes: Mapping[str, str] | None = None,
    ) -> None:
        """Bring threads of `from_version` to the next. `fn` converts the state; `nodes` maps old names to new."""
        if not 1 <= from_version < self.version:
            raise GraphError(
                f"Graph {self.name!r} is at version {self.version}, so it has no use for a migration from version "
                f"{from_version}. Raise the graph's version."
            )
        if from_version in self._migrations:
            raise GraphError(f"Graph {self.name!r} already has a migration from version {from_version}. Combine them.")
        self._migrations[from_version] = Migration(fn, dict(nodes or {}))
        self._plan = None

    def check(self) -> None:
        """Raise `GraphError` if the graph is malformed. Its first run does this too."""
        self._planned().shape.check()

    def to_networkx(self) -> "networkx.DiGraph[str]":
        """The nodes, with `START` and `END`. An edge's `kind` is `always`, `router` or `goto`."""
        return self._planned().shape.as_drawn().to_networkx()

    def as_node(
        self,
        *,
        input: Callable[[Any], Any],
        output: "str | Callable[[Run[S, Output]], Update] | None" = None,
    ) -> NodeFunction:
        """A node that runs this graph as a child on `input(state)`.

        `output` is the field that takes the child's output, or a function from its `Run` to an update.
        """

        async def node(state: Any, ctx: NodeContext) -> Update:
            run = await ctx.run(self, input(state))
            if isinstance(output, str):
                return into(ctx, output, run.output if self._output else run.state)
            return output(run) if output else None

        return writing(node, output, input=input)

    def _preflight(self, limits: Limits) -> None:
        """A subclass raises here if a run could not succeed in this process, before that run writes anything."""

    def _children(self) -> "Iterable[Graph[Any]]":
        """The graphs that this one may run as children, as far as its nodes show."""
        return [item for node in self._nodes.values() for item in node.mentions() if isinstance(item, Graph)]

    def _as_node_of(self, parent: "Graph[Any]") -> NodeFunction:
        return sharing_state(parent, self)

    def _add_edges(self, source: str, targets: list[str], kind: str) -> None:
        for node in (source, *targets):
            if not isinstance(node, str):
                raise GraphError(f"An edge joins two node names, not {node!r:.60}. Add one edge for each pair.")
        self._edges += [edge for target in targets if (edge := [source, target, kind]) not in self._edges]
        self._plan = None

    def _planned(self) -> Plan:
        if self._plan is None:
            self._plan = Plan(self)
        return self._plan


def _names(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(dict.fromkeys(bounded(names, "the targets")))

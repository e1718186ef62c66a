"""The graphs that this process has code for, and the reading of stored runs with them. These methods block."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from functools import partial
from types import FunctionType, ModuleType
from typing import Any
from weakref import WeakSet, WeakValueDictionary

from perdure_checkpoint.codec import Codec, Json, find_unknown
from perdure_checkpoint.errors import InvalidInput, NotFound, PerdureError, did_you_mean
from perdure_checkpoint.journal import is_time, require_question, require_row
from perdure_checkpoint.storage import Backend, RunRow, Tree, no_such_run

from ..definition import Graph, Node, Plan, unwrapped
from ..errors import GraphError, IncompatibleGraph
from ..progress import Progress, task_at
from ..runs import Contents, Run
from .bindings import are_equal, stamp_of
from .loading import RunLookups, StoredContents, WarmThreads, load, load_outline, state_of
from .upgrades import fit

_LARGEST_TABLE, _MOST_SEARCHED = 500, 5000
_MOST_KEPT = 1000  # graphs that were built for a request, and whose runs may still need them


def plan_of(graph: Graph[Any]) -> Plan:
    if not isinstance(graph, Graph):
        raise InvalidInput(f"A Graph or an Agent is needed here, not {graph!r:.60}.")
    return graph._planned()


class Catalog:
    def __init__(
        self,
        reading: Callable[[], AbstractContextManager[Backend]],
        types: Iterable[Any],
        clock: Callable[[], float] = time.time,
    ) -> None:
        """`reading` gives a backend even after the Runtime has closed, since a `Run` loads its state late."""
        self.graphs: dict[str, Graph[Any]] = {}
        self._registered: set[str] = set()  # the names that the user registered, at any time
        self._given: dict[str, Graph[Any]] = {}  # those in Runtime(graphs=...)
        self._deployed: dict[str, Graph[Any]] = {}  # those, and the graphs within them
        self._kept: OrderedDict[str, tuple[Graph[Any], int]] = OrderedDict()  # by stamp, with how many runs need each
        self._scheduled: dict[str, tuple[str, Graph[Any]]] = {}  # by a schedule's name: a stamp and its graph
        self._reading, self._clock = reading, clock
        self._types = tuple(types)
        self._codec_without_graph = Codec(self._types)
        self._shared: Codec | None = None
        self._fetched, self._fetched_lock = WeakSet[StoredContents](), threading.Lock()
        self._runs = WeakValueDictionary[int, Run[Any]]()  # by `id`, since two may be equal
        self.warm = WarmThreads()

    def add(self, graph: Graph[Any], *, replace: bool = True) -> Plan:
        """Register a graph, and the graphs that its nodes visibly run as children.

        Without `replace` it counts as a child itself. A child never takes the name of a graph that the user registered.
        """
        plan = plan_of(graph)
        if self.graphs.get(graph.name) is not graph and (replace or graph.name not in self._registered):
            for child in reversed(_graphs_within(graph)):
                if child.name not in self._registered:
                    with suppress(GraphError):  # unfinished, perhaps; it is checked again if it is ever run
                        plan_of(child)
                        self.graphs[child.name] = child
            self.graphs[graph.name], self._shared = graph, None
        if replace:
            self._registered.add(graph.name)
        return plan

    def add_all(self, graphs: Iterable[Graph[Any]]) -> None:
        named: dict[str, Graph[Any]] = {}
        for graph in graphs:
            self.add(graph)
            if named.setdefault(graph.name, graph) is not graph:
                raise GraphError(f"Two graphs are named {graph.name!r}. Runs find their code by name, so rename one.")
        self._given, self._deployed = named, dict(self.graphs)

    def keep_for_run(self, graph: Graph[Any], stamp: str | None = None) -> str:
        """A root run's stamp, made if not given. Its graph is kept for it, since a later one may take the name."""
        if stamp and stamp in self._kept:
            return stamp
        stamp = stamp or stamp_of(graph)
        if self._deployed.get(graph.name) is not graph:
            self._kept[stamp] = graph, self._kept.pop(stamp, (graph, 0))[1] + 1
            if len(self._kept) > _MOST_KEPT:
                self._kept.popitem(last=False)
        return stamp

    def keep_for_schedule(self, name: str, graph: Graph[Any]) -> str:
        """As `keep_for_run`, for all of a schedule's runs."""
        stamp = stamp_of(graph)
        if self._deployed.get(graph.name) is not graph:
            self._scheduled[name] = stamp, graph
        return stamp

    def run_ended(self, stamp: str | None) -> None:
        if stamp and (kept := self._kept.pop(stamp, None)) and kept[1] > 1:
            self._kept[stamp] = kept[0], kept[1] - 1

    def plan_for(self, row: RunRow) -> Plan:
        """The code that a stored run goes on with: the graph that started it, the Runtime's own, or an equal one."""
        latest = self.plan(row.graph)
        if row.parent_id:
            return self._graph_of_child(row)._planned()
        if row.stamp is None:  # a run of format 1
            return self._deployed[row.graph]._planned() if row.graph in self._deployed else latest
        if own := self._kept.get(row.stamp):
            return own[0]._planned()
        scheduled = dict(list(self._scheduled.values()))
        if row.stamp in scheduled:
            return scheduled[row.stamp]._planned()
        if row.graph in self._deployed:
            return self._deployed[row.graph]._planned()
        for graph in (self.graphs[row.graph], *scheduled.values(), *(graph for graph, _ in list(self._kept.values()))):
            if graph.name == row.graph and are_equal(row.stamp, stamp_of(graph)):
                return graph._planned()
        raise IncompatibleGraph(
            f"Run {row.id} was started with another {row.graph!r} than this process has built: their functions close "
            "over different values, or over some that cannot be compared. If one graph serves every run of that name, "
            "pass it in Runtime(graphs=[...]), and keep what differs between users in the state or in deps."
        )

    def _graph_of_child(self, row: RunRow) -> Graph[Any]:
        """A child has no stamp, so its graph is looked for within its root's. A parent hands over the graph itself."""
        found: list[Graph[Any]] = []
        with suppress(NotFound, IncompatibleGraph):
            root = self.plan_for(self.row(row.root_id)).graph
            found = [graph for graph in (root, *_graphs_within(root)) if graph.name == row.graph]
        if found and all(are_equal(stamp_of(found[0]), stamp_of(other)) for other in found[1:]):
            return found[0]
        if row.graph in self._given:
            return self._given[row.graph]
        raise IncompatibleGraph(
            f"Run {row.id} is a child, and this process cannot tell which {row.graph!r} its parent gave it. Fork its "
            f"root, run {row.root_id}. If one graph serves every run of that name, pass it in Runtime(graphs=[...])."
        )

    def plan_for_edit(self, child: RunRow) -> Plan:
        """An edit runs no node, so any graph of the child's name will do if its own is not found."""
        try:
            return self.plan_for(child)
        except IncompatibleGraph:
            return self.plan(child.graph)

    def chosen(self) -> dict[str, Graph[Any]]:
        """The graphs that the user registered, without those that were only found inside them."""
        return {name: self.graphs[name] for name in sorted(self._registered)}

    def plan(self, name: str) -> Plan:
        if name not in self.graphs:
            raise NotFound(
                f"The graph {name!r} is not registered. Pass it in Runtime(graphs=[...]), or its module as --app. "
                + (did_you_mean(name, self.graphs) if self.graphs else "")
            )
        return self.graphs[name]._planned()

    def find(self, name: str) -> Plan | None:
        return self.plan(name) if name in self.graphs else None

    def find_for(self, row: RunRow) -> Plan | None:
        """For reading a run, which any graph of its name can do."""
        if row.parent_id is None and row.graph in self.graphs:
            with suppress(IncompatibleGraph):
                return self.plan_for(row)
        return self.find(row.graph)

    def codec(self, plan: Plan | None) -> Codec:
        return plan.codec(self._types) if plan else self._codec_without_graph

    def shared_codec(self) -> Codec:
        """For the KV store and contexts: the registered types, and those of every registered graph's state."""
        if self._shared is None:
            self._shared = Codec([*self._types, *(graph.State for graph in list(self.graphs.values()))])
        return self._shared

    def stored_context(self, context: Any) -> Json:
        return None if context is None else self.shared_codec().encode(context, "context")

    def context_for_nodes(self, row: RunRow, stored: Json) -> Any:
        if unknown := find_unknown(context := self.shared_codec().decode(stored, frozen=True)):
            raise IncompatibleGraph(
                f"Run {row.id} cannot go on here: in its context, {unknown.why}. Give the Runtime a class that fits "
                "in types=[...]."
            )
        return context

    def row(self, run_id: str) -> RunRow:
        with self._reading() as backend:
            row = backend.run(run_id)
        if row is None:
            raise no_such_run(run_id)
        return row

    def root_of(self, run_id: str) -> RunRow:
        row = require_row(self.row(run_id))
        return self.row(row.root_id) if row.parent_id else row

    def get(self, run_id: str, plan: Plan | None = None, *, with_state: bool = False) -> Run[Any]:
        """A run whose rows and last records are sound. A long thread is loaded only for the state, or `with_state`."""
        with self._reading() as backend:
            tree = backend.brief_tree(run_id)
        for row in tree.everyone:
            require_row(row)
        for question in tree.questions:
            require_question(question)
        contents = self._contents(tree.runs[0], plan)
        contents.check(with_state=with_state)
        with self._fetched_lock:
            self._fetched.add(contents)
        return self._run(tree, lambda: contents, was_unpruned=contents.was_unpruned)

    def keep_fetched_states(self, thread: str | None = None) -> None:
        """Call this before records are dropped, so that a run which a caller got earlier still has its state."""
        with self._fetched_lock:
            fetched, runs = list(self._fetched), list(self._runs.values()) if thread is None else []
        for contents in fetched:
            contents.keep_from_loss(thread)
        for run in runs:  # a deleted run raises when it is read, but a pruned one would be empty
            with suppress(PerdureError):
                run._read_outcomes()

    def listed(self, tree: Tree) -> Run[Any]:
        """A damaged run is listed too, and can be cancelled. Reading its state says what is wrong."""
        tree = tree.at(self._clock())
        later = partial(self._contents, tree.runs[0]), self._lookups(tree)
        try:
            return self._lent(Run(tree, *later))
        except (ValueError, TypeError, OverflowError, OSError):
            return Run(Tree([_with_readable_fields(row) for row in tree.runs], tree.questions), *later)

    def describe(self, tree: Tree, plan: Plan, progress: Progress) -> Run[Any]:
        """A run whose state is already in memory."""
        contents = state_of(progress, plan)
        return self._run(tree, lambda: contents)

    def require_fit(self, rows: Iterable[RunRow], *, thorough: bool = False) -> None:
        """Raise `IncompatibleGraph` for an unfinished run that its registered graph could not continue."""
        for row in map(require_row, rows):
            plan = self.find_for(row)
            unfinished = row.head and row.status in ("running", "waiting", "failed")
            if plan and unfinished and (thorough or row.signature != plan.shape.signature):
                if row.status == "failed" and self.is_left_behind(row):
                    continue
                with self._reading() as backend:
                    loaded = self.warm.load(backend, row, self.codec(plan))
                if loaded:
                    stays_as_stored = loaded.progress.shape.signature == plan.shape.signature
                    fit(loaded, plan, f"Run {row.id}")
                    self._require_results_fit(loaded.progress)
                    if stays_as_stored:
                        self.warm.keep(row, loaded)

    def result(self, run_id: str, plan: Plan) -> Run[Any]:
        """A completed child as its parent reads it: with the state that the present code would have left."""
        with self._reading() as backend:
            tree, loaded = backend.brief_tree(run_id), load(backend, run_id, self.codec(plan))
        if loaded is None:
            return self.get(run_id, plan)
        fit(loaded, plan, f"Run {run_id}")
        return self.describe(tree, plan, loaded.progress)

    def is_left_behind(self, row: RunRow) -> bool:
        """Whether a task that it ran under has finished, so that nothing will ever resume it."""
        with self._reading() as backend:
            while row.parent_id and row.address and (parent := backend.run(row.parent_id)):
                outline = load_outline(backend, parent)
                if not outline or outline.undoing or task_at(row.address) not in outline.tasks:
                    return True
                row = parent
        return False

    def _require_results_fit(self, parent: Progress) -> None:
        """A task that is part way through reads its completed children again."""
        children = [call.child for task in parent.tasks.values() for call in task.calls.values() if call.child]
        with self._reading() as backend:
            rows = (
                [row for row in backend.runs_by_id(children).values() if row.status == "completed"] if children else []
            )
        for row in rows:
            if (plan := self.find(row.graph)) and row.signature != plan.shape.signature:
                self.result(row.id, plan)

    def _run(self, tree: Tree, contents: Callable[[], Contents], *, was_unpruned: bool = True) -> Run[Any]:
        return self._lent(Run(tree.at(self._clock()), contents, self._lookups(tree, was_unpruned=was_unpruned)))

    def _lent(self, run: Run[Any]) -> Run[Any]:
        with self._fetched_lock:
            self._runs[id(run)] = run
        return run

    def _lookups(self, tree: Tree, *, was_unpruned: bool = False) -> RunLookups:
        return RunLookups(self._reading, self.shared_codec, self._clock, tree, self._clock(), was_unpruned)

    def _contents(self, row: RunRow, plan: Plan | None = None) -> StoredContents:
        plan = plan or self.find_for(row)
        return StoredContents(self._reading, row, self.codec(plan), plan)


def _with_readable_fields(row: RunRow) -> RunRow:
    created_at = row.created_at if is_time(row.created_at) else 0
    return row._replace(usage="{}", labels=None, created_at=created_at, updated_at=created_at, wake_at=None)


def _graphs_within(graph: Graph[Any]) -> list[Graph[Any]]:
    """The graphs that it may run at any depth, nearest first. One that is missed is checked only when it is run."""
    found = [graph]
    for parent in found:
        children = [*parent._children(), *(child for node in parent._nodes.values() for child in _mentioned(node))]
        found += [child for child in dict.fromkeys(children) if child not in found]
    return found[1:]


def _mentioned(node: Node) -> list[Graph[Any]]:
    """Graphs that a node reaches through a module, a dict or list, or a helper function in its own module."""
    home, items, seen = getattr(unwrapped(node.fn), "__module__", None), list(node.mentions()), set[int]()
    for item in items:
        if id(item) in seen or len(items) > _MOST_SEARCHED:
            continue
        seen.add(id(item))
        if isinstance(item, ModuleType):
            items += [value for value in list(vars(item).values()) if issubclass(type(value), Graph)]
        elif type(item) in (dict, list, tuple) and len(item) <= _LARGEST_TABLE:
            items += list(item.values()) if isinstance(item, dict) else item
        elif isinstance(item, FunctionType) and item.__module__ == home:
            items += node._replace(fn=item).mentions()
    return [item for item in items if isinstance(item, Graph)]

"""What the sweep builds, and the operations that it times on each.

A shape's function is given an open `Runtime` and a size. It fills the workspace, and returns its operations.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count

from perdure import Limits

from . import sweep_app as app

UNLIMITED = Limits(steps=None)
SHAPES = {}  # by name: the function, its small size, and what that counts


@dataclass
class Operation:
    """One operation, through each interface that has it. `{}` in a command or path stands for what `given` returns.

    `call` takes either Runtime and that value. A route is a path to get, or a method, a path and a body.
    """

    name: str
    call: Callable | None = None
    command: str | None = None
    route: str | tuple | None = None
    page: str | None = None
    given: Callable = lambda: None  # called before each try, and not timed
    grows: bool = False  # its answer is ten times as large at ten times the size
    times: int = 1  # how many of the operation one try makes


def shape(size, counts):
    def register(build):
        SHAPES[build.__name__] = build, size, counts
        return build

    return register


def wait_briefly(rt, run_id):
    with suppress(TimeoutError):
        rt.wait(run_id, 0.03)


def reading(run_id, *, grow=()):
    """What anyone may ask about one run. `grow` has the names of those whose answers grow with this shape."""
    page = f"/runs/{run_id}"
    operations = [
        Operation("status", lambda rt, _: rt.get(run_id).status),
        Operation(
            "list runs", lambda rt, _: rt.runs(children=False, limit=10), "runs --limit 10", "/api/runs?limit=10"
        ),
        Operation("the run in full", lambda rt, _: rt.get(run_id).state, f"show {run_id} --json", f"/api{page}"),
        Operation("overview", page=page),
        Operation("node statuses", route=f"/api{page}/graph"),
        Operation("a page of checkpoints", route=f"/api{page}/checkpoints?limit=10"),
        Operation("list history", lambda rt, _: rt.history.list_sessions(limit=10)),
    ]
    for operation in operations:
        operation.grows = operation.name in grow
    return operations


def signalling(name, value=None, *, signal=lambda: "next"):
    return Operation(
        name,
        lambda rt, given: rt.signal("t", given, value),
        f"signal t '{{}}' {json.dumps(value)}",
        ("POST", "/api/signals?wait=60", {"thread": "t", "name": "{}", "value": value}),
        given=signal,
    )


def latest_events(rt, run_id):
    offset = list(rt.events(run_id))[-5].offset
    return Operation(
        "the last events",
        lambda rt, _: list(rt.events(run_id, after=offset)),
        f"events {run_id} --after {offset}",
        f"/api/runs/{run_id}/events?after={offset}",
    )


def answering(name, ask):
    return Operation(
        name,
        lambda rt, question_id: rt.answer(question_id, True),
        "answer {} yes",
        ("POST", "/api/questions/{}/answer?wait=60", {"action": "approve"}),
        given=lambda: ask().questions[0].id,
    )


def forking(checkpoint_id, *, grows=False):
    route = ("POST", f"/api/checkpoints/{checkpoint_id}/fork?wait=60", {})
    return Operation("fork", lambda rt, _: rt.fork(checkpoint_id), f"fork {checkpoint_id}", route, grows=grows)


def whole_state_over_http(operation):
    """These routes answer with the run's whole state, so there the operation is one whose answer grows."""
    route, operation.route = operation.route, None
    return [operation, Operation(f"{operation.name}, with its state", route=route, given=operation.given, grows=True)]


def turn(name, graph, given):
    return Operation(
        name,
        lambda rt, _: rt.run(graph, given, thread="t").output,
        f"run {graph.name} '{given if isinstance(given, str) else json.dumps(given)}' --thread t",
        ("POST", "/api/runs?wait=60", {"graph": graph.name, "input": given, "thread": "t"}),
    )


@shape(150, "turns of a chat")
def thread(rt, size):
    for number in range(size):
        run = rt.run(app.chat, f"order {number}", thread="t")

    def waiting():
        return rt.run(app.chat, "Refund it", thread="t")

    def steer(rt, _):
        rt.cancel(rt.run(app.chat, "Wait a moment", thread="t", on_busy="steer").id)

    page = f"/runs/{run.id}"
    return [
        *reading(run.id, grow=["the run in full"]),
        Operation("outputs of ten turns", lambda rt, _: [each.output for each in rt.runs(limit=10)]),
        Operation("events of a turn", lambda rt, _: list(rt.events(run.id)), f"events {run.id}", f"/api{page}/events"),
        latest_events(rt, run.id),
        Operation("messages of a turn", None, None, f"/api{page}/messages", f"{page}/conversation"),
        Operation("model calls", lambda rt, _: rt.model_calls(run.id), None, f"/api{page}/model-calls"),
        Operation("task graph", lambda rt, _: rt.to_networkx(run.id)),
        Operation("search", lambda rt, _: rt.history.search_sessions("7", limit=1), "search 7 --limit 1"),
        *whole_state_over_http(turn("one more turn", app.chat, "Hello")),
        Operation("a turn of an agent built anew", lambda rt, _: rt.run(app.new_chat(), "Hello", thread="t").output),
        Operation("stream a turn", lambda rt, _: list(rt.stream(app.chat, "Hello", thread="t"))),
        Operation("queue a turn and wait", lambda rt, _: rt.wait(rt.submit(app.chat, "Hello", thread="t").id).output),
        *whole_state_over_http(answering("approve a call", waiting)),
        Operation("steer, and cancel", steer, given=waiting),
        forking(rt.checkpoints("t")[-1].id, grows=True),
    ]


@shape(150, "runs of a workflow on one thread")
def reruns(rt, size):
    numbers = count()
    for _ in range(size):
        run = rt.run(app.totalling, {"amounts": [next(numbers)]}, thread="t")
    return [
        *reading(run.id),
        Operation("outputs of ten runs", lambda rt, _: [each.output for each in rt.runs(limit=10)]),
        turn("one more run", app.totalling, {"amounts": [1, 2]}),
    ]


@shape(500, "tasks of one run")
def loop(rt, size):
    run = rt.run(app.looping, {"size": size}, thread="t", limits=UNLIMITED)
    last = rt.checkpoints("t")[-1].id
    return [*reading(run.id), latest_events(rt, run.id), signalling("signal"), forking(last)]


@shape(100, "steps of a workflow, each with an undo")
def steps(rt, size):
    run = rt.run(app.booking, {"seats": size}, thread="t")
    undo = Operation(
        "undo every step",
        lambda rt, run_id: rt.cancel(run_id, undo=True),
        given=lambda: rt.run(app.booking, {"seats": size // 10}).id,
        grows=True,
    )
    return [*reading(run.id, grow=["overview"]), latest_events(rt, run.id), signalling("signal"), undo]


@shape(100, "branches that wait")
def wide(rt, size):
    run, branches = rt.run(app.wide, {"size": size}, thread="t"), count()
    return [
        *reading(run.id, grow=["the run in full"]),  # which has the names of the signals that it waits for
        Operation("idle wait", lambda rt, _: wait_briefly(rt, run.id)),
        *whole_state_over_http(signalling("signal one branch", signal=lambda: f"branch {next(branches)}")),
    ]


@shape(30, "branches of two nodes")
def nodes(rt, size):
    graph = app.side_by_side(size)
    sent = Operation("one task of a fan-out", lambda rt, _: rt.run(app.wide, {"size": 5 * size}), times=5 * size)
    return [Operation("one node of a run", lambda rt, _: rt.run(graph, {}), times=2 * size), sent]


def family(rt, size, graph, kind):
    run = rt.run(graph, {"size": size}, thread="t", limits=UNLIMITED)
    [child] = rt.runs(limit=1)
    full = Operation("the run with its children", command=f"show {run.id} --json", grows=True)
    operations = reading(run.id)
    operations[2].command = None
    return [
        *operations,
        full,
        Operation("the list of runs", page="/"),
        Operation("a child", lambda rt, _: rt.get(child.id).output, f"show {child.id}", f"/api/runs/{child.id}"),
        Operation("a child's overview", page=f"/runs/{child.id}"),
        Operation("idle wait", lambda rt, _: wait_briefly(rt, run.id)),
        latest_events(rt, run.id),
        signalling("signal"),
        signalling("one more child", kind),
    ]


@shape(100, "completed children")
def children(rt, size):
    return family(rt, size, app.parent, "child")


@shape(50, "completed background children")
def background(rt, size):
    return family(rt, size, app.starter, "background")


def queueing(rt, size, **options):
    queued = [rt.submit(app.quick, {}, **options).id for _ in range(size)]
    body, flags = {"graph": "quick", **options}, " --thread t" if "thread" in options else " --label tenant=a"
    return [
        *reading(queued[size // 2])[:4],
        Operation("list history", lambda rt, _: rt.history.list_sessions(limit=10)),
        Operation(
            "submit",
            lambda rt, _: rt.submit(app.quick, {}, **options),
            f"submit quick {flags}",
            ("POST", "/api/runs", body),
        ),
        Operation("wait for the first", lambda rt, run_id: rt.wait(run_id), "wait {}", given=lambda: queued.pop(0)),
        Operation(
            "cancel the last",
            lambda rt, run_id: rt.cancel(run_id),
            "cancel {}",
            ("POST", "/api/runs/{}/cancel", {}),
            given=queued.pop,
        ),
    ]


@shape(400, "runs queued on one thread")
def queue(rt, size):
    return queueing(rt, size, thread="t")


@shape(400, "runs queued on threads of their own")
def backlog(rt, size):
    return queueing(rt, size, labels={"tenant": "a"})


@shape(500, "rows of 100 bytes in the state")
def state(rt, size):
    rows = [{"id": f"{number:08}", "text": "x" * 75} for number in range(size)]
    first = rt.run(app.quick, {"rows": rows}, thread="t")
    run = rt.run(app.quick, {}, thread="t")
    return [
        *reading(run.id, grow=["the run in full", "overview"]),
        Operation("status of the run that brought it", lambda rt, _: rt.get(first.id).status),
        Operation("output", lambda rt, _: rt.get(run.id).output),
        *whole_state_over_http(turn("one more run", app.quick, {})),
        forking(rt.checkpoints("t")[-1].id, grows=True),
    ]


@shape(150, "each of finished runs, questions, kept signals, schedules and store items")
def crowd(rt, size):
    for number in range(size):
        labels = {"tenant": f"t{number % 5}"}
        run = rt.run(app.chat, f"order {number}", labels=labels)
        rt.run(app.asking, {"size": number}, labels=labels)
        rt.signal(f"idle {number}", "next")
        rt.schedule(f"report {number}", app.quick, {}, cron="0 0 1 1 *")
        rt.store.put(("orders", f"t{number % 5}"), f"{number:06}", {"total": number})
    rt.run(app.listening, {}, thread="t")
    tenant, item, names = {"tenant": "t1"}, "/api/store/item?namespace=orders&namespace=t1&key=000001", count()

    def finished():
        return rt.run(app.quick, {}, thread=f"done {next(names)}").thread

    return [
        Operation(
            "runs with a label",
            lambda rt, _: rt.runs(labels=tenant, limit=10),
            "runs --label tenant=t1 --limit 10",
            "/api/runs?label=tenant=t1&limit=10",
            "/?label=tenant=t1",
        ),
        Operation(
            "questions",
            lambda rt, _: rt.questions(limit=10),
            "questions --limit 10",
            "/api/questions?limit=10",
            "/inbox",
        ),
        Operation(
            "run a workflow",
            lambda rt, _: rt.run(app.totalling, {"amounts": [1]}),
            """run totalling '{"amounts": [1]}'""",
            ("POST", "/api/runs?wait=60", {"graph": "totalling", "input": {"amounts": [1]}}),
        ),
        answering("approve a call", lambda: rt.run(app.chat, "Refund it")),
        signalling("signal"),
        Operation(
            "undo a workflow",
            lambda rt, run_id: rt.cancel(run_id, undo=True),
            "cancel {} --undo",
            ("POST", "/api/runs/{}/cancel?wait=60", {"undo": True}),
            given=lambda: rt.run(app.booking, {"seats": 2}).id,
        ),
        Operation(
            "steer",
            lambda rt, name: rt.run(app.chat, "Wait a moment", thread=name, on_busy="steer"),
            "run chat 'Wait a moment' --thread {} --on-busy steer",
            ("POST", "/api/runs?wait=60", {"graph": "chat", "input": "Wait", "thread": "{}", "on_busy": "steer"}),
            given=lambda: rt.run(app.chat, "Refund it").thread,
        ),
        forking(rt.checkpoints(run.thread)[0].id),
        Operation("recover", lambda rt, _: rt.recover(), "recover", ("POST", "/api/recover?wait=60", None)),
        Operation("a worker's look", lambda rt, _: rt.work(until_idle=True), "worker --until-idle"),
        Operation(
            "set a schedule",
            lambda rt, _: rt.schedule("daily", app.quick, {}, cron="0 0 1 1 *"),
            "schedule daily quick --cron '0 0 1 1 *'",
            ("PUT", "/api/schedules/daily", {"graph": "quick", "cron": "0 0 1 1 *"}),
        ),
        Operation(
            "all schedules", lambda rt, _: rt.schedules(), "schedules", "/api/schedules", "/schedules", grows=True
        ),
        Operation(
            "store: get", lambda rt, _: rt.store.get(("orders", "t1"), "000001"), "store get orders/t1 000001", item
        ),
        Operation(
            "store: put",
            lambda rt, _: rt.store.put(("orders", "t1"), "000001", 1),
            "store put orders/t1 000001 1",
            ("PUT", item, {"value": 1}),
        ),
        Operation(
            "store: a page",
            lambda rt, _: rt.store.search(("orders",), limit=10),
            "store list orders --limit 10",
            "/api/store/items?namespace=orders&limit=10",
            "/store?namespace=orders",
        ),
        Operation(
            "search",
            lambda rt, _: rt.history.search_sessions("77"),
            "search 77",
            "/api/search?query=77",
            "/search?query=77",
        ),
        Operation("costs", lambda rt, _: rt.history.cost_by("agent"), "costs", "/api/costs?by=agent", "/costs"),
        Operation("delete a thread", lambda rt, name: rt.delete_thread(name), "delete '{}'", given=finished),
    ]

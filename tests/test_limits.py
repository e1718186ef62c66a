"""Each limit of docs/limits.md works at its edge, and refuses what is past it quickly and with nothing lost.

The cases run in processes whose memory and CPU time are capped, so one that runs away fails and harms nothing else.
"""

import gc
import itertools
import operator
import os
import sys
import threading
from collections.abc import Iterable
from typing import Annotated, Any

import pytest
from pydantic import BaseModel, JsonValue

import perdure_session as session
from perdure import (
    START,
    Agent,
    Graph,
    GraphError,
    InvalidInput,
    Limits,
    NotStorable,
    PerdureError,
    Runtime,
    Send,
    tool,
)
from perdure.cli.app import main as perdure
from perdure.testing import ScriptedModel, call
from tests import forked
from tests.support import State, chain, eventually, failure

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")

MIB = 1024 * 1024


def capped(case=None, *, mib=600):
    """Runs `case(rt, ...)` in a process of its own, with this much more address space and 60 seconds of CPU."""
    if case is None:
        return lambda case: capped(case, mib=mib)

    def test(tmp_path):
        (process := forked.context.Process(target=_run, args=(case.__name__, tmp_path, mib))).start()
        try:
            process.join()
            assert process.exitcode == 0
        finally:
            process.kill()

    test.case = case
    return test


def _run(name, folder, mib):
    import ctypes
    import resource

    getattr(ctypes.CDLL(None), "mallopt", max)(-8, 1)  # one arena: each further one would reserve 64 MiB
    threading.stack_size(MIB)
    gc.freeze()  # a collection would copy every page that is shared with the fork server
    with open("/proc/self/statm") as sizes:
        used = int(sizes.read().split()[0]) * resource.getpagesize()
    for limit, size in [(resource.RLIMIT_AS, used + mib * MIB), (resource.RLIMIT_CPU, 60), (resource.RLIMIT_CORE, 0)]:
        resource.setrlimit(limit, (size, size))
    os.chdir(folder)
    with Runtime(".perdure") as rt:
        globals()[name].case(rt)
        assert rt.verify() == []


class Box(BaseModel):
    inner: Any = None


class Typed(State):
    tree: JsonValue = None
    numbers: list[int] = []
    table: dict[int, str] = {-1: ""}
    box: Box | None = None


def graph(node):
    return chain(lambda state: {"log": ["kept"]}, node, state=Typed)


def fanning(choose, work=lambda item: None):
    fan = Graph("fan", State)
    fan.add_node("work", work)
    fan.add_conditional_edges(START, lambda state: choose(), ["work"])
    return fan


def nested(depth, wrap=lambda inner: [inner], core=0):
    for _ in range(depth):
        core = wrap(core)
    return core


def throw(error):
    raise error


def refused_in_node(rt, node):
    """What the node failed with. The work before it is kept."""
    failed = failure(rt.run, graph(node), {})
    assert failed.run.state.log == ["kept"]
    return failed.__cause__


def refused_everywhere(rt, value, words):
    question = rt.run(graph(lambda state, ctx: {"value": ctx.ask("What?", Any)}), {}).questions[0]
    count = len(rt.runs())
    for attempt in (
        lambda: rt.run(graph(lambda state: None), {"value": value}),
        lambda: rt.submit(graph(lambda state: None), {"value": value}),
        lambda: rt.answer(question.id, value),
        lambda: rt.signal("thread", "name", value),
        lambda: rt.store.put(("a",), "b", value),
    ):
        with pytest.raises(NotStorable, match=words):
            attempt()
    assert (len(rt.runs()), rt.question(question.id), rt.store.get(("a",), "b")) == (count, question, None)
    for error in (
        refused_in_node(rt, lambda state: {"value": value}),
        refused_in_node(rt, lambda state: {"log": [value]}),
        refused_in_node(rt, lambda state: {"box": Box(inner=value)}),
        refused_in_node(rt, lambda state, ctx: ctx.step("make", lambda: value)),
        refused_in_node(rt, lambda state, ctx: ctx.emit(value)),
        failure(rt.run, fanning(lambda: [Send("work", value)]), {}).__cause__,
    ):
        assert isinstance(error, NotStorable) and words in str(error)


def harmless_where_it_is_not_stored(rt, value):
    with pytest.raises(InvalidInput, match=r"must be a dict|lacks"):
        rt.run(graph(lambda state: None), value)
    assert isinstance(refused_in_node(rt, lambda state: value), InvalidInput)
    assert isinstance(refused_in_node(rt, lambda state: {"numbers": [[value]]}), InvalidInput)
    assert isinstance(failure(rt.run, fanning(lambda: [value]), {}).__cause__, GraphError)
    assert isinstance(refused_in_node(rt, lambda state: throw(KeyError(value))), KeyError)
    assert "KeyError" in failure(rt.run, graph(lambda s, ctx: ctx.step("s", throw, KeyError(value))), {}).run.error
    assert rt.run(graph(lambda state, ctx: {"value": ctx.step("s", lambda _: 1, value)}), {}).state.value == 1

    def fetch():
        return value

    assert rt.run(Agent("agent", model=ScriptedModel([call(fetch), "done"]), tools=[fetch]), "Go").output == "done"


def readable(rt, run, value):
    with Runtime(".perdure") as blind:
        assert blind.get(run.id).state.keys() == Typed.model_fields.keys()
    assert rt.get(run.id).state.value == rt.checkpoints(run.thread)[-1].state.value == value
    assert rt.history.get_session(run.id).status == "completed"
    for command in (["show", run.id], ["show", run.id, "--json"], ["events", run.id, "--json"]):
        assert perdure(command) == 0


def works_everywhere(rt, value):
    def node(state, ctx):
        ctx.emit(value)
        return {"value": ctx.step("copy", lambda given: given, ctx.ask("What?", Any), returns=Box | Any)}

    readable(rt, rt.answer(rt.run(graph(node), {}).questions[0].id, value), value)


@capped
def test_values_that_repeat_their_parts_without_end(rt):
    doubled = nested(60, lambda inner: [inner, inner])
    refused_everywhere(rt, doubled, "larger than 64 MiB")
    harmless_where_it_is_not_stored(rt, doubled)
    boxes = nested(45, lambda inner: Box(inner={"a": inner, "b": inner}))
    for part in (boxes, "x" * MIB, {"k" * MIB: 1}, 1 << 8 * MIB):
        assert "larger than 64 MiB" in str(refused_in_node(rt, lambda state, part=part: {"value": [part] * 10_000}))
    assert isinstance(refused_in_node(rt, lambda state: {"tree": doubled}), NotStorable)
    assert isinstance(refused_in_node(rt, lambda state, ctx: ctx.approve("tool", {"a": doubled})), NotStorable)
    with pytest.raises(NotStorable):
        rt.run(graph(lambda state: None), {"tree": doubled})


@capped
def test_values_too_deep_or_cyclic(rt):
    cycle = []
    cycle += [cycle, cycle]
    assert "nested more than 100 deep" in str(refused_in_node(rt, lambda state: {"value": nested(101)}))
    for value in (nested(100_000), cycle):
        refused_everywhere(rt, value, "nested more than 100 deep")
        harmless_where_it_is_not_stored(rt, value)


@capped
def test_values_at_the_depth_limit(rt):
    for wrap in (lambda inner: (inner,), lambda inner: {1: inner}, lambda inner: Box(inner=inner)):
        value, edited = nested(100, wrap), nested(100, wrap, 1)
        readable(rt, rt.run(graph(lambda state, new=edited: {"value": new}), {"value": value}), edited)
        assert rt.run(graph(lambda s, ctx, v=value: {"value": ctx.step("s", lambda _: 1, v)}), {}).state.value == 1
    works_everywhere(rt, nested(100, lambda inner: {1: inner}))


@capped
def test_integers_too_long_to_print(rt):
    works_everywhere(rt, 10**5000)
    harmless_where_it_is_not_stored(rt, 10**5000)


@capped(mib=1200)
def test_a_value_at_the_size_limit_and_past_it(rt):
    largest = "x" * 64 * MIB
    assert rt.get(rt.run(graph(lambda state: {"value": largest}), {}).id).state.value == largest
    assert "larger than 64 MiB" in str(refused_in_node(rt, lambda state: {"value": largest + "x"}))


@capped
def test_values_that_fit_alone_and_not_together(rt):
    document = "x" * MIB
    sends = fanning(lambda: [Send("work", {"part": n, "of": document}) for n in range(5000)])
    assert "larger than 256 MiB" in failure(rt.run, sends, {}).run.error
    grown = refused_in_node(rt, lambda state: {"table": state.table | dict.fromkeys(range(5000), document)})
    assert "larger than 256 MiB" in str(grown)


def told_of(rt, fetch):
    """What the model is told of a call, which was made once, and neither failed nor is in doubt."""
    run = rt.run(Agent("agent", ScriptedModel([call("fetch"), "done"]), tools=[tool(fetch, name="fetch")]), "Go")
    assert (run.output, run.state.messages[2].tool_is_error) == ("done", False)
    return run.state.messages[2].content


NOT_KEPT = "The tool ran, but its result was not kept: it passes the limit of 64 MiB."


@capped
def test_a_tools_result_past_the_size_limit(rt):
    assert told_of(rt, lambda: "x" * 64 * MIB) == f"{NOT_KEPT} Its 67,108,864 characters begin:\n{'x' * 2000}"
    assert told_of(rt, lambda: ["x" * MIB] * 5000) == told_of(rt, lambda: range(10**30)) == NOT_KEPT
    assert told_of(rt, lambda: ['"' * 33 * MIB]).startswith(NOT_KEPT)  # which only its JSON passes


class Rows(BaseModel):
    rows: Iterable[str]


@capped
def test_a_tools_iterators_without_end(rt):
    closed = []

    def pages():
        try:
            while True:
                yield "x" * MIB
        finally:
            closed.append(True)

    async def stream():
        for page in pages():
            yield page

    stopped = f"{NOT_KEPT} It was stopped after 64 items, and may have no end."
    assert told_of(rt, lambda: pages()) == told_of(rt, lambda: stream()) == stopped and closed == [True] * 2
    for wrap in (lambda rows: map(str.upper, rows), lambda rows: {"a": [{"b": rows}]}, lambda rows: Rows(rows=rows)):
        assert told_of(rt, lambda: wrap(pages())) == stopped  # noqa: B023
    assert told_of(rt, lambda: (bytearray(MIB) for _ in itertools.count())).startswith(NOT_KEPT)
    assert told_of(rt, lambda: ({"n": n} for n in itertools.count())).startswith(NOT_KEPT)
    assert told_of(rt, lambda: [Rows(rows=iter("ab")), (iter([1]),)]) == '[{"rows": ["a", "b"]}, [[1]]]'


@capped
def test_a_tool_nodes_result_past_the_size_limit(rt):
    made = []

    def export():
        made.append(1)
        return "x" * 65 * MIB if len(made) < 4 else "small"

    assert rt.run(graph(tool(export).as_node()), {}).status == "completed"
    run = failure(rt.run, graph(tool(export).as_node(output="value")), {}).run
    assert "ran, but its result is larger than 64 MiB" in failure(rt.resume, run.id).run.error
    assert (run.unknown_outcomes, run.state.value, len(made)) == ([], None, 2)
    run = failure(rt.run, graph(tool(export, idempotent=True).as_node(output="value")), {}).run
    assert rt.resume(run.id).state.value == "small"


@capped
def test_iterators_without_end(rt):
    assert "may have no end" in str(refused_in_node(rt, lambda state: {"numbers": itertools.repeat(0)}))
    assert "larger than" in str(refused_in_node(rt, lambda state: {"numbers": range(10**30)}))
    assert rt.run(graph(lambda state: {"numbers": map(abs, [-1])}), {}).state.numbers == [1]
    sends = fanning(lambda: (Send("work", n) for n in itertools.count()))
    assert "return a list" in failure(rt.run, sends, {}).run.error


class Endless:
    def __iter__(self):
        return itertools.count()


class Crate(BaseModel):
    numbers: list[int] = []


class Nested(BaseModel):
    box: Crate = Crate()
    rows: list[list[int]] = []
    texts: list[str] = []
    boxes: list[Crate] = []
    tags: Annotated[set[int], operator.or_] = set()


@capped
def test_iterators_without_end_inside_an_input_or_update(rt):
    for given in [
        {"box": {"numbers": itertools.repeat("wrong")}},
        {"rows": [itertools.repeat(0) for _ in range(100)]},
        {"texts": (f"{n:>10000}" for n in itertools.count())},
        {"boxes": (Crate() for _ in itertools.count())},
    ]:
        with pytest.raises(InvalidInput, match="may have no end"):
            rt.run(chain(lambda state: None, state=Nested), given)
    assert "may have no end" in failure(rt.run, chain(lambda state: {"tags": Endless()}, state=Nested), {}).run.error
    finite = {"box": {"numbers": iter([1])}, "rows": (iter([n]) for n in (2, 3))}
    state = rt.run(chain(lambda state: None, state=Nested), finite).state
    assert (state.box.numbers, state.rows) == ([1], [[2], [3]])


@capped
def test_iterators_without_end_everywhere_else(rt):
    value = {"inner": [itertools.repeat("a")]}
    waiting = rt.run(chain(lambda state, ctx: ctx.ask("Which?", Any), name="asking"), {})
    for call_with in [
        lambda: rt.answer(waiting.questions[0].id, value),
        lambda: rt.signal(waiting.thread, "name", value),
        lambda: rt.submit(chain(lambda state: None), {"value": value}),
        lambda: rt.run(chain(lambda state: None), {"value": value}),
        lambda: rt.resume(waiting.id, update={"value": value}),
        lambda: rt.store.put(("a",), "key", value),
        lambda: rt.store.search(("a",), where={"field": {"$in": [value]}}),
    ]:
        with pytest.raises(NotStorable, match="a repeat would not come back"):
            call_with()
    with pytest.raises(NotStorable, match="may have no end"):
        rt.store.items(("a",), itertools.repeat("key"))
    with pytest.raises(InvalidInput):
        rt.run(Agent("agent", ScriptedModel(["Hello."])), itertools.repeat("Hi"))
    for node in [
        lambda state, ctx: ctx.emit(value),
        lambda state, ctx: ctx.approve("send", value),
        lambda state, ctx: ctx.store.put(("a",), "key", value),
    ]:
        assert isinstance(failure(rt.run, chain(node), {}).__cause__, NotStorable)
    assert "a repeat would not" in failure(rt.run, fanning(lambda: [Send("work", value)]), {}).run.error


@capped
def test_fan_out(rt):
    def sending(count):
        return fanning(lambda: [Send("work", 0)] * count, lambda item: throw(KeyError("reached")))

    limits = Limits(steps=None, concurrency=1)
    assert "the limit is 100,000" in failure(rt.run, sending(100_001), {}, limits=limits).run.error
    # To run them all is for the benchmarks. Here they are stored, and the first is started.
    failed = failure(rt.run, sending(100_000), {}, limits=limits).run
    assert ("reached" in failed.error, failed.usage.steps) == (True, 100_000)


@capped
def test_child_runs_without_end(rt):
    def deeper(state, ctx):
        ctx.run(recursive, {"total": state.total + 1})

    recursive = chain(deeper)
    assert "may nest 50 deep" in failure(rt.run, recursive, {}).run.error
    assert max(run.state.total for run in rt.runs()) == 50

    doubling = fanning(lambda: [Send("work", 1), Send("work", 2)], lambda item, ctx: ctx.run(doubling, {}))
    assert "LimitExceeded" in failure(rt.run, doubling, {}, limits=Limits(steps=60)).run.error


@capped(mib=200)
def test_running_out_of_threads_fails_the_run_and_it_resumes(rt):
    def work(item, ctx):
        # Holds its thread until some task has been refused one.
        eventually(lambda: enough.is_set() or ctx._attempt.host.halted)
        return {"total": 1}

    enough, wide = threading.Event(), fanning(lambda: [Send("work", n) for n in range(20)], work)
    rt.history.get_session(rt.run(graph(lambda state: None), {}).id)
    threading.stack_size(220 * MIB)  # two fit, and leave room for all else
    failed = failure(rt.run, wide, {}).run
    assert "no more threads" in failed.error
    threading.stack_size(MIB)
    enough.set()
    assert rt.resume(failed.id, limits=Limits(concurrency=1)).state.total == 20


@capped
def test_names(rt):
    def named(graph="g", node="n", step="s", thread="t", signal="s"):
        built = Graph(graph, State)
        built.add_node(node, lambda state, ctx: {"value": ctx.step(step, str, ctx.wait_for(signal))})
        built.add_edge(START, node)
        rt.signal(thread, signal, "sent")
        return rt.run(built, {}, thread=thread)

    kinds = ("graph", "node", "step", "thread", "signal")
    run = named(**dict.fromkeys(kinds, "語" * 500))
    assert (run.state.value, rt.history.get_session(run.id).thread_id) == ("sent", "語" * 500)
    for kind in kinds:
        with pytest.raises(PerdureError, match="1 to 500 characters"):
            named(**{"thread": kind, kind: "x" * 501})


@capped
def test_deep_json_and_endless_lines_from_outside(rt):
    for depth, status in ((100, 0), (101, 2), (1_000_000, 2)):
        with open("value.json", "w") as file:
            file.write("[" * depth + "0" + "]" * depth)
        assert perdure(["signal", "thread", "name", "@value.json"]) == status
    assert perdure(["signal", "thread", "name", "@/dev/zero"]) == 2
    assert perdure(["signal", "thread", "name", "[" + "9" * 5000 + "]"]) == 2

    with open("deep.jsonl", "w") as file:
        file.write('{"a":' * 1_000_000)
    with pytest.raises(session.DamagedFile, match="nested more than 100"):
        session.import_path(".perdure", "deep.jsonl")
    with pytest.raises(session.DamagedFile, match="longer than"):
        session.read_transcript("/dev/zero")

    os.makedirs("tars/sessions")
    with open("tars/sessions/sessions.json", "w") as file:
        file.truncate(100_000 * MIB)
    with pytest.raises(session.DamagedFile, match="larger than"):
        session.import_path(".perdure", "tars")
    assert rt.history.list_sessions().total == 0

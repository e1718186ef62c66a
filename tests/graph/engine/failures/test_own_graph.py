"""A run never goes on under another user's closures, or sees another caller's context variables."""

import asyncio
import threading
from contextvars import ContextVar
from copy import deepcopy
from types import SimpleNamespace

import pytest

from perdure import Agent, AsyncRuntime, FallbackModel, IncompatibleGraph, OpenAIModel, tool
from perdure.testing import ScriptedModel, call
from perdure_graph.engine.bindings import are_equal, stamp_of
from tests.graph.calls.replay.kit import reply
from tests.support import chain, failure

from .kit import parent_of


def bank_for(user, model=None):
    @tool(approval=True)
    def statement() -> str:
        """Fetch the statement."""
        return f"{getattr(user, 'name', user)}'s statement"

    model = model or ScriptedModel([call(statement), lambda request: request.messages[-1].content])
    return Agent("bank", model, tools=[statement])


def greeter_for(user):
    async def greet(state, ctx):
        if state.value == "fail":
            raise ValueError("not yet")
        if state.value == "ask":
            await ctx.ask("Go on?")
        return {"log": [getattr(user, "name", user)]}

    return chain(greet, name="greeter")


class Session:
    def __init__(self, name):
        self.name = name


class Connected(Session):
    """It holds something that cannot be compared."""

    def __init__(self, name):
        self.name, self.lock = name, threading.Lock()


@pytest.mark.parametrize("kind", [str, Connected])
def test_each_users_approval_runs_their_own_tool(rt, kind):
    runs = [rt.run(bank_for(kind(user)), "Statement") for user in ("ann", "bob", "cy")]
    assert [reply(rt, run, True).output for run in runs] == ["ann's statement", "bob's statement", "cy's statement"]


def test_a_resumed_run_and_its_child_have_their_own_graphs(rt):
    runs = [failure(rt.run, parent_of(greeter_for(Connected(user))), {"value": "fail"}).run for user in ("ann", "bob")]
    children = {child.parent_id: child.id for child in rt.runs(graph="greeter")}
    assert [rt.resume(children[run.id], update={"value": None}).state.log for run in runs] == [["ann"], ["bob"]]


@pytest.mark.parametrize("serve", [lambda rt: rt.work(until_idle=True), lambda rt: rt.recover()])
def test_queued_runs_are_served_with_their_own_graphs(rt, serve):
    runs = [rt.submit(greeter_for(Connected(user)), {}, thread="t") for user in ("ann", "bob", "cy")]
    serve(rt)
    assert rt.get(runs[-1].id).state.log == ["ann", "bob", "cy"]


def test_the_runs_own_object_comes_before_the_deploys(boot):
    with boot(greeter_for("deploy")) as rt:
        assert reply(rt, rt.run(greeter_for("ann"), {"value": "ask"})).state.log == ["ann"]


@pytest.mark.parametrize("kind", [str, Session, Connected])
def test_after_a_restart_another_users_graph_is_refused(boot, kind):
    with boot() as rt:
        run = rt.run(bank_for(kind("ann")), "Statement")
    with boot() as rt:
        rt.run(bank_for(kind("bob")), "Statement")
        with pytest.raises(IncompatibleGraph, match=r"started with another 'bank'.*graphs=.*is stored"):
            reply(rt, run, True)
    with boot(bank_for("the deploy")) as rt:
        assert rt.wait(run.id).output == "the deploy's statement"


@pytest.mark.parametrize("kind", [str, Session])
def test_after_a_restart_an_equal_agent_built_for_a_request_serves(boot, kind):
    with boot() as rt:
        run = rt.run(bank_for(kind("ann")), "Statement")
    with boot() as rt:
        for user in ("ann", "bob"):
            rt.run(bank_for(kind(user)), "Statement")
        assert reply(rt, run, True).output == "ann's statement"


def test_a_worker_leaves_the_runs_of_graphs_that_it_has_not_built(boot, caplog):
    with boot() as web:
        ann, bob = (web.submit(greeter_for(user), {}) for user in ("ann", "bob"))
    with boot() as worker:
        worker.run(greeter_for("bob"), {})
        worker.work(until_idle=True)
        assert (worker.get(ann.id).status, worker.get(bob.id).state.log) == ("pending", ["bob"])
        assert caplog.text.count(f"Run {ann.id} was left as it is") == 1
    with boot(greeter_for("deploy")) as worker:
        assert [run.state.log for run in worker.recover()] == [["deploy"]]


def forked_log(rt, thread):
    """None if the fork was refused."""
    try:
        return rt.fork(rt.checkpoints(thread)[0].id, {"value": None}).state.log
    except IncompatibleGraph:
        return None


def test_a_fork_of_an_unfinished_run_has_its_graph(rt):
    for user in ("ann", "bob"):
        rt.run(greeter_for(Connected(user)), {"value": "ask"}, thread=user)
    assert [forked_log(rt, user) for user in ("ann", "ann", "bob")] == [["ann"], ["ann"], ["bob"]]
    assert reply(rt, rt.runs(thread="ann")[0]).state.log == ["ann"]


def test_a_fork_of_a_completed_run_never_has_another_users_graph(rt):
    for user in ("ann", "bob"):
        rt.run(greeter_for(user), {}, thread=user)
    assert (forked_log(rt, "ann"), forked_log(rt, "bob")) in [(["ann"], ["bob"]), (None, ["bob"])]


def test_a_fork_of_a_child_never_has_another_users_graph(rt):
    for user in ("ann", "bob"):
        rt.run(parent_of(greeter_for(user), thread=user), {"value": "ask"})
    assert [forked_log(rt, user) for user in ("ann", "bob")] == [["ann"], ["bob"]]


def test_a_fork_of_a_child_is_refused_if_its_root_has_several_of_that_name(boot):
    greeters = {user: greeter_for(user) for user in ("ann", "bob")}

    async def greet_all(state, ctx):
        for user, greeter in greeters.items():
            await ctx.run(greeter, {}, thread=user)

    graph = chain(greet_all, name="all")
    with boot(graph) as rt:
        rt.run(graph, {})
        assert [forked_log(rt, user) for user in greeters] == [None, None]
    with boot(greeter_for("deploy")) as rt:
        assert forked_log(rt, "ann") == ["deploy"]


class Counting:
    def __init__(self, key):
        self.key, self.calls, self.asked, self.lock = key, 0, [], threading.Lock()

    async def complete(self, request):
        self._count(request)
        script = ScriptedModel([call("statement"), f"paid by {self.key}"])
        return await script.complete(request)

    def _count(self, request):
        self.calls += 1
        self.asked.append(request)


def test_after_a_restart_a_run_goes_on_only_under_its_own_models_key(boot):
    anns = Counting("ann's key")
    with boot() as rt:
        run = rt.run(bank_for("all", anns), "Statement")
    with boot() as rt:
        rt.run(bank_for("all", Counting("bob's key")), "Statement")
        with pytest.raises(IncompatibleGraph):
            reply(rt, run, True)
        rt.run(bank_for("all", anns), "Statement")
        assert rt.wait(run.id).output == "paid by ann's key"


def test_a_scripted_model_that_has_been_used_is_still_equal(boot):
    model = ScriptedModel([call("statement"), "done"])
    with boot() as rt:
        run = rt.run(bank_for("ann", model), "Statement")
    with boot() as rt:
        rt.run(bank_for("ann", model), "Statement")
        assert reply(rt, run, True).output == "done"


LOCAL = "http://127.0.0.1:9/v1"  # nothing is sent


def client_for(user):
    return pytest.importorskip("openai").AsyncOpenAI(base_url=LOCAL, api_key=user)


@pytest.mark.parametrize(
    "model_for",
    [
        lambda user: OpenAIModel("m", base_url=LOCAL, api_key=user),
        lambda user: OpenAIModel("m", base_url=f"{LOCAL}/{user}"),
        lambda user: OpenAIModel("m", client=client_for(user)),
        lambda user: OpenAIModel("m", client=lambda: client_for(user)),
        lambda user: FallbackModel(ScriptedModel([]), OpenAIModel("m", base_url=LOCAL, api_key=user)),
        lambda user: Counting(client_for(user)),
    ],
)
def test_agents_are_equal_only_if_their_models_use_one_account(model_for):
    ann, again, bob = (stamp_of(bank_for("all", model_for(user))) for user in ("ann", "ann", "bob"))
    assert (are_equal(ann, again), are_equal(ann, bob)) == (True, False)


ANN, BOB = ["ann"], ["bob"]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ([ANN, BOB, ANN], [ANN, BOB, BOB]),
        ({"ann": "bob"}, ["ann", "bob"]),
        ([[], ["ann"]], [["ann"], []]),
        (SimpleNamespace(reader="ann"), SimpleNamespace(writer="ann")),
    ],
)
def test_the_shape_of_a_value_counts(one, other):
    first, copied, second = (stamp_of(greeter_for(value)) for value in (one, deepcopy(one), other))
    assert (are_equal(first, copied), are_equal(first, second)) == (True, False)


def test_a_users_object_counts_though_it_has_a_method_named_complete(boot):
    class Checklist(Session):
        def complete(self, item):
            return f"{self.name} did {item}"

    with boot() as rt:
        run = rt.run(bank_for(Checklist("ann")), "Statement")
    with boot() as rt:
        rt.run(bank_for(Checklist("bob")), "Statement")
        with pytest.raises(IncompatibleGraph):
            assert reply(rt, run, True).output == "ann's statement"


def test_closures_with_the_same_values_in_other_places_are_not_equal(boot):
    def built_for(readers, writers):
        return chain(lambda state: {"log": [readers, writers]})

    with boot() as rt:
        run = rt.submit(built_for(["ann", "bob"], []), {})
    with boot() as rt:
        rt.run(built_for(["ann"], ["bob"]), {})
        assert (rt.recover(), rt.get(run.id).status) == ([], "pending")


caller = ContextVar("caller", default="nobody")


async def note_caller(state):
    await asyncio.sleep(0)
    return {"log": [[state.value, caller.get()]]}


def note_caller_plainly(state):
    return {"log": [[state.value, caller.get()]]}


@pytest.mark.parametrize("node", [note_caller, note_caller_plainly])
def test_callers_that_queue_on_one_thread_each_see_their_own_variables(workspace, node):
    graph, names = parent_of(chain(node)), [f"user{number}" for number in range(8)]

    async def request(rt, name):
        caller.set(name)
        return await rt.run(graph, {"value": name}, thread="t", on_busy="queue")

    async def main():
        async with AsyncRuntime(workspace) as rt:
            return await asyncio.gather(*(request(rt, name) for name in names))

    assert sorted(max((run.state.log for run in asyncio.run(main())), key=len)) == [[name, name] for name in names]


def test_a_submitted_run_sees_its_waiter_or_worker_but_not_a_caller_behind_it(workspace):
    graph = chain(note_caller)

    async def main():
        async with AsyncRuntime(workspace) as rt:
            caller.set("submitter")
            _, awaited, served = [await rt.submit(graph, {"value": number}, thread="t") for number in range(3)]
            caller.set("waiter")
            await rt.wait(awaited.id)
            caller.set("worker")
            await rt.work(until_idle=True)
            return (await rt.get(served.id)).state.log

    assert asyncio.run(main()) == [[0, "nobody"], [1, "waiter"], [2, "worker"]]

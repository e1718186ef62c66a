import asyncio
from contextlib import suppress
from typing import Annotated, Any, TypedDict

import pytest
from pydantic import BaseModel, create_model

from perdure import START, Command, Graph, IncompatibleGraph, ReplayMismatch, RunFailed, Runtime, Send, add, append
from tests.support import State, chain, failure, says, stored, wired

ORDER = """
class Order(BaseModel):
    FIELD: str = ""
    reply: str = ""

async def confirm(state, ctx):
    return {"reply": f"{await ctx.ask('Sure?')}, {state.FIELD}"}

graph = Graph("order", Order, VERSION)
graph.add_node("confirm", confirm)
graph.add_edge(START, "confirm")

def refusal(call, *args):
    try:
        call(*args)
    except IncompatibleGraph as error:
        return str(error)
"""

FAMILY = """
async def NODE(state, ctx):
    return {"value": await ctx.ask("Sure?")}

child = one_node(NODE, "child")

async def parent(state, ctx):
    return {"value": (await ctx.run(child, {})).state.value}

graph = one_node(parent)

def refusal(call, *args):
    try:
        call(*args)
    except IncompatibleGraph as error:
        return str(error)
"""


def contents(workspace):
    return [
        stored(workspace, f"SELECT * FROM {table} ORDER BY 1") for table in ("runs", "records", "questions", "mail")
    ]


def rename(old, new):
    return lambda state: {new if name == old else name: value for name, value in state.items()}


def confirm(state, ctx):
    ctx.ask("Sure?")


def at_version(version, graph, *migration, **options):
    graph.version = version
    if migration or options:
        graph.add_migration(version - 1, *migration, **options)
    return graph


@pytest.fixture
def start(workspace):
    def start(graph, given=None, method="run", **options):
        with Runtime(workspace) as rt:
            return getattr(rt, method)(graph, {} if given is None else given, **options)

    return start


@pytest.fixture
def finish(workspace):
    """Answers every question under new code, which `check` must have passed."""

    def finish(graph):
        with Runtime(workspace, [graph]) as rt:
            assert rt.check() == []
            for question in rt.questions():
                run = rt.answer(question.id, "yes")
            assert run.status == "completed"
            assert rt.verify() == []
        with Runtime(workspace, [graph]) as rt:
            assert rt.get(run.id).state == run.state
        return run.state

    return finish


@pytest.fixture
def refused(workspace):
    """Checks that new code refuses an answer, that `check` foresaw it, and that nothing changed."""

    def refused(graph, words):
        before = contents(workspace)
        with Runtime(workspace, [graph]) as rt:
            [problem] = rt.check()
            with pytest.raises(IncompatibleGraph, match=words) as caught:
                rt.answer(rt.questions()[0].id, "yes")
        assert (str(caught.value), contents(workspace)) == (problem.message, before)

    return refused


def test_scenario_23_a_renamed_field_is_refused_by_name_or_migrated(app, workspace):
    def code(field, version, more=""):
        return app(ORDER.replace("FIELD", field).replace("VERSION", str(version)) + more)

    question = code("name", 1)("rt.run(graph, {'name': 'Ada'}).questions[0].id")
    before = contents(workspace)
    assert "the field 'name'" in code("customer", 1)(f"refusal(rt.answer, {question!r}, 'Yes')")
    assert contents(workspace) == before
    migrated = code("customer", 2, "graph.add_migration(1, lambda state: {'customer': state['name']})")
    assert migrated(f"rt.answer({question!r}, 'Yes').state.reply") == "Yes, Ada"


def test_scenario_24_a_renamed_node_in_a_child_is_refused_and_nothing_changes(app, workspace):
    old, new = (app(FAMILY.replace("NODE", name)) for name in ("review", "approve"))
    run, question, child = old("[(run := rt.run(graph, {})).id, run.questions[0].id, run.questions[0].run_id]")
    before = contents(workspace)
    answering, resuming, problems = new(
        f"[refusal(rt.answer, {question!r}, 'Yes'), refusal(rt.resume, {run!r}), [vars(p) for p in rt.check()]]"
    )
    assert "the node 'review'" in answering
    assert answering == resuming
    assert [(problem["run_id"], problem["message"]) for problem in problems] == [(child, answering)]
    assert contents(workspace) == before
    assert old(f"rt.answer({question!r}, 'Yes').state.value") == "Yes"


def test_nodes_and_fields_may_be_added_and_finished_nodes_dropped(start, finish):
    start(wired("START>gone>confirm", confirm=confirm))
    wider = create_model("Wider", __base__=State, extra=(int, 7))
    assert finish(wired("START>confirm>new", state=wider, confirm=confirm)) == wider(log=["gone", "new"])


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"count": (int, 0)}, "the field 'name'"),
        ({"name": (int, 0)}, "'name' is not a valid int"),
        ({"name": (str, ""), "count": (int, ...)}, "needs the field 'count'"),
    ],
)
def test_a_state_that_no_longer_fits_is_refused(start, refused, fields, words):
    start(chain(confirm, state=create_model("Shape", name=(str, "Ada"))))
    refused(chain(confirm, state=create_model("Shape", **fields)), words)


@pytest.mark.parametrize(
    ("migration", "words"),
    [
        (lambda state: state["missing"], "raised KeyError"),
        (lambda state: None, "returned None"),
        (lambda state: state | {"total": "many"}, "'total' is not a valid int"),
        (lambda state: state | {"value": object()}, "Cannot store value"),
    ],
)
def test_a_faulty_migration_changes_nothing(start, refused, migration, words):
    start(chain(confirm))
    refused(at_version(2, chain(confirm), migration), words)


def test_older_code_refuses_a_newer_run(start, refused):
    start(chain(confirm, version=2))
    refused(chain(confirm), "written by version 2")


def test_migrations_apply_in_turn_and_once(start, workspace):
    def twice(state, ctx):
        return {"log": [ctx.step("pay", paid.append, 1), ctx.ask("One?"), ctx.ask("Two?")]}

    paid = []
    run = start(wired("START>first", first=twice), {"total": 1})
    graph = at_version(4, wired("START>third", third=twice), lambda state: state | {"total": state["total"] * 10})
    graph.add_migration(1, lambda state: state | {"total": state["total"] + 1}, nodes={"first": "second"})
    graph.add_migration(2, nodes={"second": "third"})
    for word in ("a", "b"):
        with Runtime(workspace, [graph]) as rt:
            run = rt.answer(run.questions[0].id, word)
    assert (run.state, paid) == (State(log=[None, "a", "b"], total=20), [1])


def test_a_changed_class_inside_the_state_is_migrated_as_a_dict(start, refused, finish):
    def shape(**fields):
        return create_model("Shape", items=(list[create_model("Item", **fields)], []))

    start(chain(confirm, state=shape(name=(str, ...))), {"items": [{"name": "tea"}]})
    new = shape(title=(str, ...))
    refused(chain(confirm, state=new), "in 'items', the class .*Item")
    graph = at_version(2, chain(confirm, state=new), lambda s: {"items": [{"title": i["name"]} for i in s["items"]]})
    assert finish(graph) == new(items=[{"title": "tea"}])


def test_a_finished_thread_is_migrated_by_its_next_input(start):
    start(chain(says("old")), thread="t")
    new = create_model("Shape", words=(Annotated[list[str], append], []))
    graph = chain(lambda state: {"words": ["new"]}, state=new, version=2)
    with pytest.raises(IncompatibleGraph, match="Thread 't'"):
        start(graph, thread="t")
    graph.add_migration(1, lambda state: {"words": state["log"]})
    assert start(graph, {"words": ["input"]}, thread="t").state.words == ["old", "input", "new"]


def branches(state, a, b, c=None):
    """Two branches that have written, and wait before their join."""
    nodes = {"a": lambda _: a, "b": lambda _: b, "c": lambda _: c, "wait": confirm, "join": lambda _: None}
    return wired("START>a>wait>join START>b>join START>c>join", state=state, **nodes)


def test_unjoined_branches_are_migrated_with_their_writes(start, finish):
    class New(BaseModel):
        words: Annotated[list[str], append] = []
        cents: Annotated[int, add] = 0
        note: Any = None

    old = branches(State, {"log": ["a"], "total": 1}, {"log": ["b"], "total": 2, "value": "from b"})
    start(old, {"log": ["in"], "total": 4})
    graph = at_version(
        2,
        branches(New, None, None),
        lambda s: {"words": [word.upper() for word in s["log"]], "cents": 100 * s["total"], "note": s["value"]},
    )
    assert finish(graph) == New(words=["IN", "A", "B"], cents=700, note="from b")


def test_a_field_that_only_one_branch_has_set_is_not_lost(start, finish):
    old, new = (TypedDict("Shape", {name: str}, total=False) for name in ("name", "customer"))
    start(branches(old, None, {"name": "Ada"}))
    assert finish(at_version(2, branches(new, None, None), rename("name", "customer"))) == {"customer": "Ada"}


def test_a_write_whose_value_the_migration_maps_is_not_lost(start, finish):
    old, new = create_model("Shape", stage=(str, "new")), create_model("Shape", paid=(bool, False))
    nodes = {"a": lambda _: {"stage": "seen"}, "b": confirm, "c": lambda _: {"stage": "paid"}, "join": lambda _: None}
    edges = "START>d>join START>a>b>join a>c>join"
    start(wired(edges, state=old, d=confirm, **nodes))
    graph = at_version(2, wired(edges, state=new, d=confirm, **nodes), lambda s: {"paid": s["stage"] == "paid"})
    assert finish(graph).paid


@pytest.mark.parametrize(
    "migration",
    [
        lambda state: state | {"value": len(state["log"])},
        lambda state: state | {"log": sorted(state["log"])},
        lambda state: state | {"total": min(state["total"], 3)},
    ],
)
def test_a_migration_that_would_join_to_another_state_is_refused(start, refused, migration):
    start(branches(State, {"log": ["z"], "total": 2}, {"log": ["y"], "total": 2}))
    refused(at_version(2, branches(State, None, None), migration), "not joined")


def paying_child(state, paid):
    def pay(state, ctx):
        ctx.step("pay", paid.append, "paid")
        return {"log": [ctx.ask("Sure?")]}

    return chain(pay, name="child", state=state)


def test_a_child_that_shares_the_state_goes_on_when_a_field_is_added(start, finish):
    paid, wider = [], create_model("Wider", __base__=State, extra=(int, 7))
    start(wired("START>child", child=paying_child(State, paid)), {"log": ["in"]})
    assert finish(wired("START>child", state=wider, child=paying_child(wider, paid))) == wider(log=["in", "yes"])
    assert paid == ["paid"]


def parent_of(child, field, names="abc"):
    async def parent(state, ctx):
        runs = await asyncio.gather(*(ctx.run(child, {field: name}) for name in names))
        return {"log": [getattr(run.state, field) for run in runs]}

    return chain(parent)


def test_migrated_children_are_found_again_by_their_migrated_inputs(start, workspace):
    paid = []
    old, new = (create_model("Shape", log=(list, []), **{name: (str, "")}) for name in ("name", "customer"))
    start(parent_of(paying_child(old, paid), "name"))
    graph = parent_of(at_version(2, paying_child(new, paid), rename("name", "customer")), "customer", "cab")
    for _ in range(3):
        with Runtime(workspace, [graph]) as rt:
            run = rt.answer(rt.questions()[0].id, "yes")
            rt.prune(keep_last=1)
    assert (run.state.log, len(paid)) == (["c", "a", "b"], 3)


def test_a_migrated_child_is_not_taken_for_one_with_another_input(start, workspace):
    run = start(parent_of(paying_child(State, []), "value", "a"))
    with Runtime(workspace, [parent_of(at_version(2, paying_child(State, [])), "value", "b")]) as rt:
        assert isinstance(failure(rt.answer, run.questions[0].id, "yes").__cause__, ReplayMismatch)


def test_children_kept_in_a_table_are_checked_too(start, refused):
    def family(node):
        table = {"one": [wired(f"START>{node}", name="child", **{node: confirm})]}

        def call(ctx):
            ctx.run(table["one"][0], {})

        return chain(lambda state, ctx: call(ctx))

    start(family("review"))
    refused(family("approve"), "the node 'review'")


def test_a_parent_that_is_defined_again_brings_its_new_child(rt):
    for node in ("review", "approve"):
        run = rt.run(wired("START>child", child=wired(f"START>{node}", name="child", **{node: confirm})), {})
        assert rt.answer(run.questions[0].id, "yes").status == "completed"


def test_check_covers_what_may_still_run_and_nothing_else(start, workspace):
    def fail(state):
        raise ValueError

    start(chain(says("done"), name="finished"))
    stuck = [start(chain(confirm, name="unregistered")), failure(start, chain(fail)).run]
    failure(start, chain(fail), thread="superseded")
    start(chain(says("later")), thread="superseded")
    stuck.append(start(chain(fail), {"value": 1}, "submit"))
    with Runtime(workspace, [chain(lambda state: None, state=create_model("Shape", other=(int, 0)))]) as rt:
        assert {problem.run_id for problem in rt.check()} == {run.id for run in stuck}


def test_workers_leave_a_run_that_they_cannot_continue_to_code_that_can(start, workspace, caplog):
    run = start(wired("START>old", old=lambda state, ctx: {"value": ctx.wait_for("go")}), thread="t")
    graph = wired("START>new", new=lambda state, ctx: {"value": ctx.wait_for("go")})
    with Runtime(workspace, [graph]) as rt:
        with pytest.raises(IncompatibleGraph, match="do not send it again"):
            rt.signal("t", "go", 1)
        assert rt.recover() == []
        rt.work(until_idle=True)
        assert len([message for message in caplog.messages if "the node 'old'" in message]) == 2
        assert rt.get(run.id).status == "waiting"
    with Runtime(workspace, [at_version(2, graph, nodes={"old": "new"})]) as rt:
        assert rt.wait(run.id, 30).state.value == 1


def priced(version):
    graph = Graph("priced", create_model("Shape", price=(int, 5)), version)
    graph.add_node("node", lambda state: None)
    graph.add_edge(START, "node")
    if version > 1:
        graph.add_migration(1, lambda state: {"price": state["price"] * 100})
    return graph


def test_a_queued_run_is_migrated(start, workspace):
    runs = [start(priced(1), given, "submit") for given in ({"price": 2}, {})]
    with Runtime(workspace, [priced(2)]) as rt:
        assert rt.check() == []
        assert [rt.wait(run.id).state.price for run in runs] == [200, 500]


@pytest.mark.parametrize(("queued", "worker", "thread"), [(2, 1, "new"), (2, 1, "used"), (1, 2, "used")])
def test_a_queued_run_that_other_code_would_misread_stays_queued(start, workspace, queued, worker, thread):
    start(priced(1), thread="used")
    run = start(priced(queued), {"price": 2}, "submit", thread=thread)
    with Runtime(workspace, [priced(worker)]) as rt:
        assert [problem.run_id for problem in rt.check()] == [run.id]
        rt.work(until_idle=True)
        assert rt.get(run.id).status == "pending"
    with Runtime(workspace, [priced(queued)]) as rt:
        assert rt.wait(run.id).state.price == 2


def quoting(field, amount, version=1, *migration):
    """A parent that waits with the result of a child that has completed."""
    child = chain(lambda state: {field: amount}, name="quote", state=create_model("Quote", **{field: (int, 0)}))
    at_version(version, child, *migration)

    def review(state, ctx):
        quote = ctx.run(child, {})
        ctx.ask("Sure?")
        return {"value": getattr(quote.state, field)}

    return chain(review)


@pytest.mark.parametrize("field", ["amount", "cents"])
def test_a_completed_child_is_migrated_for_the_parent_that_reads_it_again(start, finish, field):
    start(quoting("amount", 5))
    assert finish(quoting(field, 0, 2, lambda state: {field: 100 * state["amount"]})).value == 500


def test_a_completed_child_that_no_longer_fits_is_refused_while_its_parent_needs_it(start, refused, finish):
    start(quoting("amount", 5))
    refused(quoting("cents", 500), "the field 'amount'")
    assert finish(quoting("amount", 5)).value == 5


@pytest.mark.parametrize("source", ["answer", "signal"])
def test_a_recorded_answer_or_signal_whose_class_no_longer_fits_never_reaches_the_node(workspace, source):
    def build(field):
        Address = create_model("Address", **{field: (str, ...)})

        def ship(state, ctx):
            address = ctx.ask("Where?", Address) if source == "answer" else ctx.wait_for("where", type=Address)
            ctx.ask("Sure?")
            return {"value": getattr(address, field, None)}

        return chain(ship)

    with Runtime(workspace) as rt:
        run, given = rt.run(build("town"), {}), {"town": "Lyon"}
        run = rt.answer(run.questions[0].id, given) if run.questions else rt.signal(run.thread, "where", given)
    with Runtime(workspace, [build("city")]) as rt, pytest.raises(IncompatibleGraph, match=f"{source}.*'town'"):
        rt.answer(run.questions[0].id, "yes")
    with Runtime(workspace, [build("town")]) as rt:
        assert rt.resume(run.id).state.value == "Lyon"


def test_two_nodes_that_become_one_keep_the_sends_to_both(start, finish):
    def build(*workers):
        graph = wired("START>confirm", confirm=confirm)
        graph.add_node("fan", lambda state: Command(goto=[Send("mail", 1), Send("post", 2)]), to=workers)
        graph.add_edge(START, "fan")
        for worker in workers:
            graph.add_node(worker, lambda given: {"log": [given] if isinstance(given, int) else []})
            graph.add_edge("confirm", worker)
        return graph

    assert start(build("mail", "post")).state.log == []
    assert finish(at_version(2, build("send"), nodes={"mail": "send", "post": "send"})).log == [1, 2]


@pytest.mark.parametrize("field", ["tags", "labels"])
def test_what_a_cancelled_runs_branches_gave_a_custom_reducer_outlasts_an_upgrade(workspace, field):
    def build(name, **more):
        Tagged = create_model("Tagged", **{name: (Annotated[set[str], lambda a, b: a | b], set())}, **more)
        nodes = {"a": lambda state: {name: {"a"}}, "b": lambda state: {name: {"b"}}, "confirm": confirm}
        return wired("START>a START>b START>confirm", state=Tagged, **nodes)

    with Runtime(workspace) as rt:
        assert rt.cancel(rt.run(build("tags"), {}, thread="t").id).state.tags == {"a", "b"}
    with Runtime(workspace) as rt:
        run = rt.run(at_version(2, build(field, note=(str, "")), rename("tags", field)), {}, thread="t")
        given = next(checkpoint for checkpoint in rt.checkpoints("t") if checkpoint.run_id == run.id)
        assert getattr(given.state, field) == {"a", "b"}


def catching(node, caught):
    child = wired(f"START>{node}", name="child", **{node: lambda state: 1 / 0})

    def attempt(state, ctx):
        with suppress(caught):
            ctx.run(child, {})

    return chain(attempt, confirm)


def test_a_failed_child_that_its_parent_is_past_holds_up_no_upgrade(start, finish):
    start(catching("review", RunFailed))
    assert finish(catching("approve", RunFailed)) == State()


def test_a_failed_child_that_resume_would_continue_must_still_fit(start, workspace):
    run = failure(start, catching("review", ())).run
    with Runtime(workspace, [catching("approve", ())]) as rt:
        [problem] = rt.check()
        with pytest.raises(IncompatibleGraph, match="the node 'review'"):
            rt.resume(run.id)
        assert (rt.get(problem.run_id).parent_id, rt.get(run.id)) == (run.id, run)

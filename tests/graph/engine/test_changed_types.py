"""A changed type in a class inside the state is converted or refused."""

import dataclasses
from decimal import Decimal
from typing import Annotated, Any, NamedTuple

import pytest
from pydantic import AfterValidator, create_model
from typing_extensions import TypedDict

from perdure import START, Graph, IncompatibleGraph, Runtime, Send, append
from tests.support import chain, wired

LOUD = Annotated[str, AfterValidator(lambda text: text + "!")]
FAMILIES = {
    "model": lambda members: create_model("Line", **members),
    "dataclass": lambda members: dataclasses.make_dataclass("Line", members.items()),
    "tuple": lambda members: NamedTuple("Line", members.items()),
    "dict": lambda members: TypedDict("Line", members),
}


def member(line, name):
    return line[name] if isinstance(line, dict) else getattr(line, name)


def build(kind, family="model", *, as_format_1=False, version=1):
    line = FAMILIES[family]({"quantity": kind})
    order = create_model("Order", lines=dict[str, list[line]], note=LOUD)
    state = create_model("Cart", order=order, seen=(Any, None))

    def look(state, ctx):
        ctx.ask("Go?", bool)
        return {"seen": repr((member(state.order.lines["a"][0], "quantity"), state.order.note))}

    graph = chain(look, state=state, version=version)
    if as_format_1:
        plan = graph._planned()
        plan.shape = dataclasses.replace(plan.shape, types={})
    return graph


def waiting(workspace, graph, quantity):
    with Runtime(workspace) as rt:
        return rt.run(graph, {"order": {"lines": {"a": [{"quantity": quantity}]}, "note": "n"}}, thread="t")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("before", "stored", "after", "expected"),
    [(str, "12", int, 12), (int, 12, float, 12.0), (list[str], ["1.50"], tuple[Decimal, ...], (Decimal("1.50"),))],
)
def test_a_value_is_converted_and_no_validator_runs_again(workspace, family, before, stored, after, expected):
    run = waiting(workspace, build(before, family), stored)
    with Runtime(workspace, [build(after, family)]) as rt:
        assert rt.check() == []
        assert rt.answer(run.questions[0].id, True).state.seen == repr((expected, "n!"))
        assert repr(member(rt.get(run.id).state.order.lines["a"][0], "quantity")) == repr(expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_value_that_does_not_fit_is_refused_until_it_is_migrated(workspace, family):
    run = waiting(workspace, build(str, family), "a dozen")
    with Runtime(workspace, [build(int, family)]) as rt:
        assert len(rt.check()) == 1
        with pytest.raises(IncompatibleGraph, match=r"quantity.*valid integer"):
            rt.answer(run.questions[0].id, True)

    def migrate(state):
        state["order"].lines["a"] = [type(state["order"].lines["a"][0])(quantity=12)]
        return state

    (graph := build(int, family, version=2)).add_migration(1, migrate)
    with Runtime(workspace, [graph]) as rt:
        assert rt.answer(run.questions[0].id, True).state.seen == "(12, 'n!')"


def test_a_finished_thread_and_a_fork_are_converted(workspace):
    run = waiting(workspace, graph := build(str), "12")
    with Runtime(workspace, [graph]) as rt:
        rt.answer(run.questions[0].id, True)
        first = min(rt.checkpoints("t"), key=lambda checkpoint: checkpoint.created_at)
    with Runtime(workspace, [graph := build(int)]) as rt:
        for run in (rt.run(graph, {}, thread="t"), rt.fork(first.id)):
            assert rt.answer(run.questions[0].id, True).state.seen == "(12, 'n!')"


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("before", "after", "seen"), [(str, int, 12), (str, str, "12"), (LOUD, LOUD, "12!")])
def test_a_run_that_recorded_no_types_is_judged_by_its_values(workspace, family, before, after, seen):
    run = waiting(workspace, build(before, family, as_format_1=True), "12")
    with Runtime(workspace, [build(after, family)]) as rt:
        assert rt.answer(run.questions[0].id, True).state.seen == repr((seen, "n!"))


@pytest.mark.parametrize("as_format_1", [False, True])
def test_a_value_that_never_fitted_does_not_make_unchanged_code_incompatible(workspace, as_format_1):
    graph = build(int, "dataclass", as_format_1=as_format_1)
    order = graph.State.model_fields["order"].annotation
    line = order.model_fields["lines"].annotation.__args__[1].__args__[0]
    with Runtime(workspace) as rt:
        run = rt.run(graph, {"order": {"lines": {"a": [line("some")]}, "note": "n"}})
    with Runtime(workspace, [build(int, "dataclass")]) as rt:
        assert rt.answer(run.questions[0].id, True).state.seen == "('some', 'n!')"


def test_branches_that_have_not_joined_are_converted(workspace):
    def branching(kind):
        state = create_model("Cart", lines=(Annotated[list[create_model("Line", quantity=kind)], append], []))
        nodes = {name: (lambda state, n=n: {"lines": [{"quantity": n}]}) for name, n in (("a", "1"), ("b", "2"))}
        return wired("START>a START>b>c", state=state, **nodes, c=lambda state, ctx: ctx.ask("Go?", bool) and None)

    with Runtime(workspace) as rt:
        run = rt.run(branching(str), {})
    with Runtime(workspace, [branching(int)]) as rt:
        assert [line.quantity for line in rt.answer(run.questions[0].id, True).state.lines] == [1, 2]


def test_the_argument_of_a_send_is_converted(workspace):
    def sending(kind):
        line = create_model("Line", quantity=kind)

        def double(sent: line, ctx):
            return {"seen": ctx.ask("Go?", bool) and sent.quantity * 2}

        graph = Graph("sending", create_model("Cart", seen=(Any, None)))
        graph.add_node("double", double)
        graph.add_conditional_edges(START, lambda state: [Send("double", line(quantity="12"))], ["double"])
        return graph

    with Runtime(workspace) as rt:
        run = rt.run(sending(str), {})
    with Runtime(workspace, [sending(int)]) as rt:
        assert rt.answer(run.questions[0].id, True).state.seen == 24

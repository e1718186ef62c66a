"""What a Runtime returns or raises in a pool's process reaches the parent whole."""

import multiprocessing
import pickle
import traceback
from concurrent.futures import ProcessPoolExecutor

import pytest
from pydantic import BaseModel

import perdure
import perdure.store
from perdure import (
    START,
    Agent,
    AgentState,
    Graph,
    Limits,
    MissingExtra,
    PerdureError,
    RunFailed,
    Runtime,
    StepFailed,
    workflow,
)
from perdure.testing import ScriptedModel


class Order(BaseModel):
    amount: int
    approved: bool = False


def approve(state, ctx):
    if state.amount < 0:
        raise ValueError("a negative amount")
    return {"approved": ctx.ask("Pay?", bool)}


def place(workspace, amount):
    graph = Graph("order", Order)
    graph.add_node("approve", approve)
    graph.add_edge(START, "approve")
    with Runtime(workspace) as rt:
        return rt.run(graph, {"amount": amount}, limits=Limits(steps=5))


def test_a_run_and_a_failure_come_back_from_a_pool(tmp_path):
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        with pytest.raises(RunFailed, match="a negative amount") as caught:
            pool.submit(place, tmp_path, -1).result()
        run = pool.submit(place, tmp_path, 7).result()

    assert (caught.value.run.state, caught.value.run.unknown_outcomes) == (Order(amount=-1), [])
    assert (run.state, run.output, run.limits.steps) == (Order(amount=7), None, 5)
    assert [question.prompt for question in run.questions] == ["Pay?"]
    with Runtime(tmp_path) as rt:
        assert rt.get(run.id) == run


@pytest.mark.parametrize("error", [MissingExtra("The server", "server"), StepFailed("Declined", "no funds", ["a.B"])])
def test_an_error_with_arguments_of_its_own_survives_pickling(error):
    twin = pickle.loads(pickle.dumps(error))
    assert (type(twin), str(twin), vars(twin)) == (type(error), str(error), vars(error))


@pytest.mark.parametrize("module", [perdure, perdure.store])
def test_a_traceback_names_each_error_as_it_is_imported(module):
    exported = {name: getattr(module, name) for name in module.__all__}
    errors = {name: cls for name, cls in exported.items() if isinstance(cls, type) and issubclass(cls, PerdureError)}
    shown = {name: traceback.format_exception_only(cls.__new__(cls))[0] for name, cls in errors.items()}
    assert errors
    assert {name: line.partition(":")[0].strip() for name, line in shown.items()} == {
        name: f"{module.__name__}.{name}" for name in errors
    }


@workflow
def double(amount: int) -> int:
    return 2 * amount


def chat_and_double(workspace):
    with Runtime(workspace) as rt:
        return rt.run(Agent("support", ScriptedModel(["Hello"])), "Hi"), rt.run(double, {"amount": 4})


def test_the_runs_of_an_agent_and_a_workflow_come_back_from_a_pool(tmp_path):
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        chat, doubled = pool.submit(chat_and_double, tmp_path).result()
    assert isinstance(chat.state, AgentState) and [each.content for each in chat.state.messages] == ["Hi", "Hello"]
    assert (chat.output, doubled.output, doubled.state.amount) == ("Hello", 8, 4)

"""C code can change a read-only list. That must reach neither other tasks nor the state that a run returns."""

import heapq
from heapq import heappush as push
from typing import Annotated, Any

import pytest
from pydantic import BaseModel

from perdure import InvalidInput, ReadOnlyState, append
from tests.support import chain, failure, wired


class Lane(BaseModel):
    todo: list[int]

    def take(self):
        return heapq.heappop(self.todo)


class Plain(BaseModel):
    todo: list[int] = []
    inner: Any = None
    log: Annotated[list[Any], append] = []


class Nested(Plain):
    lanes: dict[str, Lane] = {}


def helper(items):
    push(items, -1)


@pytest.mark.parametrize("size", [3, 3000])
def test_a_heap_that_a_node_returns_is_stored(rt, size):
    def pop(state):
        return {"log": [heapq.heappop(state.todo)], "todo": state.todo}

    run = rt.run(wired("START>a>b", state=Plain, a=pop, b=pop), {"todo": list(range(size))})
    assert (run.state.log, sorted(run.state.todo)) == ([0, 1], list(range(2, size)))
    assert run.state == rt.get(run.id).state


def test_a_heap_inside_a_model_is_stored(rt):
    graph = chain(lambda state: {"log": [state.lanes["a"].take()], "lanes": state.lanes}, state=Nested)
    run = rt.run(graph, {"lanes": {"a": {"todo": [1, 2]}}})
    assert run.state == rt.get(run.id).state == Nested(log=[1], lanes={"a": Lane(todo=[2])})


@pytest.mark.parametrize(
    "change", [lambda state: helper(state.inner["a"][0][0]), lambda state: list.append(state.todo, 0)]
)
def test_a_change_that_is_not_returned_reaches_nobody(rt, change):
    given = {"todo": [1], "inner": {"a": [([1],)]}}
    graph = wired("START>a>b", state=Plain, a=change, b=lambda state: {"log": [state.todo, state.inner]})
    run = rt.run(graph, given)
    assert run.state == rt.get(run.id).state == Plain(**given, log=list(given.values()))


def test_a_reducer_may_push_on_a_nested_heap(rt):
    def pushing(old, new):
        push(old["heap"], new)
        return old

    class Reduced(BaseModel):
        queue: Annotated[Any, pushing] = {"heap": [5]}

    run = rt.run(wired("START>a START>b", state=Reduced, a=lambda s: {"queue": 2}, b=lambda s: {"queue": 1}), {})
    assert run.state.queue == rt.get(run.id).state.queue == {"heap": [1, 5, 2]}


def test_a_tasks_own_list_is_still_the_states(rt):
    def gives_back(state):
        push(state.log, 0)
        return {"log": state.log}

    def appends(state):
        push(state.todo, 0)
        state.todo.append(1)

    assert isinstance(failure(rt.run, chain(gives_back, state=Plain), {"log": [1]}).__cause__, InvalidInput)
    assert isinstance(failure(rt.run, chain(appends, state=Plain), {}).__cause__, ReadOnlyState)

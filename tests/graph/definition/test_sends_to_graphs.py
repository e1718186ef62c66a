from typing import Annotated

import pytest
from pydantic import BaseModel

from perdure import START, Graph, Send, add, append
from tests.support import failure


class Parent(BaseModel):
    log: Annotated[list[str], append] = []
    count: Annotated[int, add] = 0
    owner: str = ""
    secret: str = ""


class Child(BaseModel):
    item: str = ""
    log: Annotated[list[str], append] = []
    count: Annotated[int, add] = 10
    owner: str = "nobody"


def sending(argument, **options):
    child = Graph("each", Child, **options)
    child.add_node("work", lambda state, ctx: {"log": [ctx.ask("Go?", bool) and state.item], "count": 1})
    child.add_edge(START, "work")
    graph = Graph("all", Parent)
    graph.add_node("each", child)
    graph.add_conditional_edges(START, lambda state: [Send("each", argument(state, item)) for item in "AB"], ["each"])
    return graph


@pytest.mark.parametrize(
    "graph",
    [
        sending(lambda state, item: {"item": item}),
        sending(lambda state, item: {**state.model_dump(), "item": item}),
        sending(lambda state, item: Child(item=item)),
        sending(lambda state, item: item, input=lambda item: {"item": item}),
    ],
)
def test_the_argument_is_the_childs_input_and_only_its_changes_come_back(rt, graph):
    for question in rt.run(graph, {"owner": "ann", "log": ["in"], "count": 5}).questions:
        run = rt.answer(question.id, True)
    assert run.state == Parent(log=["in", "A", "B"], count=7, owner="ann")


@pytest.mark.parametrize(("argument", "message"), [({"itme": "A"}, "Did you mean 'item'"), ("A", "must be a dict")])
def test_an_argument_that_the_child_cannot_take_is_refused(rt, argument, message):
    assert message in str(failure(rt.run, sending(lambda state, item: argument), {}))

import dataclasses
from typing import Annotated, Generic, NamedTuple, TypedDict, TypeVar

import pytest
from pydantic import BaseModel

from perdure import InvalidInput, Runtime, append
from tests.support import chain

T = TypeVar("T")


class Item(BaseModel):
    name: str


@dataclasses.dataclass
class Shelf(Generic[T]):
    best: T | None = None
    items: Annotated[list[T], append] = dataclasses.field(default_factory=list)


class Rack(TypedDict, Generic[T], total=False):
    best: T | None
    items: Annotated[list[T], append]


@dataclasses.dataclass
class ItemShelf(Shelf[Item]):
    pass


@pytest.mark.parametrize("state", [Shelf[Item], Rack[Item], ItemShelf], ids=["dataclass", "TypedDict", "subclass"])
def test_a_generic_state_is_validated_and_stored_by_its_arguments(rt, workspace, state):
    graph = chain(lambda state: {"items": [{"name": "b"}]}, state=state)
    run = rt.run(graph, {"best": {"name": "a"}, "items": [Item(name="a")]})
    with Runtime(workspace, [graph]) as other:
        stored = other.get(run.id).state
    assert stored == state(best=Item(name="a"), items=[Item(name="a"), Item(name="b")])
    with pytest.raises(InvalidInput, match="best"):
        rt.run(graph, {"best": 1})


class Pair(TypedDict, Generic[T]):
    left: T
    more: "list[Pair[T]]"


class Size(TypedDict):
    width: int


@dataclasses.dataclass
class Parcel:
    size: Size
    pair: Pair[int] | None = None


class Label(NamedTuple):
    sizes: list[Size]


class Depot(TypedDict, total=False):
    pair: Pair[int]
    parcel: Parcel
    label: Label


def test_typing_typeddicts_work_when_generic_and_inside_other_classes(rt):
    pair = {"left": "1", "more": [{"left": "2", "more": []}]}
    graph = chain(lambda state: {"parcel": {"size": {"width": "3"}, "pair": pair}}, state=Depot)
    state = rt.run(graph, {"pair": pair, "label": [[{"width": "4"}]]}).state
    checked = {"left": 1, "more": [{"left": 2, "more": []}]}
    assert state == {"pair": checked, "parcel": Parcel({"width": 3}, checked), "label": Label([{"width": 4}])}
    with pytest.raises(InvalidInput, match=r"parcel\.size\.width"):
        rt.run(graph, {"parcel": {"size": {"width": "wide"}}})

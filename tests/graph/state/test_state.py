import dataclasses
import ipaddress
import operator
from typing import Annotated, Any, NotRequired, TypedDict

import pytest
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, SecretStr, field_validator, model_validator
from typing_extensions import TypeAliasType

from perdure import InvalidInput, NotStorable, ReadOnlyState, Runtime, add, append
from tests.support import State, chain, failure, says, wired


class Line(TypedDict):
    sku: str
    count: int


class Basket(TypedDict):
    owner: str
    lines: Annotated[list[Line], operator.add]
    note: NotRequired[str | None]


@dataclasses.dataclass
class Plain:
    owner: str
    lines: Annotated[list[Line], append] = dataclasses.field(default_factory=list)
    note: str | None = "default"


def test_a_typed_dict_state(rt):
    graph = chain(lambda state: {"lines": [{"sku": state["owner"], "count": "2"}], "note": None}, state=Basket)
    assert rt.run(graph, {"owner": "a"}).state == {"owner": "a", "lines": [{"sku": "a", "count": 2}], "note": None}
    with pytest.raises(InvalidInput, match=r"lacks Basket's field 'owner'\. Pass it, or mark it NotRequired"):
        rt.run(graph, {})


def test_a_dataclass_state(rt):
    graph = chain(lambda state: {"lines": [{"sku": state.owner, "count": 1}]}, state=Plain)
    expected = Plain("a", [{"sku": "a", "count": 1}])
    assert rt.run(graph, {"owner": "a"}).state == rt.run(graph, Plain("a")).state == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"total": "many"}, "total: Input should be a valid integer"),
        ({"totl": 1}, "Did you mean 'total'"),
        ("text", "must be a dict"),
        ({"value": [SecretStr("x")]}, r"value\[0\]: it is a secret"),
    ],
)
def test_bad_input_changes_nothing_on_a_new_thread_or_a_used_one(rt, given, message):
    graph = chain(says("a"))
    before = rt.run(graph, {}, thread="used")
    for thread in ("new", "used"):
        with pytest.raises(InvalidInput, match=message):
            rt.run(graph, given, thread=thread)
    assert [run.id for run in rt.runs()] == [before.id]
    assert rt.run(graph, {"log": ["b"]}, thread="used").state.log == ["a", "b", "a"]
    assert rt.get(before.id).state.log == ["a"]


@pytest.mark.parametrize(
    ("update", "message"),
    [
        ({"lgo": []}, "node 'node0' has the field 'lgo', which State lacks. Did you mean 'log'"),
        ({"log": "text", "total": 1}, "log: Input should be a valid list"),
        ("text", "must be a dict"),
    ],
)
def test_a_bad_update_fails_the_run_and_none_of_it_is_kept(rt, update, message):
    failed = failure(rt.run, chain(lambda state: update), {})
    assert message in str(failed.__cause__)
    assert failed.run.state == State()


def test_scenario_21_an_open_file_is_refused_naming_the_field(rt, tmp_path):
    with open(tmp_path / "file", "w") as file:
        cause = failure(rt.run, chain(lambda state: {"value": {"out": file}}), {}).__cause__
    assert isinstance(cause, NotStorable)
    assert "value['out']: a TextIOWrapper" in str(cause)


@pytest.mark.parametrize(
    "change",
    [
        lambda state: setattr(state, "total", 1),
        lambda state: state.log.append(1),
        lambda state: state.value["inner"].append(1),
        lambda state: state.value.update(a=1),
    ],
)
def test_the_state_is_read_only_in_a_node(rt, change):
    failed = failure(rt.run, chain(change), {"value": {"inner": []}})
    assert isinstance(failed.__cause__, ReadOnlyState)
    assert 'return {"' in str(failed)
    assert failed.run.state == State(value={"inner": []})


def test_neither_a_node_nor_a_caller_can_reach_the_stored_state(rt):
    mine = [1]
    graph = chain(lambda state: {"value": mine}, lambda state: mine.append(2) or {"log": [state.value]})
    run = rt.run(graph, {}, thread="t")
    assert run.state.log == [[1]]
    run.state.log[0].append("changed")
    assert rt.run(graph, {}, thread="t").state.log == [[1], [1, 2]]


def test_validators_run_once_and_never_on_loading(workspace):
    reductions = []

    class Loud(BaseModel):
        items: Annotated[list[Annotated[str, AfterValidator(lambda text: text + "!")]], append] = []
        whole: list[Annotated[str, AfterValidator(lambda text: text + "?")]] = []
        title: str = ""
        best: Annotated[int, lambda old, new: reductions.append(new) or max(old, new)] = 0

        @field_validator("title")
        @classmethod
        def count(cls, title, info):
            return f"{title} of {len(info.data['items'])}"

    graph = chain(
        lambda state: {"items": ["b"], "whole": [*state.whole, "b"], "best": 5},
        lambda state: {"title": "list", "whole": [*state.whole, "c"]},
        state=Loud,
    )
    with Runtime(workspace) as rt:
        run = rt.run(graph, {"items": ["a"], "whole": ["a"]})
    with Runtime(workspace, [graph]) as rt:
        loaded = rt.get(run.id).state.model_dump()
    assert loaded == {"items": ["a!", "b!"], "whole": ["a?", "b?", "c?"], "title": "list of 2", "best": 5}
    assert reductions == [5]


def test_defaults_are_recorded_with_the_input(workspace):
    numbers = iter(range(100))

    class Ticket(BaseModel):
        model_config = ConfigDict(frozen=True)
        number: int = Field(default_factory=lambda: next(numbers))
        who: str = Field(alias="userName")

    graph = chain(lambda state: None, state=Ticket)
    with Runtime(workspace) as rt:
        rt.run(graph, {"userName": "a"}, thread="t")
    with Runtime(workspace) as rt:
        assert rt.run(graph, {"userName": "b"}, thread="t").state.model_dump() == {"number": 0, "who": "b"}


class Account(BaseModel):
    balance: Annotated[int, add, Field(ge=0)] = 10
    low: int = 0
    high: int = 1
    derived: Any = None

    @model_validator(mode="after")
    def ordered(self):
        if self.low > self.high:
            raise ValueError("low is above high")
        if self.high == 99:
            self.derived = "changed"
        return self


def test_constraints_check_the_reduced_state(rt):
    def withdraw(state):
        return {"balance": -6}

    assert rt.run(chain(withdraw, state=Account), {}).state.balance == 4
    for edges in ("START>a>b", "START>a START>b"):
        failed = failure(rt.run, wired(edges, state=Account, a=withdraw, b=withdraw), {})
        assert "Account.balance would break its constraint" in str(failed)


def test_model_validators_check_a_whole_update_and_may_change_it(rt):
    assert rt.run(chain(lambda state: {"low": 5, "high": 6}, state=Account), {}).state.low == 5
    assert "low is above high" in str(failure(rt.run, chain(lambda state: {"low": 5}, state=Account), {}))
    assert rt.run(chain(lambda state: {"high": 99}, state=Account), {}).state.derived == "changed"


def test_a_class_that_no_annotation_mentions_needs_registering(workspace):
    graph = chain(lambda state: {"value": Plain("a")})
    with Runtime(workspace) as rt:
        assert "Runtime(types=[...])" in str(failure(rt.run, graph, {}))
    with Runtime(workspace, types=[Plain]) as rt:
        assert rt.get(rt.run(graph, {}).id).state.value == Plain("a")


def test_a_value_that_can_be_iterated_is_not_taken_for_an_iterator(rt):
    value = {"networks": [ipaddress.ip_network("10.0.0.0/8")]}
    assert rt.run(chain(lambda state: {"value": value}), {}).state.value == value


def test_a_thread_belongs_to_one_graph(rt):
    rt.run(chain(says("a")), {}, thread="t")
    with pytest.raises(InvalidInput, match="belongs to graph 'chain'"):
        rt.run(wired("START>a"), {}, thread="t")


class Priced(BaseModel):
    cents: int
    label: str = ""

    @model_validator(mode="after")
    def describe(self):
        self.label = f"{self.cents} cents"
        return self


Log = TypeAliasType("Log", Annotated[list[str], append])


def group(old, new):
    old.setdefault("all", []).extend(new)
    return old


class Assorted(TypedDict):
    log: Log
    least: Annotated[float, min]
    groups: Annotated[dict[str, list[int]], group]
    lines: list[Priced]
    best: NotRequired[Priced]
    few: NotRequired[Annotated[list[int], Field(max_length=1)] | None]


def test_reducers_and_validators_as_people_write_them(rt):
    def node(state):
        return {"log": ["a"], "least": 3 + len(state["log"]), "groups": [1], "best": state["lines"][0]}

    state = rt.run(wired("START>a>b", state=Assorted, a=node, b=node), {"lines": [{"cents": 5}]}).state
    assert (state["log"], state["least"], state["groups"]) == (["a", "a"], 3, {"all": [1, 1]})
    assert state["best"].label == "5 cents"
    grows = chain(lambda state: {"few": [*state["few"], 2]}, state=Assorted)
    assert "at most 1 item" in str(failure(rt.run, grows, {"lines": [], "few": [1]}))


def test_an_input_of_a_subclass_with_more_fields_is_refused(rt):
    class More(State):
        extra: int = 1

    with pytest.raises(InvalidInput, match="'extra', which State lacks"):
        rt.run(chain(says("a")), More())

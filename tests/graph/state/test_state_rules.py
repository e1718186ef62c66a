"""The rules of a state's class hold after every input, update and join, and none is applied twice."""

import dataclasses
import threading
import uuid
from typing import Annotated, Any

import pydantic
import pytest
from pydantic import BaseModel, Field, PrivateAttr, model_validator

from perdure import InvalidInput, Runtime, add, append
from tests.support import chain, failure, wired


def writing(state, *updates):
    return chain(*((lambda _, update=update: update) for update in updates), state=state)


class Masked(BaseModel):
    card: str = Field(alias="cardNumber")
    last_two: str = ""
    note: str = ""

    @model_validator(mode="before")
    @classmethod
    def mask(cls, data):
        if data["cardNumber"].startswith("0"):
            raise ValueError("no card begins with 0")
        return data | {"cardNumber": "*" + data["cardNumber"][-4:], "last_two": data["cardNumber"][-2:]}


class Wrapped(BaseModel):
    card: str = Field(alias="cardNumber")
    last_two: str = ""
    note: str = ""

    @model_validator(mode="wrap")
    @classmethod
    def mask(cls, data, handler):
        if data["cardNumber"].startswith("0"):
            raise ValueError("no card begins with 0")
        made = handler(data | {"cardNumber": "*" + data["cardNumber"][-4:]})
        made.last_two = made.card[-2:]
        return made


class After(BaseModel):
    card: str = Field(alias="cardNumber")
    last_two: str = ""
    note: str = ""

    def model_post_init(self, context):
        if self.card.startswith("0"):
            raise ValueError("no card begins with 0")
        self.card, self.last_two = "*" + self.card[-4:], self.card[-2:]


@pytest.mark.parametrize("state", [Masked, Wrapped, After])
def test_a_rule_holds_on_every_way_of_writing(workspace, state):
    def seen(run):
        return run.state.card, run.state.last_two

    graph = chain(lambda s, ctx: {"card": s.note} if s.note and ctx.ask("Go?", bool) else None, state=state)
    with Runtime(workspace, [graph]) as rt:
        assert seen(rt.run(graph, {"cardNumber": "91111"}, thread="t")) == ("*1111", "11")
        assert seen(rt.run(graph, {"cardNumber": "92222"}, thread="t")) == ("*2222", "22")
        assert seen(rt.wait(rt.submit(graph, {"cardNumber": "93333"}, thread="t").id)) == ("*3333", "33")
        with pytest.raises(InvalidInput, match="no card begins with 0"):
            rt.run(graph, {"cardNumber": "04444"}, thread="t")
        run = rt.run(graph, {"note": "95555"}, thread="t")
        assert seen(rt.resume(run.id, update={"card": "96666"})) == ("*6666", "66")
        assert seen(rt.answer(run.questions[0].id, True)) == ("*5555", "55")
        fork = rt.fork(rt.checkpoints("t")[0].id, update={"card": "97777", "note": ""})
        assert seen(fork) == ("*7777", "77")
    with Runtime(workspace, [graph]) as rt:
        assert seen(rt.get(run.id)) == ("*5555", "55")


@dataclasses.dataclass
class Job:
    budget: int
    cents: int = 0
    name: str = ""
    remaining: int = dataclasses.field(init=False)
    id: str = ""
    log: Annotated[list[str], append] = dataclasses.field(init=False)

    def __post_init__(self):
        if self.budget < 0:
            raise ValueError("the budget is negative")
        self.cents *= 100
        self.name = self.name.lower()
        self.remaining, self.id, self.log = self.budget, uuid.uuid4().hex, []
        self.shout = self.name.upper()


def test_post_init_converts_and_checks_but_starts_nothing_again(rt):
    graph = chain(
        lambda job: {"remaining": job.remaining - 3, "log": [job.id]},
        lambda job: {"name": "Ann"},
        lambda job: {"log": [job.shout]},
        state=Job,
    )
    job = rt.run(graph, {"budget": 10, "cents": 5}, thread="t").state
    assert (job.cents, job.name, job.remaining, job.log, job.shout) == (500, "ann", 7, [job.id, "ANN"], "ANN")
    again = rt.run(graph, {"cents": 6}, thread="t").state
    assert (again.cents, again.remaining, again.id) == (600, 4, job.id)
    assert "the budget is negative" in str(failure(rt.run, writing(Job, {"budget": -1}), {"budget": 1}))


class Sale(BaseModel):
    country: str
    seen: Annotated[list[Any], append] = []
    _tax: int = PrivateAttr(0)
    _label: str = ""
    _id: uuid.UUID = PrivateAttr(default_factory=uuid.uuid4)
    _lock: Any = PrivateAttr(default_factory=threading.Lock)

    def model_post_init(self, context):
        self._tax = 25 if self.country == "NO" else 0

    @model_validator(mode="after")
    def label(self):
        self._label = f"{self._tax}%"
        return self


def test_private_attributes_follow_the_fields_and_a_random_one_lasts(workspace):
    def look(sale, ctx):
        return {"seen": [(ctx.ask("Go?", bool) and sale._label, sale._id)], "country": "SE"}

    graph = wired("START>a>b", state=Sale, a=look, b=look)
    with Runtime(workspace) as rt:
        run = rt.answer(rt.run(graph, {"country": "NO"}).questions[0].id, True)
    with Runtime(workspace, [graph]) as rt:
        sale = rt.answer(run.questions[0].id, True).state
    assert (sale.seen, sale._label) == ([("25%", sale._id), ("0%", sale._id)], "0%")


def test_a_private_attribute_that_was_set_by_hand_is_not_lost_in_silence(rt):
    sale = Sale(country="NO")
    assert rt.run(writing(Sale, {}), sale).state._id == sale._id
    sale._tax = 7
    with pytest.raises(InvalidInput, match="'_tax' would be lost"):
        rt.run(writing(Sale, {}), sale)


def test_a_frozen_field_keeps_its_first_value(rt):
    class Account(BaseModel):
        owner: str = Field(frozen=True)
        fees: Annotated[int, add, Field(frozen=True)] = 1

    graph = writing(Account, {"owner": "ann", "fees": 0})
    rt.run(graph, {"owner": "ann"}, thread="t")
    with pytest.raises(InvalidInput, match=r"changes Account\.owner, which is frozen"):
        rt.run(graph, {"owner": "bob"}, thread="t")
    assert "Account.fees, which is frozen" in str(failure(rt.run, writing(Account, {"fees": 1}), {"owner": "a"}))


class Cart(BaseModel):
    prices: Annotated[list[int], append] = []
    rate: int = 1
    total: int = 0


class TotalAfter(Cart):
    @model_validator(mode="after")
    def add_up(self):
        assert len(self.prices) < 5, "too many"
        self.total = sum(self.prices) * self.rate
        return self


class TotalBefore(Cart):
    @model_validator(mode="before")
    @classmethod
    def add_up(cls, data):
        assert len(data.get("prices", ())) < 5, "too many"
        return data | {"total": sum(data.get("prices", ())) * data.get("rate", 1)}


@pytest.mark.parametrize("state", [TotalAfter, TotalBefore])
def test_a_derived_field_is_worked_out_anew_at_a_join(workspace, state):
    graph = wired(
        "START>a>join START>b>join START>c>join",
        state=state,
        a=lambda cart: {"rate": 2},
        b=lambda cart: {"prices": [10]},
        c=lambda cart: {"prices": [100]},
        join=lambda cart: {"prices": [cart.total]},
    )
    with Runtime(workspace) as rt:
        run = rt.run(graph, {"prices": [1]})
        assert "too many" in str(failure(rt.run, graph, {"prices": [1, 2, 3]}))
    with Runtime(workspace, [graph]) as rt:
        for cart in (run.state, rt.get(run.id).state):
            assert (cart.prices, cart.total) == ([1, 10, 100, 222], 666)


def test_a_rule_may_sort_trim_or_clamp_a_field_with_a_reducer(workspace):
    class Best(BaseModel):
        scores: Annotated[list[int], append] = []
        health: Annotated[int, add] = 90

        @model_validator(mode="after")
        def tidy(self):
            self.scores.sort()
            self.scores, self.health = self.scores[-3:], min(self.health, 100)
            return self

    def scoring(score):
        return lambda state, ctx: {"scores": [score], "health": 15} if score != 6 or ctx.ask("Go?", bool) else None

    for edges in ("START>a>b>c", "START>a START>b START>c"):
        graph = wired(edges, state=Best, a=scoring(4), b=scoring(9), c=scoring(6))
        with Runtime(workspace) as rt:
            run = rt.run(graph, {"scores": [5, 1]})
        with Runtime(workspace, [graph]) as rt:
            assert rt.get(run.id).state == Best(scores=[4, 5, 9], health=100)
            assert rt.answer(run.questions[0].id, True).state == Best(scores=[5, 6, 9], health=100)


@pytest.mark.parametrize("mode", ["before", "after"])
def test_a_rule_that_converts_each_item_does_so_once(rt, mode):
    def shout(data):
        if mode == "before":
            return data | {"words": [word + "!" for word in data["words"]]}
        data.words = [word + "!" for word in data.words]
        return data

    class Loud(BaseModel):
        words: Annotated[list[str], append]
        check = model_validator(mode=mode)(shout)

    nodes = {name: (lambda state, name=name: {"words": [name]}) for name in "abc"}
    run = rt.run(wired("START>a>c START>b>c", state=Loud, **nodes), {"words": ["in"]})
    assert run.state.words == ["in!", "a!", "b!", "c!"]


class Person(BaseModel):
    first: str
    last: str
    tags: list[str] = []
    visits: int = 0

    @model_validator(mode="before")
    @classmethod
    def split(cls, data):
        data["first"], data["last"] = data["name"].split()
        data["tags"] = data.get("tags", "").split(",")
        return data


def test_a_validator_that_reads_only_raw_input_sees_each_input_and_lets_nodes_work(rt):
    graph = chain(lambda person: {"visits": person.visits + 1}, state=Person)
    rt.run(graph, {"name": "Ann Lee", "tags": "a,b"}, thread="t")
    person = rt.run(graph, {"name": "Bo Ek"}, thread="t").state
    assert person.model_dump() == {"first": "Bo", "last": "Ek", "tags": ["a", "b"], "visits": 2}
    with pytest.raises(InvalidInput, match="KeyError: 'name'"):
        rt.run(graph, {"visits": 0}, thread="t")


@pytest.mark.parametrize("thread", ["new", "used"])
def test_a_key_that_no_validator_takes_is_refused(rt, thread):
    graph = writing(Masked, {})
    rt.run(graph, {"cardNumber": "1"}, thread="used")
    with pytest.raises(InvalidInput, match="Did you mean 'note'"):
        rt.run(graph, {"cardNumber": "1", "nots": "a"}, thread=thread)


def test_rules_do_not_make_an_update_validate_or_store_the_rest_of_the_state(rt):
    checked = []

    class Item(BaseModel):
        @model_validator(mode="after")
        def count(self):
            checked.append(self)
            return self

    class Long(BaseModel):
        items: Annotated[list[Item], append] = []
        count: int = 0

        @model_validator(mode="before")
        @classmethod
        def look(cls, data):
            return data

        def model_post_init(self, context):
            self.count = len(self.items)

    run = rt.run(writing(Long, *[{"items": [{}]}] * 5), {"items": [{}] * 100})
    assert (run.state.count, len(checked)) == (105, 105)


@pytest.mark.parametrize("decorator", [dataclasses.dataclass, pydantic.dataclasses.dataclass])
@pytest.mark.parametrize("options", [{}, {"frozen": True}, {"slots": True}])
def test_each_kind_of_dataclass_keeps_its_rule(rt, decorator, options):
    @decorator(**options)
    class Square:
        side: int
        area: int = 0

        def __post_init__(self):
            object.__setattr__(self, "area", self.side**2)

    child = chain(lambda square: {"side": square.area}, state=Square, name="child")
    run = rt.run(wired("START>a>b", state=Square, a=child, b=child), {"side": 2})
    assert run.state == rt.get(run.id).state == Square(16)

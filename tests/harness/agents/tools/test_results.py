"""Pictures in a tool's result, and results that resist being stored."""

import json
from dataclasses import make_dataclass

import pytest
from pydantic import BaseModel, Field, computed_field

from perdure import Image, Middleware, Outcome, OutcomeUnknown, Runtime, tool
from perdure.agents.conversation.messages import parts_of
from perdure.testing import call
from tests.harness.agents.support import results, scripted

ONE, TWO = Image.from_bytes(b"one", "image/png"), Image(url="https://example.test/two.png")


class Page(BaseModel):
    title: str
    shot: Image
    private: Image = Field(TWO, exclude=True)


def shown(message):
    return [part.url if isinstance(part, Image) else part.strip() for part in parts_of(message)]


def test_pictures_stay_pictures_in_their_order_among_the_text(rt):
    cases = [
        (ONE, [ONE.url]),
        (("\ud83d", ONE, {"n": 1}, TWO, ONE), ["\\ud83d", ONE.url, '{"n": 1}', TWO.url, ONE.url]),
        (iter([ONE, "After"]), [ONE.url, "After"]),
        (Page(title="Home", shot=ONE), ['{"title": "Home", "shot": "[picture 1]"}', ONE.url]),
        ({"all": [TWO, ONE]}, ['{"all": ["[picture 1]", "[picture 2]"]}', TWO.url, ONE.url]),
        ({"url": TWO.url, "at": 0}, [f'{{"url": "{TWO.url}", "at": 0}}']),
    ]
    agent, _ = scripted(
        [[call("give", n=n) for n in range(len(cases))], "done"], tool(lambda n: cases[n][0], name="give")
    )
    assert list(map(shown, results(rt.run(agent, "go")))) == [parts for _, parts in cases]


@pytest.mark.parametrize("options", [{}, {"undo": lambda result: None}], ids=["plain", "with undo"])
def test_pictures_are_replayed_after_a_restart(workspace, options):
    made = []

    class Review(Middleware):
        async def tool(self, call, next, ctx):
            result = await next(call)
            await ctx.ask("Pass it on?", bool)
            return result

    @tool(**options)
    def look() -> list[str | Image]:
        made.append(1)
        return ["Before", ONE, "After"]

    agent, model = scripted([call(look), "done"], look, middleware=[Review()])
    with Runtime(workspace) as rt:
        run = rt.run(agent, "go")
    with Runtime(workspace, [agent]) as rt:
        rt.answer(run.questions[0].id, True)
    assert (shown(model.requests[-1].messages[-1]), made) == (["Before", ONE.url, "After"], [1])


def test_a_picture_that_recover_finds_is_a_picture(rt):
    @tool(recover=lambda key: Outcome.done(ONE))
    def draw() -> Image:
        raise OutcomeUnknown("lost")

    assert shown(results(rt.run(scripted([call(draw), "done"], draw)[0], "go"))[0]) == [ONE.url]


class Mute:
    def __str__(self):
        raise RuntimeError("no words")


class Receipt(BaseModel):
    @computed_field
    def total(self) -> int:
        raise KeyError("total")


def test_a_call_that_returned_is_a_result_whatever_it_returned(rt):
    values = [Mute(), {Mute(): 1}, Receipt(), [ONE, Mute()], {(1, None): object()}]
    give = tool(lambda n: values[n], name="give", undo=lambda result: None)
    run = rt.run(scripted([[call(give, n=n) for n in range(len(values))], "done"], give)[0], "go")
    assert [bool(each.content) and not each.tool_is_error for each in results(run)] == [True] * len(values)


def test_arrays_and_tables_reach_the_model_whole(rt):
    np, pd = pytest.importorskip("numpy"), pytest.importorskip("pandas")
    rows = [{"who": f"p{n}", "sum": 1234567890.125 + n} for n in range(70)]
    table = pd.DataFrame(rows)
    cases = [
        (table, rows),
        (table.set_index("who").head(1), rows[:1]),
        (table.set_index("who")["sum"].head(1), {"p0": 1234567890.125}),
        (pd.DataFrame([[1, None]], columns=["a", "a"]), {"columns": ["a", "a"], "rows": [[1, None]]}),
        ({"n": np.int64(3), "ok": np.bool_(False), "on": pd.NaT}, {"n": 3, "ok": False, "on": None}),
        ([np.float32(19.99), np.array([[1234567.89]]), pd.Series([1.5, None])], [19.99, [[1234567.89]], [1.5, None]]),
        (np.array(["2026-01-01"], dtype="datetime64[ns]"), ["2026-01-01T00:00:00.000000000"]),
        (make_dataclass("Report", ["rows"])(table.head(1)), {"rows": rows[:1]}),
        (np.broadcast_to(0, (10**6, 10**6)), None),
    ]
    give = tool(lambda n: cases[n][0], name="give")
    *told, huge = results(rt.run(scripted([[call(give, n=n) for n in range(len(cases))], "done"], give)[0], "go"))
    assert [json.loads(each.content) for each in told] == [meant for _, meant in cases[:-1]]
    assert "its result was not kept" in huge.content

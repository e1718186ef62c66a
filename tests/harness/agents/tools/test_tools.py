import asyncio
import enum
import functools
import json
import threading
import time
from datetime import date
from decimal import Decimal
from typing import Annotated, Literal, TypedDict

import pytest
from pydantic import BaseModel, Field

from perdure import (
    Agent,
    Context,
    GraphError,
    Outcome,
    OutcomeUnknown,
    Retry,
    Runtime,
    SyncContext,
    Tool,
    ToolCall,
    current_step,
    tool,
)
from perdure.testing import ScriptedModel, call
from tests.harness.agents.support import results, scripted, sent_tools, size_of


class Colour(enum.Enum):
    RED = "red"


class Address(BaseModel):
    street: str


class Box(TypedDict):
    kilos: int


def add(a: int, b: int = 1) -> int:
    """Add two numbers."""
    return a + b


def result_of(rt, reply, *tools):
    run = rt.run(scripted([reply, "done"], *tools)[0], "go")
    assert run.output == "done"
    return results(run)[0]


def test_a_tool_is_called_and_its_result_goes_back_to_the_model(rt):
    agent, model = scripted([call(add, a=2, b=3), "It is 5."], add, instructions="Be brief.")
    run = rt.run(agent, "2 + 3?")
    assert run.output == "It is 5."
    assert [m.role for m in run.state.messages] == ["user", "assistant", "tool", "assistant"]
    asked, result = run.state.messages[1:3]
    assert (result.content, result.tool_name, result.tool_call_id) == ("5", "add", asked.tool_calls[0].id)
    assert result.duration_ms >= 0 and not result.tool_is_error
    assert (asked.model, asked.agent, asked.stop_reason) == ("scripted", "agent", "tool_calls")
    assert model.requests[1].messages == run.state.messages[:3]
    assert model.requests[1].instructions == "Be brief."
    assert run.usage.input_tokens == sum(m.usage.input for m in run.state.messages if m.usage) > 0


def google(city, days: Annotated[int, Field(ge=1)] = 3):
    """Forecast the weather.

    Only for land.

    Args:
        city: Where to look.
    """


def numpy(city, days: Annotated[int, Field(ge=1)] = 3):
    """Forecast the weather.

    Only for land.

    Parameters
    ----------
    city
        Where to look.
    """


def sphinx(city, days: Annotated[int, Field(ge=1)] = 3):
    """Forecast the weather.

    Only for land.

    :param city: Where to look.
    """


@pytest.mark.parametrize("fn", [google, numpy, sphinx])
def test_the_schema_comes_from_the_signature_and_the_docstring(fn):
    spec = tool(fn).spec
    assert spec.description == "Forecast the weather.\n\nOnly for land."
    assert spec.parameters == {
        "type": "object",
        "additionalProperties": False,
        "required": ["city"],
        "properties": {
            "city": {"description": "Where to look."},
            "days": {"type": "integer", "minimum": 1, "default": 3},
        },
    }


def test_arguments_arrive_with_their_types_whatever_their_names(rt):
    got = []

    def ship(
        to: Address, /, schema: Colour, *, _on: date, name: Decimal, args: Box, how: Literal["air"] = Field("air")
    ):
        got.extend([to, schema, _on, name, args, how])

    arguments = {"to": {"street": "Elm"}, "schema": "red", "_on": "2026-01-02", "name": "1.10", "args": {"kilos": 2}}
    assert not result_of(rt, call("ship", **arguments), ship).tool_is_error
    assert got == [Address(street="Elm"), Colour.RED, date(2026, 1, 2), Decimal("1.10"), {"kilos": 2}, "air"]


def test_a_tool_is_still_its_function():
    decorated = tool(approval=True)(add)
    assert (decorated(1, b=2), decorated.__name__, decorated.__doc__) == (3, "add", "Add two numbers.")


def test_methods_partials_and_callable_objects_are_tools(rt):
    class Shop:
        def __init__(self, stock):
            self.stock = stock

        @tool(idempotent=True)
        def count(self, item: str) -> int:
            return self.stock[item]

        async def __call__(self, item: str) -> bool:
            return item in self.stock

    shop = Shop({"tea": 4})
    assert shop.count("tea") == 4
    assert result_of(rt, call("count", item="tea"), shop.count).content == "4"
    assert result_of(rt, call("has", item="tea"), tool(shop, name="has")).content == "true"
    assert result_of(rt, call("add", a=1), functools.partial(add, b=10)).content == "11"
    assert result_of(rt, call("add", a=1, b=0), functools.partial(add, b=10)).tool_is_error


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (Address(street="Elm"), '{"street": "Elm"}'),
        ({"on": date(2026, 1, 2), "sum": Decimal("1.10"), "é": (1,)}, '{"on": "2026-01-02", "sum": "1.10", "é": [1]}'),
        (None, "null"),
        ("half \ud83d", "half \\ud83d"),
        (["half \ud83d"], '["half \\ud83d"]'),
        (range, "<class 'range'>"),
    ],
    ids=range(6),
)
def test_any_result_reaches_the_model_as_text(rt, value, text):
    result = result_of(rt, call("give"), tool(lambda: value, name="give"))
    assert (result.content, result.tool_is_error) == (text, False)


@pytest.mark.parametrize(
    ("name", "arguments", "told"),
    [
        ("ad", "{}", "There is no tool 'ad'. Did you mean 'add'?"),
        ("add", '{"a": ', "not valid JSON"),
        ("add", '{"a": NaN}', "not valid JSON"),
        ("add", "[" * 100_000, "not valid JSON"),
        ("add", "[1]", "must be a JSON object"),
        ("add", "", "a: Field required"),
        ("add", '{"a": "two"}', "a: Input should be a valid integer"),
        ("add", '{"a": 1, "c": 2}', "c: Extra inputs are not permitted"),
    ],
    ids=range(8),
)
def test_a_bad_call_is_that_calls_result(rt, name, arguments, told):
    result = result_of(rt, ToolCall(id="x", name=name, arguments=arguments), add)
    assert result.tool_is_error and told in result.content


def test_a_tools_error_is_its_result(rt):
    class OutOfStock(Exception):
        pass

    def order():
        raise OutOfStock("no tea")

    result = result_of(rt, call(order), order)
    assert (result.content, result.tool_is_error) == ("OutOfStock: no tea", True)


def test_calls_run_at_once_and_their_results_keep_their_order(rt):
    everyone = threading.Barrier(3, timeout=30)

    def plain(n: int):
        everyone.wait()
        time.sleep(0.02 * (2 - n))
        return n

    async def awaiting(n: int):
        await asyncio.to_thread(everyone.wait)
        return n

    agent, _ = scripted([[call(plain, n=0), call(plain, n=1), call(awaiting, n=2)], "done"], plain, awaiting)
    assert [result.content for result in results(rt.run(agent, "go"))] == ["0", "1", "2"]


def test_calls_with_one_id_each_get_their_own_result_and_key(rt):
    twin = ToolCall(id="same", name="key")
    agent, model = scripted([[twin, twin], twin, "done"], tool(lambda: current_step().key, name="key"))
    assert len({result.content for result in results(rt.run(agent, "go"))}) == 3
    assert len({m.tool_call_id for m in model.requests[-1].messages if m.role == "tool"}) == 3


def test_a_tool_reaches_deps_and_the_store_and_the_model_is_not_shown_that(workspace):
    def remember(fact: str, ctx: SyncContext) -> str:
        ctx.store.put(("facts",), ctx.thread, fact)
        return ctx.deps

    async def recall(context: Context) -> str:
        return await context.store.get(("facts",), context.thread)

    agent, model = scripted([call(remember, fact="likes tea"), call(recall), "done"], remember, recall)
    with Runtime(workspace, deps="noted") as rt:
        assert [result.content for result in results(rt.run(agent, "go"))] == ["noted", "likes tea"]
    assert [list(spec.parameters["properties"]) for spec in model.requests[0].tools] == [[], ["fact"]]


def test_a_tool_is_retried_as_its_policy_says(rt):
    tries = []

    @tool(retry=Retry(3, delay=0, on=ConnectionError))
    def flaky():
        tries.append(current_step().key)
        raise ConnectionError("down")

    assert result_of(rt, call(flaky), flaky).content == "ConnectionError: down"
    assert len(tries) == 3 and len(set(tries)) == 1


async def slow(order: str) -> str:
    await asyncio.sleep(30)


def test_an_idempotent_tools_timeout_goes_to_the_model(rt):
    result = result_of(rt, call(slow, order="A1"), tool(slow, idempotent=True, timeout=0.01))
    assert result.tool_is_error and result.content.startswith("TimeoutError")


@pytest.mark.parametrize(
    ("outcome", "content", "failed"),
    [(Outcome.done("paid"), "paid", False), (Outcome.failed("declined"), "Failed: declined", True)],
)
def test_any_other_timeout_is_asked_about_and_the_model_hears_only_the_answer(rt, outcome, content, failed):
    agent, model = scripted([call(slow, order="A1"), "done"], tool(slow, timeout=0.01))
    (question,) = rt.run(agent, "go").questions
    assert (question.kind, question.tool, question.arguments) == ("unknown_outcome", "slow", {"order": "A1"})
    assert len(model.requests) == 1
    (result,) = results(rt.answer(question.id, outcome))
    assert (result.content, result.tool_is_error) == (content, failed)


def test_recover_settles_a_timeout_with_no_question(rt):
    found = tool(slow, timeout=0.01, recover=lambda key: Outcome.done(Address(street="Elm")))
    assert result_of(rt, call(slow, order="A1"), found).content == '{"street": "Elm"}'


def test_a_tool_can_say_that_it_does_not_know(rt):
    tries = []

    def pay(order: str) -> str:
        tries.append(order)
        if len(tries) < 3:
            raise OutcomeUnknown("the connection dropped")
        return "paid"

    run = rt.run(scripted([call(pay, order="A1"), "done"], pay)[0], "go")
    for count in (1, 2):
        assert len(tries) == count and "the connection dropped" in run.questions[0].prompt
        run = rt.answer(run.questions[0].id, Outcome.retry())
    assert results(run)[0].content == "paid"


def test_an_oversize_result_is_kept_whole_and_cut_for_the_model(rt):
    page = "start" + "x" * 10_000 + "end"
    agent, model = scripted([call("read"), "done"], tool(lambda: page, name="read"), max_result_chars=100)
    assert results(rt.run(agent, "go"))[0].content == page
    sent = model.requests[1].messages[-1].content
    assert sent.startswith("start") and sent.endswith("end") and "9,908 of 10,008" in sent and len(sent) < 200


def test_a_toolset_is_listed_only_once_a_run_needs_it(rt):
    class Remote:
        listed = 0

        async def list_tools(self):
            self.listed += 1
            schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
            return [Tool.from_schema(lambda arguments: arguments["n"] * 2, name="double", parameters=schema)]

    remote = Remote()
    agent, model = scripted([[call("double", n=2), call("double", n="x")], "done"], remote, add)
    assert not remote.listed
    good, bad = results(rt.run(agent, "go"))
    assert good.content == "4" and "n: 'x' is not of type 'integer'" in bad.content
    assert sent_tools(model.requests[0]) == ["add", "double"]


def takes_a_lock(lock: threading.Event): ...


@pytest.mark.parametrize(
    ("tools", "told"),
    [
        (lambda: [lambda: 1], r"tool\(fn, name=...\)"),
        (lambda: ["add"], "A tool is a function"),
        (lambda: add, "are a list"),
        (lambda: [takes_a_lock], "ctx.deps"),
        (lambda: [add, tool(add, approval=True)], "two different tools named 'add'"),
        (lambda: [tool(add, approval=lambda args: True)], "takes 'args'"),
        (lambda: [tool(add, retry=3)], "must be a Retry"),
        (lambda: [tool(add, timeout=0)], "above 0"),
    ],
)
def test_a_bad_tool_is_refused_when_the_agent_is_made(tools, told):
    with pytest.raises(GraphError, match=told):
        Agent("agent", ScriptedModel([]), tools=tools())


def test_storage_holds_no_copies_of_the_conversation(workspace):
    def read(page: int) -> str:
        return json.dumps(page).ljust(1024, "x")

    agent, _ = scripted([*(call(read, page=page) for page in range(200)), "done"], read)
    with Runtime(workspace) as rt:
        assert len(results(rt.run(agent, "go"))) == 200
    assert size_of(workspace) < 2_000_000


@pytest.mark.parametrize("error", [OutcomeUnknown("lost"), ExceptionGroup("all", [OutcomeUnknown("lost")])], ids=repr)
def test_a_retry_policy_does_not_repeat_an_unknown_outcome(rt, error):
    tries = []

    @tool(retry=Retry(3, delay=0))
    def pay() -> str:
        tries.append(1)
        raise error

    run = rt.run(scripted([call(pay), "done"], pay)[0], "go")
    assert ([question.kind for question in run.questions], tries) == (["unknown_outcome"], [1])


def test_an_unknown_outcome_that_recover_rules_out_is_an_ordinary_error(rt):
    tries = []

    @tool(recover=lambda key: Outcome.retry(), retry=Retry(2, delay=0))
    def pay() -> str:
        tries.append(1)
        raise OutcomeUnknown("The line is dead")

    (result,) = results(rt.run(scripted([call(pay), "done"], pay)[0], "go"))
    assert result.tool_is_error and "dead" in result.content and "did not take effect" in result.content
    assert len(tries) == 2


def test_a_toolset_may_list_functions(rt):
    def clock() -> str:
        return "noon"

    class Functions:
        async def list_tools(self):
            return [clock]

    assert results(rt.run(scripted([call(clock), "done"], Functions())[0], "go"))[0].content == "noon"


@pytest.mark.parametrize(
    ("field", "told"),
    [
        ({"type": "string", "pattern": r"^\p{L}+$"}, "ran"),
        ({"type": "string", "pattern": "^[0-9]+$"}, "does not match"),
        ({"type": "str"}, "names the type 'str'"),
        ({"$ref": "#/$defs/gone"}, "which is not in it"),
    ],
)
def test_no_schema_of_someone_elses_fails_the_run(rt, field, told):
    foreign = Tool.from_schema(lambda arguments: "ran", name="foreign", parameters={"properties": {"word": field}})
    assert told in results(rt.run(scripted([call(foreign, word="é"), "done"], foreign)[0], "go"))[0].content


async def pages():
    yield "one"


@pytest.mark.parametrize(
    ("make", "says"),
    [
        (lambda agent: tool(pages), "Return a list"),
        (lambda agent: tool(len, idempotent="no"), "True or False"),
        (lambda agent: tool(len, recover="ask"), "a function"),
        (lambda agent: tool(aproval=True)(len), "Did you mean 'approval'"),
        (lambda agent: tool(agent, approval=True), "as_tool"),
        (lambda agent: tool(agent.as_tool(), timeout=5), "takes no timeout"),
        (lambda agent: scripted([], handoffs=agent), r"handoffs=\[\.\.\.\]"),
    ],
)
def test_an_option_that_would_do_nothing_or_harm_is_refused(make, says):
    with pytest.raises(GraphError, match=says):
        make(scripted([])[0])


@pytest.mark.parametrize("hint", [SyncContext | None, Annotated[SyncContext, "the run"], Context | SyncContext])
def test_a_context_that_is_optional_or_annotated_is_hidden_and_given(rt, hint):
    def where(run: hint = None) -> str:
        return run.thread

    assert tool(where).spec.parameters["properties"] == {}
    assert results(rt.run(scripted([call(where), "done"], where)[0], "go", thread="here"))[0].content == "here"


def test_a_default_may_be_in_the_annotation(rt):
    def page(number: int, size: Annotated[int, Field(default=20)]) -> int:
        return number * size

    assert tool(page).spec.parameters["required"] == ["number"]
    assert result_of(rt, call(page, number=2), page).content == "40"


@pytest.mark.parametrize("named", [lambda fixed: fixed, lambda fixed: functools.update_wrapper(fixed, add)])
def test_what_a_partial_fixed_stays_fixed_under_a_decorator(rt, named):
    fixed = named(functools.partial(add, b=10))
    logged = functools.wraps(fixed)(lambda **arguments: fixed(**arguments))
    assert list(tool(logged).spec.parameters["properties"]) == ["a"]
    assert result_of(rt, call("add", a=1), logged).content == "11"
    assert result_of(rt, call("add", a=1, b=2), logged).tool_is_error


def rows(fails):
    yield 1
    if fails:
        raise ValueError("the cursor broke")


async def async_rows(fails):
    for row in rows(fails):
        yield row


@pytest.mark.parametrize("source", [rows, async_rows])
def test_a_generator_that_a_tool_returns_is_read_as_part_of_the_call(rt, source):
    def plain(fails: bool):
        return source(fails)

    async def awaited(fails: bool):
        return source(fails)

    for query in (plain, awaited):
        assert result_of(rt, call(query, fails=False), query).content == "[1]"
        failed = result_of(rt, call(query, fails=True), query)
        assert (failed.content, failed.tool_is_error) == ("ValueError: the cursor broke", True)

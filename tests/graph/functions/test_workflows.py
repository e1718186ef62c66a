import asyncio
import inspect
from dataclasses import dataclass

import pytest
from pydantic import BaseModel

from perdure import Context, GraphError, InvalidInput, Limits, Retry, Runtime, step, workflow
from tests.support import chain, failure


class Receipt(BaseModel):
    order: str


@pytest.fixture
def made():
    return []


class TestWorkflow:
    def test_its_parameters_are_the_input_and_its_result_is_the_output(self, workspace):
        @dataclass
        class Line:
            cents: int

        @workflow
        async def checkout(order: str, lines: list[Line], ctx: Context, tags: list[str] = []) -> Receipt:  # noqa: B006
            lines.sort(key=lambda line: line.cents)
            tags.append("seen")
            await ctx.ask("Go on?")
            return Receipt(order=f"{order} {lines[0].cents} {tags}")

        with Runtime(workspace) as rt:
            run = rt.run(checkout, {"order": "A1", "lines": [{"cents": "5"}, Line(2)]})
        with Runtime(workspace, [checkout]) as rt:
            assert rt.answer(run.questions[0].id, "yes").output == Receipt(order="A1 2 ['seen']")

    def test_a_later_run_has_nothing_of_the_one_before(self, rt):
        @workflow
        def greet(output: str, mark: str = "."):
            return output + mark

        assert rt.run(greet, {"output": "a", "mark": "!"}, thread="t").output == "a!"
        assert rt.run(greet, {"output": "b"}, thread="t").output == "b."
        for given, why in (({}, "needs 'output'"), ("a", "takes a dict"), ({"output": "a", "marc": 1}, "'mark'")):
            with pytest.raises(InvalidInput, match=why):
                rt.run(greet, given, thread="t")

    def test_it_goes_wherever_a_graph_does(self, rt):
        @workflow
        def double(value: int) -> int:
            return 2 * value

        @workflow
        async def twice(value: int, ctx):
            return (await ctx.run(double, {"value": (await ctx.run(double, {"value": value})).output})).output

        node = twice.as_node(input=lambda state: {"value": 3}, output="value")
        assert rt.wait(rt.submit(chain(node), {}).id).state.value == 12

    def test_what_cannot_be_one_is_refused(self):
        def yields():
            yield

        for bad in (lambda *orders: None, yields, "name"):
            with pytest.raises(GraphError):
                workflow(bad)
        with pytest.raises(GraphError, match="'stop' or 'undo'"):
            workflow(on_failure="rollback")(lambda: None)


class TestStep:
    def test_a_call_is_made_once_however_its_arguments_are_named(self, rt, made):
        @step
        async def charge(order: str, cents: int, *, note: str = "") -> Receipt:
            made.append((order, cents, note))
            return Receipt(order=order)

        @step
        def mail(order):
            made.append(order)

        @workflow
        async def checkout(ctx):
            receipt = await (charge("A1", 5, note="n") if made else charge(cents=5, order="A1", note="n"))
            await mail.aio(receipt.order)
            await ctx.ask("Go on?")

        assert rt.answer(rt.run(checkout, {}).questions[0].id, "yes").status == "completed"
        assert made == [("A1", 5, "n"), "A1"]
        assert inspect.iscoroutinefunction(charge) and not inspect.iscoroutinefunction(mail)
        assert list(inspect.signature(charge).parameters) == ["order", "cents", "note"]

    def test_in_plain_code_as_a_method_and_inside_another_step(self, rt, made):
        class Bank:
            @step
            def pay(self, cents):
                made.append(cents)
                return cents

            @step
            async def pay_later(self, cents):
                return self.pay(cents)

        @workflow
        def checkout(ctx):
            total = bank.pay(1) + asyncio.run(bank.pay_later(2)) + ctx.step("three", bank.pay, 3)
            ctx.ask("Go on?")
            return total

        bank = Bank()
        run = rt.answer(rt.run(checkout, {}).questions[0].id, "yes")
        assert (run.output, made) == (6, [1, 2, 3])
        assert [event.name for event in rt.events(run.id) if event.kind == "step"][::2] == ["pay", "pay_later", "three"]
        assert (bank.pay(4), asyncio.run(bank.pay.aio(5)), asyncio.run(bank.pay_later(6))) == (4, 5, 6)

    def test_its_options_hold_when_it_is_given_to_ctx_step(self, rt, made):
        @step(retry=Retry(attempts=2, delay=0))
        def flaky():
            made.append(1)
            return 1 / (len(made) - 1)

        assert rt.run(chain(lambda state, ctx: {"value": ctx.step("flaky", flaky)}), {}).state.value == 1

    def test_a_call_that_would_be_lost_or_would_block_fails_the_run(self, rt, made):
        plain = step(name="plain")(lambda: made.append(1))

        @step
        async def later():
            made.append(1)

        @workflow
        async def blocks():
            plain()

        assert "plain.aio(" in failure(rt.run, blocks, {}).run.error
        assert "not awaited" in failure(rt.run, workflow(name="forgets")(lambda: len([later()])), {}).run.error
        assert made == []


class TestPatched:
    @staticmethod
    def version(number, made):
        note = step(name="note")(lambda word: made.append(word))

        @workflow(name="checkout")
        async def checkout(ctx):
            await ctx.wait_for("start")
            if number == 3 or (number == 2 and await ctx.patched("check")):
                await note.aio("check")
            await note.aio("charge")
            await ctx.wait_for("end")
            await ctx.wait_for("really")

        return checkout

    def test_only_a_task_that_went_past_it_skips_the_new_step(self, workspace, made):
        with Runtime(workspace) as rt:
            for thread in ("past", "before"):
                rt.run(self.version(1, made), {}, thread=thread)
            rt.signal("past", "start")
        with Runtime(workspace, [self.version(2, made)]) as rt:
            rt.signal("past", "end")
            assert (rt.signal("past", "really").status, made) == ("completed", ["charge"])
            rt.signal("before", "start")
            rt.signal("before", "end")
        with Runtime(workspace, [self.version(3, made)]) as rt:
            assert (rt.signal("before", "really").status, made) == ("completed", ["charge", "check", "charge"])


class TestContinueAsNew:
    def test_each_round_is_a_new_task_with_its_own_count_of_steps(self, rt, made):
        add = step(name="add")(lambda amount: made.append(amount))

        @workflow
        def tally(ctx, total: int = 0) -> int:
            try:
                if (amount := ctx.wait_for("amount")) is None:
                    return total
                add(amount)
                ctx.continue_as_new({"total": total + amount})
            finally:
                add(0)

        for _ in range(4):
            rt.signal("t", "amount", 1)
        rt.run(tally, {}, thread="t", limits=Limits(steps=2))
        for _ in range(4):
            rt.signal("t", "amount", 1)
        run = rt.signal("t", "amount")
        assert (run.output, run.usage.steps, sum(made), len(rt.runs())) == (8, 9, 8, 1)

    def test_a_graph_cannot(self, rt):
        assert "@workflow" in failure(rt.run, chain(lambda state, ctx: ctx.continue_as_new({})), {}).run.error


class Doubling:
    """A decorator that hands on attributes, as those of wrapt do."""

    def __init__(self, fn):
        self.fn = fn

    def __call__(self, number):
        return self.fn(2 * number)

    def __getattr__(self, name):
        return getattr(self.fn, name)


@Doubling
@step
def plain_echo(number: int) -> int:
    return number


@Doubling
@step
async def async_echo(number: int) -> int:
    return number


def local_echoes():
    @Doubling
    @step
    def inner(number: int) -> int:
        return number

    @Doubling
    @Doubling
    @step(name="twice")
    async def other(number: int) -> int:
        return number

    return {"once": inner, "twice": other}


def test_aio_goes_through_a_decorator_above_the_step(rt):
    local = local_echoes()

    @workflow
    async def echoes(ctx):
        numbers = [await plain_echo.aio(1), await async_echo.aio(2), *[await each.aio(3) for each in local.values()]]
        await ctx.ask("Go on?")
        return numbers

    run = rt.answer(rt.run(echoes, {}).questions[0].id, "Yes")
    steps = [each.name for each in rt.events(run.id) if each.kind == "step" and each.status == "completed"]
    assert (run.output, steps) == ([2, 4, 6, 12], ["plain_echo", "async_echo", "inner", "twice"])

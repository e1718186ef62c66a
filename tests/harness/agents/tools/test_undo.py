"""Tools with `undo=`, and steps and workflows as tools."""

from dataclasses import dataclass
from datetime import date

import pytest

from perdure import START, Agent, Approve, Graph, GraphError, Outcome, Retry, RunFailed, Runtime, step, tool, workflow
from perdure.testing import ScriptedModel, call


@dataclass
class Booking:
    room: str
    day: date


DAY = date(2030, 1, 2)
BOOK = call("book", room="12", day="2030-01-02")


@tool(approval=True)
def pay() -> None: ...


def booking(log, **options):
    def release(room, day, result, ctx):
        log.append((room, day, result, ctx.deps))

    @tool(undo=release, **options)
    def book(room: str, day: date) -> Booking:
        if room == "13":
            raise ValueError("unlucky")
        return Booking(room, day)

    return book


def agent_with(*tools, replies=(BOOK,), name="desk"):
    return Agent(name, ScriptedModel([*replies, call(pay), "Done."]), tools=[*tools, pay])


def through_a_handoff(book):
    return Agent("front", ScriptedModel([call("transfer_to_desk")]), handoffs=[agent_with(book)])


def through_a_sub_agent(book):
    return Agent("front", ScriptedModel([call("desk", task="Book")]), tools=[agent_with(book)])


@pytest.mark.parametrize("build", [agent_with, through_a_handoff, through_a_sub_agent])
def test_another_runtime_undoes_a_call_with_typed_arguments_and_result(tmp_path, build):
    first, second = [], []
    with Runtime(tmp_path) as rt:
        run = rt.run(build(booking(first)), "Book")
    with Runtime(tmp_path, [build(booking(second))], deps="hotel") as rt:
        assert rt.cancel(run.id, undo=True).undone == ["book"]
    assert (first, second) == ([], [("12", DAY, Booking("12", DAY), "hotel")])


def test_the_undo_gets_what_an_approver_edited_and_the_model_still_reads_text(tmp_path):
    agent = agent_with(booking(log := [], approval=True))
    with Runtime(tmp_path) as rt:
        run = rt.answer(rt.run(agent, "Book").questions[0].id, Approve({"room": "7", "day": "2030-01-02"}))
        assert run.state.messages[2].content == '{"room": "7", "day": "2030-01-02"}'
        rt.cancel(run.id, undo=True)
    assert log == [("7", DAY, Booking("7", DAY), None)]


@pytest.mark.parametrize("by", ["on_failure", "ctx.undo"])
def test_a_workflow_undoes_the_tools_of_its_agent_and_of_a_tool_node(tmp_path, by):
    book = booking(log := [])
    agent, graph = Agent("desk", ScriptedModel([BOOK, "Booked."]), tools=[book]), Graph("node", Booking)
    graph.add_node("book", book.as_node())
    graph.add_edge(START, "book")

    @workflow(on_failure="undo" if by == "on_failure" else "stop")
    async def trip(ctx):
        await ctx.run(agent, "Book")
        await ctx.run(graph, {"room": "8", "day": DAY})
        if by == "ctx.undo":
            await ctx.undo()
        raise LookupError("no flight")

    with Runtime(tmp_path) as rt, pytest.raises(RunFailed, match="no flight"):
        rt.run(trip, {})
    assert [result for _, _, result, _ in log] == [Booking("8", DAY), Booking("12", DAY)]


def test_a_call_whose_error_the_model_was_told_is_asked_about(tmp_path):
    agent = agent_with(booking(log := []), replies=[call("book", room="13", day="2030-01-02")])
    with Runtime(tmp_path) as rt:
        [question] = rt.cancel(rt.run(agent, "Book").id, undo=True).questions
        assert (question.kind, question.tool, log) == ("unknown_outcome", "book", [])
        assert rt.answer(question.id, Outcome.done({"room": "13", "day": "2030-01-02"})).status == "cancelled"
    assert log == [("13", DAY, Booking("13", DAY), None)]


@pytest.mark.parametrize("wrap", [lambda fn: fn, tool, tool(name="book", timeout=60)])
def test_a_step_keeps_its_options_as_a_tool(tmp_path, wrap):
    log = []

    @step(undo=lambda result: log.append(result), retry=Retry(2, delay=0, on=KeyError))
    def book(room: str, day: date) -> Booking:
        log.append(room)
        if len(log) == 1:
            raise KeyError(room)
        return Booking(room, day)

    with Runtime(tmp_path) as rt:
        rt.cancel(rt.run(agent_with(wrap(book)), "Book").id, undo=True)
    assert log == ["12", "12", Booking("12", DAY)]


class Hotel:
    def __init__(self):
        self.released = []

    def release(self, room):
        self.released.append(room)

    @tool(undo=release)
    def book(self, room: str, day: date) -> None: ...

    @step(undo=release)
    def hold(self, room: str, day: date) -> None: ...

    async def list_tools(self):
        return [self.book]


@pytest.mark.parametrize("source", [lambda it: it.book, lambda it: tool(it.hold, name="book"), lambda it: it])
def test_the_undo_of_a_method_gets_its_own_object(tmp_path, source):
    with Runtime(tmp_path) as rt:
        run = rt.run(agent_with(source(Hotel())), "Book")
    ours, other = Hotel(), Hotel()
    agents = [agent_with(source(ours)), agent_with(source(other), name="other")]
    with Runtime(tmp_path, agents) as rt:
        rt.cancel(run.id, undo=True)
    assert (ours.released, other.released) == (["12"], [])


def test_an_undo_that_takes_an_unknown_name_is_refused():
    with pytest.raises(GraphError, match="takes `rom`"):
        tool(lambda room: None, name="book", undo=lambda rom: None)


def desk_with_workflow(log, broken, **options):
    @step(undo=lambda: log.append("-charge"))
    def charge():
        log.append("charge")

    @step(idempotent=True)
    def confirm():
        if "step" in broken:
            raise ConnectionError("down")

    @workflow(**options)
    def book(room: str, day: date, ctx) -> Booking:
        """Book a room.

        Args:
            room: Its number.
        """
        charge()
        confirm()
        if "code" in broken:
            raise ValueError("full")
        return Booking(ctx.ask(f"Room {room}?") if "ask" in broken else room, day)

    model = ScriptedModel([BOOK, lambda request: request.messages[-1].content])
    return Agent("desk", model, tools=[book]), model


def test_a_workflow_is_a_tool_that_takes_steps_and_asks(tmp_path):
    agent, model = desk_with_workflow(log := [], {"ask"})
    with Runtime(tmp_path) as rt:
        [question] = rt.run(agent, "Book").questions
    with Runtime(tmp_path, [agent]) as rt:
        assert rt.check() == []
        assert rt.answer(question.id, "9").output == '{"room": "9", "day": "2030-01-02"}'
    [spec] = model.requests[0].tools
    assert (spec.description, list(spec.parameters["properties"]), log) == ("Book a room.", ["room", "day"], ["charge"])


def test_the_model_is_told_what_stands_of_a_workflow_that_failed(tmp_path):
    with Runtime(tmp_path) as rt:
        told = rt.run(desk_with_workflow([], {"code"})[0], "Book").output
        assert "ValueError: full" in told and "book called charge(), which completed" in told
        told = rt.run(desk_with_workflow([], {"step"}, on_failure="undo")[0], "Book").output
        assert "down" in told and "undone: charge." in told and "called charge" not in told


def test_a_workflow_that_an_outage_stopped_half_way_is_resumed_and_not_started_again(tmp_path):
    agent, _ = desk_with_workflow(log := [], broken := {"step"})
    with Runtime(tmp_path) as rt:
        with pytest.raises(RunFailed, match="down") as failed:
            rt.run(agent, "Book")
        broken.clear()
        assert '"room": "12"' in rt.resume(failed.value.run.id).output and log == ["charge"]

"""What the commands print of a long run, and `record`."""

from pathlib import Path

from perdure import Agent, Runtime, workflow
from perdure.testing import ScriptedModel, call, replay
from tests.support import chain, says


def read(page: int) -> str:
    return "\n".join(f"line {line} of page {page}" for line in range(100))


def test_a_long_conversation_is_summarized_and_flags_give_more(cli):
    agent = Agent("reader", ScriptedModel([*(call(read, page=page) for page in range(40)), "The end."]), tools=[read])
    with Runtime(".perdure") as rt:
        rt.run(agent, "Read it all", thread="t")
    shown = cli("show", "t")
    assert len(shown.out.splitlines()) < 60 and "--all" in shown.err
    assert all(text in shown.out for text in ("Read it all", "[71 messages left out", "of page 39", "The end."))
    last = cli("show", "t", "--last", 2).out
    assert "line 50 of page 39" in last and "page 38" not in last
    everything = cli("show", "t", "--all")
    assert (everything.out.count("of page"), everything.err) == (4000, "")

    events = cli("events", "t", "--json").out.splitlines()
    assert cli("events", "t", "--json", "--last", 3).out.splitlines() == events[-3:]
    recent = cli("events", "t")
    assert len(recent.out.splitlines()) == 200 and f"{len(events) - 200} earlier events" in recent.err
    assert len(cli("events", "t", "--all").out.splitlines()) == len(events)
    assert [len(cli("checkpoints", "t", *flags).out.splitlines()) for flags in ([], ["--all"])] == [51, 84]

    assert "Recorded" in cli("record", "t", "tests/read.json").out
    assert replay("tests/read.json", agent).output == "The end."


def test_a_big_state_is_summarized_by_run_too_and_an_output_is_not(cli):
    Path("big.py").write_text(
        "from tests.support import chain\n"
        "from perdure import workflow\n"
        "graph = chain(lambda state: {'log': list(range(5000)), 'value': 'small'}, name='graph')\n"
        "count = workflow(name='count')(lambda: list(range(5000)))\n"
    )
    ran = cli("--app", "big.py", "run", "graph")
    assert len(ran.out.splitlines()) < 30 and "4999" in ran.out and '"small"' in ran.out and "--all" in ran.err
    assert len(cli("--app", "big.py", "run", "count", "--thread", "t").out.splitlines()) > 5000
    assert len(cli("show", "t").out.splitlines()) < 70


def test_show_tells_of_answers_awaited_signals_and_background_children(cli):
    @workflow
    async def host(ctx) -> None:
        await ctx.join(await ctx.start(chain(says("done"), name="errand"), {}))
        await ctx.approve("pay", {"cents": 5})
        await ctx.wait_for("packed")

    with Runtime(".perdure") as rt:
        run = rt.answer(rt.run(host, {}).questions[0].id, True, by="ada")
        [child] = rt.runs(graph="errand")
    lines = {line.split()[0]: line for line in cli("show", run.id).out.splitlines() if line}
    assert lines["signals"].endswith("waits for packed") and lines["background"].endswith(
        f"{child.id} errand completed"
    )
    assert "Allow pay(cents=5)?  approved" in lines["answers"] and lines["answers"].endswith("by ada")
    data = cli("show", run.id, "--json").json
    assert (data["waiting_for"], data["answers"][0]["by"], data["background"][0]["id"]) == (["packed"], "ada", child.id)

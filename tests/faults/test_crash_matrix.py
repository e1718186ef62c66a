"""`crash_matrix` finds each mistake that it is meant to find, and blames sound workflows for nothing."""

import asyncio
import itertools
import logging
import shutil
import socket
import subprocess
import tempfile
import threading
import uuid
from pathlib import Path

import pytest

from perdure import Agent, InvalidInput, Outcome, Retry, RunFailed, current_step
from perdure.testing import ScriptedModel, call, crash_matrix
from tests.support import chain, says, wired

pytestmark = pytest.mark.sqlite_only


def found(graph, **options):
    return crash_matrix(graph, {}, **{"deps": list, "effects": list, "check": False} | options).findings


def test_an_effect_outside_a_step_is_reported_with_its_node_its_crash_and_a_remedy():
    def charge(state, ctx):
        ctx.step("charge", ctx.deps.append, "charge")

    def notify(state, ctx):
        ctx.deps.append("email")

    with pytest.raises(AssertionError) as caught:
        crash_matrix(chain(charge, notify), {}, deps=list, effects=list)
    report = str(caught.value)
    assert "showed 1 problem" in report and "Move it into ctx.step" in report
    assert 'The effect "email" happens twice, and without a crash it happens once' in report
    assert "where:  node 'notify' of 'chain'\n" in report
    assert "before commit" in report and "node 'notify' completed" in report


@pytest.mark.parametrize("act", ["file", "process", "socket"])
def test_files_processes_and_sockets_are_noticed_with_no_observer(tmp_path, act):
    with socket.create_server(("127.0.0.1", 0), backlog=100) as server:
        do, said = {
            "file": (lambda: (tmp_path / "out").write_text("x"), f"writes to {tmp_path / 'out'}"),
            "process": (lambda: subprocess.run(["true"]), "runs true"),
            "socket": (lambda: socket.create_connection(server.getsockname()).close(), "connects to 127.0.0.1"),
        }[act]

        def bare(state):
            do()

        [finding] = found(chain(bare), commits=[2])
        assert said in finding.message and __file__ in finding.message and finding.nodes == ["node 'bare' of 'chain'"]
        assert found(chain(bare), repeatable=["bare"], commits=[2]) == []
        in_a_step = chain(lambda state, ctx: ctx.step("do", lambda: do() and None, idempotent=True))
        assert found(in_a_step, commits=[2]) == []


def test_reading_logging_and_scratch_files_are_no_effects(tmp_path):
    def node(state):
        handler = logging.FileHandler(tmp_path / "log")
        with tempfile.TemporaryFile(), open(__file__):
            handler.close()

    assert found(chain(node)) == []


def test_a_folder_that_is_removed_is_known_by_its_path(tmp_path):
    def scratch(state):
        folder = Path(tempfile.mkdtemp(dir=tmp_path))
        (folder / "draft").touch()
        shutil.rmtree(folder)

    assert found(chain(scratch)) == []
    [finding] = found(chain(lambda state: shutil.rmtree(tmp_path / "out", ignore_errors=True)))
    assert f"removes {tmp_path / 'out'} again" in finding.message


def test_an_effect_before_a_question_repeats_with_no_crash(tmp_path):
    def node(state, ctx):
        (tmp_path / "out").write_text("x")
        ctx.ask("Go on?")

    [finding] = found(chain(node), answers={"Go": "yes"}, commits=[1])
    assert finding.crashes == [] and "none is needed" in str(finding)


def test_the_node_to_blame_is_found_in_a_child_and_beside_other_branches():
    def leak(state, ctx):
        ctx.deps.append("leak")

    child = wired("START>fine START>leak", name="child", leak=leak)
    [finding] = found(chain(lambda state, ctx: ctx.run(child, {}) and None))
    assert "node 'leak' of 'child'" in finding.nodes


def test_a_step_that_only_claims_to_be_idempotent_is_named():
    [finding] = found(chain(lambda state, ctx: ctx.step("pay", ctx.deps.append, 5, idempotent=True)))
    assert "happens twice" in finding.message and "step 'pay', that step is not idempotent" in finding.remedy


def test_a_recover_function_that_is_wrong_is_caught_and_one_that_is_right_is_not():
    def node(state, ctx, looks):
        def recover(key):
            return Outcome.done("paid") if looks and key in ctx.deps else Outcome.retry()

        return {"value": ctx.step("pay", lambda: ctx.deps.append(current_step().key) or "paid", recover=recover)}

    assert found(chain(lambda state, ctx: node(state, ctx, True))) == []
    [finding] = found(chain(lambda state, ctx: node(state, ctx, False)), effects=None)
    assert finding.message == "Step 'pay' is not idempotent, and is called again."


@pytest.mark.parametrize(
    ("node", "kind", "message"),
    [
        (lambda ctx, n: ctx.step("pay", str, n) and None, "failure", "ReplayMismatch"),
        (lambda ctx, n: ctx.step(f"pay {n}", str, 1) and None, "failure", "ReplayMismatch"),
        (lambda ctx, n: {"value": n}, "result", "state.value is 1, and not 0"),
        (lambda ctx, n: ctx.store.put(("counts",), f"visit {n}", 1) and None, "result", "store.counts/visit 1"),
        (lambda ctx, n: ctx.ask(f"Go on, {min(n, 2) // 2}?") and None, "question", "asked again"),
    ],
    ids=["arguments", "step name", "result", "store", "wording"],
)
def test_a_node_that_differs_when_it_runs_again_is_caught(node, kind, message):
    graph = chain(lambda state, ctx: node(ctx, next(ctx.deps)))
    [finding] = found(graph, deps=itertools.count, effects=None, answers={"Go on": "yes"})
    assert finding.kind == kind and message in finding.message and finding.nodes == ["node 'node0' of 'chain'"]


def test_a_step_cut_short_is_settled_by_what_it_really_did():
    async def pay(bank, cents):
        await asyncio.sleep(0.001)
        bank.append(cents)
        if cents > 10:
            raise ValueError("declined")
        if len(bank) < 3:
            raise ConnectionError
        return (b"receipt", cents)

    async def node(state, ctx):
        try:
            await ctx.step("pay", pay, ctx.deps, 99)
        except ValueError:
            return {"value": await ctx.step("pay", pay, ctx.deps, 5, retry=Retry(delay=3600, on=ConnectionError))}

    assert found(chain(node)) == []


def test_an_unknown_outcome_that_no_crash_caused_is_the_tests_to_answer():
    def pay(bank):
        bank.append("paid")
        raise TimeoutError

    graph = chain(lambda state, ctx: {"value": ctx.step("pay", pay, ctx.deps)}, retry=Retry(delay=0))
    assert found(graph, answers=lambda question: Outcome.done("receipt")) == []
    with pytest.raises(InvalidInput, match="Pass a function of the question"):
        found(graph)


def test_times_ids_timers_and_signals_come_out_the_same():
    async def node(state, ctx):
        began, token = await ctx.now(), await ctx.uuid()
        await ctx.sleep(86400)
        await ctx.step("send", lambda: ctx.deps.append([str(token), current_step().key, ctx.run_id]))
        return {"value": [began, await ctx.now(), token, token.hex, await ctx.wait_for("go")]}

    assert found(chain(node), signals={"go": 7}) == []


def test_an_id_that_is_not_recorded_shows_as_two():
    def node(state, ctx):
        token = str(uuid.uuid4())
        ctx.step("send", lambda: ctx.deps.append(token), call_id="once")
        return {"value": token}

    assert {finding.kind for finding in found(chain(node))} == {"effect"}


def test_a_repeat_shows_in_a_fake_that_files_its_rows_under_new_ids():
    graph = chain(lambda state, ctx: ctx.deps.update({uuid.uuid4(): "row"}))
    [finding] = found(graph, deps=dict, effects=dict)
    assert "effects.<id> (2) is 'row'" in finding.message


def test_items_under_random_ids_are_compared_in_any_order():
    def remember(state, ctx):
        for fact in "abcde":
            ctx.store.put(("facts",), str(ctx.uuid()), fact)

    assert found(chain(remember), commits=[3]) == []


def test_a_plain_object_is_compared_by_its_attributes():
    class Bank:
        def __init__(self):
            self.paid, self.lock, self.owner = [], threading.Lock(), self

    options = {"deps": Bank, "effects": lambda bank: bank}
    assert found(chain(lambda state, ctx: ctx.step("pay", ctx.deps.paid.append, 5)), **options) == []
    [finding] = found(chain(lambda state, ctx: ctx.deps.paid.append(5)), **options)
    assert "effects.Bank.paid is [5, 5], and not [5]" in finding.message


def test_it_works_where_a_loop_runs_with_async_fakes_and_leaves_nothing_open():
    closed, threads = [], set(threading.enumerate())

    async def sent():
        yield (fake := [])
        closed.append(fake)

    async def send(text: str, ctx) -> str:
        ctx.deps.append(text)
        return "sent"

    async def test():
        agent = Agent("mailer", ScriptedModel([call("send", text="hi"), "Done."]), tools=[send])
        return crash_matrix(agent, "Say hi.", deps=sent, effects=list, commits=[3, 4])

    assert len(asyncio.run(test()).crashes) == 4 and closed == [["hi"]] * 6
    assert [thread for thread in set(threading.enumerate()) - threads if thread.join(5) or thread.is_alive()] == []


def test_a_test_that_cannot_judge_says_why():
    shared = []
    with pytest.raises(InvalidInput, match=r"Two runs with no crash differ.*Make the fakes anew"):
        found(chain(lambda state, ctx: ctx.step("pay", ctx.deps.append, 1)), deps=lambda: shared)
    with pytest.raises(InvalidInput, match="pass a function that makes them"):
        found(chain(lambda state: None), deps=shared)
    with pytest.raises(InvalidInput, match="asks 'Why\\?', and has no answer"):
        found(chain(lambda state, ctx: ctx.ask("Why?")))
    with pytest.raises(InvalidInput, match="a signal that never comes"):
        found(chain(lambda state, ctx: ctx.wait_for("go")))
    with pytest.raises(InvalidInput, match="names none of them"):
        found(chain(lambda state: None), commits=[99])
    with pytest.raises(RunFailed, match="ZeroDivisionError"):
        found(chain(lambda state: 1 / 0))


@pytest.mark.parametrize(
    "effects",
    [lambda world: world.sort(), lambda world: world.copy, lambda world: object(), lambda world: list, ["paid"]],
    ids=["no return", "a method", "a bare object", "a class", "no function"],
)
def test_effects_that_say_nothing_are_refused(effects):
    with pytest.raises(InvalidInput, match=r"^effects "):
        found(chain(lambda state, ctx: ctx.deps.append("email")), effects=effects)


def test_that_nothing_was_done_is_an_effect_to_compare():
    assert found(chain(lambda state: None)) == []


def test_labels_and_context_reach_every_trial():
    seen = set()

    async def greet(state, ctx):
        await ctx.wait_for("go")
        seen.add((ctx.labels["tenant"], ctx.context["language"]))

    assert found(chain(greet), signals={"go": 1}, labels={"tenant": "acme"}, context={"language": "fr"}) == []
    assert seen == {("acme", "fr")}


def test_a_commit_is_not_passed_over_when_its_number_varies_between_trials():
    trials, longer = itertools.count(), range(0)

    async def node(state, ctx):
        if ctx.deps["trial"] in longer:
            await ctx.now()  # one more commit, as a slow thread may cause
        ctx.deps["done"].append("receipt")

    options = {"deps": lambda: {"trial": next(trials), "done": []}, "effects": lambda deps: deps["done"]}
    steady = crash_matrix(chain(node), {}, check=False, **options)
    # The last commit comes one later in its own trials, and is back in its place by the trials of the next number.
    trials, longer = itertools.count(), range(2, 2 + len(steady.crashes))
    assert [finding.message for finding in found(chain(node), **options)] == [steady.findings[0].message]


def test_a_background_child_is_answered_and_woken_though_nothing_joins_it_and_a_join_outlasts_a_crash(caplog):
    async def errand(state, ctx):
        await ctx.sleep(60)
        await ctx.step("buy", ctx.deps.append, await ctx.ask("Buy what?"))

    slow, quick, seen = chain(errand, name="errand"), chain(says("quick"), name="quick"), []

    async def start(state, ctx):
        await ctx.start(slow, {})
        return {"value": (await ctx.join(await ctx.start(quick, {}))).state.log}

    options = {"answers": {"Buy": "tea"}, "effects": lambda bought: seen.append(bought) or bought}
    assert found(chain(start), commits=[4, 8, 12, 19], **options) == [] and not caplog.records
    assert seen == [["tea"]] * 10


def test_a_mistake_in_a_background_child_is_found():
    child = chain(lambda state, ctx: {"value": next(ctx.deps)}, name="child")
    [finding] = found(chain(lambda state, ctx: ctx.start(child, {}) and None), deps=itertools.count, effects=None)
    assert "background" in finding.message and "node 'node0' of 'child'" in finding.nodes

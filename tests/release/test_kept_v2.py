"""Opens what was written in format 2, by the public API alone.

ONCE FORMAT 2 IS RELEASED, EVERY LATER VERSION MUST PASS THESE TESTS AS THEY ARE. A failure here means that users would
lose work by upgrading: add a migration or keep the old reader (docs/formats.md), and change neither this file nor
anything in `v2`.
"""

import lzma
from datetime import timedelta
from pathlib import Path

import pytest

from perdure import Outcome, ThreadBusy
from perdure.toolsets import Plan

from . import test_kept_v1
from .keep import unpack
from .v1.program import HOUR, VALUES, WRITTEN, effects
from .v2 import program
from .v2.program import ACME, FRENCH, GLOBEX, TOKEN, answer, last

KEPT = Path(program.__file__).parent
UNBOOKED = [f"unbook {what} after {what} done" for what in ("hotel", "train", "flight")]
STORED_NOTICES = {("asked", "labelled"), ("expired", "deadline"), ("failed", "held")}


@pytest.fixture
def files(workspace):
    unpack("v2", workspace)
    return workspace


@pytest.fixture(params=[pytest.param("sqlite", marks=pytest.mark.sqlite_only), "postgres"])
def kept(request, workspace):
    """Opens a Runtime on a fresh copy."""
    effects.clear()
    if request.param == "sqlite":
        request.getfixturevalue("files")
        return lambda **options: program.runtime(workspace, **options)
    request.getfixturevalue("pgvector")
    server = request.getfixturevalue("postgres")
    server.sql("DROP SCHEMA IF EXISTS kept CASCADE")
    server.sql(lzma.decompress((KEPT / "postgres.sql.xz").read_bytes()).decode())
    server.sql("DELETE FROM kept.owners")  # a new server takes nobody for dead until it has been up for a whole lease
    return lambda **options: program.runtime(workspace, server.url(schema="kept"), **options)


def asked(rt, thread):
    return [(question.kind, question.tool or question.prompt) for question in last(rt, thread).questions]


def said(run):
    return [message.content for message in run.state.messages]


def new_effects():
    new, effects[:] = list(effects), []
    return new


def test_everything_reads_back(kept):
    with kept() as rt:
        assert rt.verify() == []
        hourly, restored = rt.schedules()
        statuses = {run.thread: run.status for run in rt.runs(children=False)}  # of each thread's first run
        assert {thread: status for thread, status in statuses.items() if status != "waiting"} == {
            **dict.fromkeys(["pruned", "joined", "settled", "hold", "reopened", "organised"], "completed"),
            **dict.fromkeys(["undone", "returned", "cancelled", "dropped"], "cancelled"),
            **dict.fromkeys(["mismatch", "held"], "failed"),
            **dict.fromkeys(["queued", "delayed"], "pending"),
            **dict.fromkeys(["poison", "killed in an undo"], "running"),
        }
        assert len(statuses) == 42

        assert (hourly.cron, hourly.tz, hourly.input) == ("0 * * * *", "Europe/Paris", {"name": "tick"})
        assert (hourly.labels, hourly.context, hourly.skipped, restored.cron) == (ACME, FRENCH, 1, "@yearly")
        assert (hourly.last_at, hourly.next_at) == (WRITTEN, WRITTEN + timedelta(hours=1))
        assert [run.thread for run in rt.runs(labels=ACME)] == ["queued", "labelled", hourly.last_run_id]
        assert last(rt, "labelled").context == FRENCH
        assert rt.count_questions(labels=ACME, text="medlar") == 2
        assert last(rt, "delayed").wake_at == WRITTEN + timedelta(hours=1)
        assert last(rt, "deadline").questions[0].expires_at == WRITTEN + timedelta(hours=24, seconds=2)
        assert (last(rt, "pruned").output, len(rt.checkpoints("pruned"))) == (5, 1)

        assert [len(last(rt, thread).undone) for thread in ("undone", "killed in an undo", "afresh")] == [3, 2, 1]
        assert [(late.step, late.value) for late in last(rt, "abandoned").late_outcomes] == [("post", "post done")]
        assert [(late.step, late.value) for late in last(rt, "cancelled").late_outcomes] == [("fax", "fax done")]
        behind, held = rt.runs(thread="held")
        assert (held.error, held.holds) == ("ConnectionError: no route for ***", "unknown_outcome")
        assert "in transfer" in held.traceback and TOKEN not in held.traceback
        assert ([doubt.step for doubt in held.unknown_outcomes], behind.held_by) == (["fail_once"], held.id)

        joining = last(rt, "joining")
        assert (joining.usage.input_tokens, joining.usage.cost_usd) == (17, 4.25)
        assert asked(rt, "joining") == [("ask", "What is known?")]
        assert len(rt.history.get_session_tree(joining.id).children) == 18
        assert [(each.value, each.by) for each in last(rt, "unpatched").answers] == [("yes", "Ada")]

        assert said(last(rt, "reopened")) == ["Hello", "Noted.", "One more thing", "Noted."]
        settled = last(rt, "settled")
        calls = rt.model_calls(settled.id)
        assert {call.request.instructions for call in calls} == {"Serve settled."}
        assert [[m.content for m in call.request.messages] for call in calls] == [said(settled)[:n] for n in (1, 4, 6)]
        assert [call.reply.message.content for call in calls] == ["", "Noted.", "Paid."]
        plan = Plan.read(last(rt, "organised").state.messages)
        assert (plan.goal, [step.status for step in plan.steps]) == ("Make jam", ["done", "todo"])
        assert rt.store.get(("offers",), "spring") == 10
        assert rt.store.get(("memories",), "pet") == {"text": "Has a dog"}
        assert test_kept_v1.exactly(rt.store.get(("odd",), "values"), VALUES)

        # The deleted thread still counts for its tenant. The erased one counts for none.
        costs = {line.key: line.cost_usd for line in rt.history.cost_by("label:tenant")}
        assert (costs.keys(), costs["globex"], costs["acme"]) == ({"globex", "acme", None}, 4.5, 1)
        assert {line.key: line.cost_usd for line in rt.history.cost_by("agent")}["greeter"] == 1
        assert rt.history.search_sessions("medlar", labels=ACME).total == 2
        assert rt.history.list_sessions(thread_id="deleted").total == 0
        assert rt.history.get_session(last(rt, "dropped").id).status == "interrupted"
        assert [task.title for task in rt.history.list_agent_team_tasks("kitchen")] == ["Wash \x00 up"]
    assert effects == []


def finish_what_was_in_the_mail(rt):
    recovered = {run.thread: run for run in rt.recover()}
    assert {thread: run.status for thread, run in recovered.items()} == {
        **dict.fromkeys(["patched", "signalled", "killed in an undo", "queued", "rung"], "waiting"),
        **dict.fromkeys(["delayed", "poison"], "completed"),
        "orphaned join": "failed",
        "undo requested": "cancelled",
    }
    assert sorted(new_effects()) == sorted(["render", "reply", *UNBOOKED])  # `render` is idempotent
    assert [item.key for item in rt.store.search(("keys",))] == [recovered["poison"].output]
    assert recovered["delayed"].output == 6
    assert rt.cancel(recovered["orphaned join"].id).status == "cancelled"
    assert answer(rt, "signalled", "yes").output == ["paid", "by card", "yes"]

    again = rt.submit(program.greet, {"name": "Bo"}, thread="queued", labels=ACME, context=FRENCH, key="order-7")
    assert again.id == recovered["queued"].id
    assert answer(rt, "queued", "this").output == ["Bo", ACME, FRENCH, None, "this"]


def finish_the_undos(rt):
    assert rt.cancel(last(rt, "standing").id, undo=True).undone == ["book"] * 3
    assert new_effects() == UNBOOKED
    assert answer(rt, "undo in doubt", Outcome.done("car found")).status == "cancelled"
    assert new_effects() == ["unbook car after car found", *UNBOOKED]
    assert asked(rt, "killed in an undo") == [("unknown_outcome", "undo book")]
    assert answer(rt, "killed in an undo", Outcome.done()).undone == ["book"] * 4
    assert new_effects() == ["unbook flight after flight done"]
    assert rt.cancel(last(rt, "earlier node").id, undo=True).undone == ["book"]
    assert answer(rt, "afresh", "aisle").output == ["seat done", "aisle"]
    assert new_effects() == ["unbook table after table done"]


def finish_the_waits(rt):
    assert rt.signal("rounds", "amount", 0).output == 12
    assert answer(rt, "retried", "yes").output == ["failed", "label done", "dispatch done", "yes"]
    assert answer(rt, "changed objects", "yes").output == [True, "pack done", ["fig"], ["packed"], {}, (1, WRITTEN), 2]
    assert answer(rt, "race", "yes").output == ["cancelled", "by phone", "yes"]
    assert answer(rt, "deadline", "me").output == ["nobody", "me"]
    assert answer(rt, "late", "yes").output == ["fax done", "yes"]
    assert [late.value for late in answer(rt, "abandoned", "no").late_outcomes] == ["post done"]
    for thread, name, value in [
        ("race", "paid", "too late"),
        ("returned", "cancelled", "by phone"),
        ("early", "paid", "in advance"),
    ]:
        rt.run(program.race, {}, thread=thread)
        assert answer(rt, thread, "yes").output == [name, value, "yes"]
    assert last(rt, "early").labels == ACME

    assert answer(rt, "patched", "no").output == ["screen done", "charge done", "yes", "no"]
    assert answer(rt, "unpatched", "no").output == ["charge done", "yes", "no"]
    rt.resume(last(rt, "mismatch").id)
    assert answer(rt, "mismatch", "no").output == ["charge done", "yes", "no"]

    rt.signal("restored", "amount", 3)
    assert asked(rt, "restored") == [("unknown_outcome", "do")]
    answer(rt, "restored", Outcome.done("banked"))
    assert rt.signal("restored", "amount", 0).output == 3
    assert new_effects() == []


def finish_the_failures(rt):
    assert answer(rt, "redone", "yes").output == ["charge done", "pack done", "yes"]
    assert answer(rt, "corrected", 2).output == [3, 1, 2]
    assert rt.store.get(("stats",), "visits") == 1
    for _ in ("charge", "pack"):
        answer(rt, "cleaned up", Outcome.done())
    assert answer(rt, "cleaned up", "yes").output == ["charge done", "pack done", "yes"]
    assert new_effects() == ["P1"]

    behind, held = rt.runs(thread="held")
    with pytest.raises(ThreadBusy):
        rt.run(program.transfer, {}, thread="held")
    [doubt] = rt.resume(held.id).questions
    assert (rt.answer(doubt.id, Outcome.done("found")).output, new_effects()) == (["debit done", "found"], [])
    assert (rt.wait(behind.id).status, new_effects()) == ("completed", ["debit", "wire"])


def finish_the_users_runs(rt):
    tick = rt.get(rt.schedules()[0].last_run_id)
    assert answer(rt, tick.thread, "that").output == ["tick", ACME, FRENCH, WRITTEN - timedelta(hours=1), "that"]
    labelled = answer(rt, "labelled", "this")
    assert (labelled.output, labelled.usage.cost_usd) == (["Ada", ACME, FRENCH, None, "this"], 0.5)
    answer(rt, "joining", "much")
    joined = rt.wait(last(rt, "joining").id)
    assert (joined.output, joined.usage.cost_usd, joined.labels) == ([272, "read done", "much"], 4.25, GLOBEX)
    assert new_effects() == []


def finish_the_agents(rt):
    rt.submit(program.clerk, "Any news?", thread="rung", on_busy="steer", key="message-1")  # it has been sent already
    for thread in ("detached", "rung"):
        run = answer(rt, thread, True)
        assert (run.output, said(run).count("Any news?"), new_effects()) == ("Paid.", 1, ["pay back", "reply"])
    assert run.limits.steps == 50
    run = answer(rt, "unread", Outcome.done("found"))
    assert (said(run), new_effects()) == (["Refund it all", "", "found", "Any news?", "Noted."], ["reply"])

    [approval] = rt.questions(thread="organised")
    rt.answer(approval.id, True)
    assert rt.wait(approval.run_id).output == "Paid."
    run = rt.run(program.clerk, "Is it done?", thread="organised")
    assert sum("Paid." in text for text in said(run)) == 1
    assert new_effects() == ["pay back", "reply", "reply"]


def test_every_run_goes_on_and_no_effect_is_repeated(kept):
    notices = []
    with kept(later=2 * HOUR, notify=notices.append) as rt:
        finish_what_was_in_the_mail(rt)
        finish_the_undos(rt)
        finish_the_waits(rt)
        finish_the_failures(rt)
        finish_the_users_runs(rt)
        finish_the_agents(rt)
        assert {run.status for run in rt.runs()} == {"completed", "cancelled"}

        rt.work(until_idle=True)
        tick = rt.get(rt.schedules()[0].last_run_id)
        assert answer(rt, tick.thread, "none").output == ["tick", ACME, FRENCH, WRITTEN + timedelta(hours=2), "none"]
        assert (new_effects(), rt.verify(), rt.store.get(("offers",), "spring")) == ([], [], None)
        program.wait_until(lambda: STORED_NOTICES.issubset((each.kind, each.run.thread) for each in list(notices)))


# These formats are still at version 1, and history answers as it did.
test_history_and_the_ledger = test_kept_v1.test_history_and_the_ledger
test_the_transcript = test_kept_v1.test_the_transcript
test_the_file_backed_session = test_kept_v1.test_the_file_backed_session
test_the_stores_for_other_loops = test_kept_v1.test_the_stores_for_other_loops

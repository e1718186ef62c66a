"""Finishes the runs that the first release left amid concurrent calls, by the public API alone.

EVERY LATER VERSION MUST PASS THESE TESTS AS THEY ARE. A failure here means that an upgrade would repeat an effect, or
give one coroutine another's result: change neither this file nor anything in `v1_concurrent`.
"""

import contextlib
import lzma
import tarfile
from pathlib import Path

import pytest

from perdure import AlreadyAnswered, Limits, Outcome, ReplayMismatch, RunFailed
from tests.support import eventually

from .v1_concurrent import program
from .v1_concurrent.program import HOUR, NAMES, State, effects

KEPT = Path(program.__file__).parent

in_either_order = pytest.mark.parametrize("backwards", [False, True], ids=["as written", "backwards"])


@pytest.fixture(params=[pytest.param("sqlite", marks=pytest.mark.sqlite_only), "postgres"])
def kept(request, workspace):
    """Opens a Runtime on a fresh copy."""
    effects.clear()
    database = None
    if request.param == "sqlite":
        workspace.mkdir()
        with tarfile.open(KEPT / "workspace.tar.xz") as archive:
            for member in archive:
                (workspace / member.name).parent.mkdir(parents=True, exist_ok=True)
                (workspace / member.name).write_bytes(archive.extractfile(member).read())
    else:
        server = request.getfixturevalue("postgres")
        server.sql("DROP SCHEMA IF EXISTS kept CASCADE")
        server.sql(lzma.decompress((KEPT / "postgres.sql.xz").read_bytes()).decode())
        database = server.url(schema="kept")
    return lambda **options: program.runtime(workspace, database, later=3 * HOUR, **options)


def last(rt, thread):
    return rt.runs(thread=thread, limit=1)[0]


def finish(rt, thread):
    """Answers the newest question first, one at a time, so that each replay meets old and new records."""
    run = last(rt, thread)
    while run.questions:
        assert {question.kind for question in run.questions} == {"ask"}
        run = rt.answer(run.questions[-1].id, "ok")
    assert (run.status, rt.verify()) == ("completed", [])
    return run


def confirmed(*things, names=NAMES):
    """The state and the new effects of a run in which each name had got its thing, and had yet to confirm it."""
    said = [f"{name} {thing} ok" for name, thing in zip(names, things, strict=True)]
    return dict(zip(NAMES, said, strict=True)), said


def numbered(thing):
    return [f"{thing} {number}" for number in (1, 2, 3)]


SEATS, SEATS_SAID = confirmed(*numbered("seat"))
VISAS, VISAS_SAID = confirmed(*numbered("visa"))
TABLES = confirmed("laid table 1 for ann", "laid table 2 for bob", "laid table 3 for cy")
ENDINGS = {
    "items": ({name: [said, True] for name, said in SEATS.items()}, SEATS_SAID),
    "bare": ({"tickets": numbered("ticket"), "word": "ok", "same": True}, []),
    "group": confirmed(*numbered("room")),
    "reassigned": confirmed(*numbered("desk"), names=["Ann", "Bob", "Cy"]),
    "collected": confirmed(*numbered("locker")),
    "throttled": confirmed(*numbered("permit")),
    # Cy's berth is the first that this process takes.
    "limited": (
        confirmed("berth 1", "berth 2", "berth 1")[0],
        ["berth 1", *confirmed("berth 1", "berth 2", "berth 1")[1]],
    ),
    "workers": (
        {"1": "pack 1", "2": "pack 2ok", "3": "pack 3", "4": "pack 4ok", "5": "pack 5ok", "6": "pack 6"},
        ["pack 6"],
    ),
    "closures": confirmed(*(f"tip {name}, invoice {name}, wage {name}" for name in NAMES)),
    "looped": ({name: [f"tip {name}", f"invoice {name}"] for name in NAMES}, ["tip cy", "invoice cy"]),
    "children": (
        {name: [stamp, VISAS[name]] for name, stamp in zip(NAMES, numbered("stamp"), strict=True)},
        VISAS_SAID,
    ),
    "pooled": ({name: f"weigh {name} ok" for name in NAMES}, [f"weigh {name} ok" for name in NAMES]),
    "nested": confirmed("leg 1 and leg 2", "leg 3 and leg 4", "leg 5 and leg 6"),
}


def test_every_run_reads_back(kept):
    with kept() as rt:
        assert rt.verify() == []
        waiting = [*ENDINGS, "lists", "lists, last first", "finishing", "snapshot", "caught", "counted", "prompted"]
        assert {run.thread: run.status for run in rt.runs(children=False)} == {
            **dict.fromkeys([*waiting, "escalated", "race", "race, mailed"], "waiting"),
            **dict.fromkeys(["overrun", "race, failed"], "failed"),
            "killed": "running",
        }
    assert effects == []


@in_either_order
@pytest.mark.parametrize("thread", ENDINGS)
def test_each_coroutine_gets_its_own_results_and_no_effect_is_repeated(kept, thread, backwards):
    got, new = ENDINGS[thread]
    with kept(backwards=backwards) as rt:
        assert finish(rt, thread).state == State(got=got)
    assert sorted(effects) == sorted(new)


@in_either_order
def test_a_task_whose_calls_are_in_a_snapshot(kept, backwards):
    got, new = confirmed(*numbered("bay"))
    with kept(backwards=backwards) as rt:
        assert finish(rt, "snapshot").state == State(got=got, count=40, text="0039" * 300)
    assert sorted(effects) == new


@pytest.mark.parametrize("thread", ["lists", "lists, last first"])
def test_coroutines_that_only_a_list_tells_apart_go_on_if_they_come_in_the_same_order(kept, thread):
    with kept(gap=0.1) as rt:
        assert finish(rt, thread).state.got == TABLES[0]
    assert sorted(effects) == TABLES[1]


@pytest.mark.parametrize("thread", ["lists", "lists, last first"])
def test_in_another_order_they_never_act_on_each_others_results(kept, thread):
    """The records of the equal calls are the same in both runs, and do not say whose they are. So this may refuse."""
    with kept(backwards=True) as rt:
        try:
            assert finish(rt, thread).state.got == TABLES[0]
        except RunFailed as failed:
            assert isinstance(failed.__cause__, ReplayMismatch)
    assert set(effects) <= set(TABLES[1]) and len(set(effects)) == len(effects)


@in_either_order
def test_a_run_that_was_killed_with_one_coroutine_in_a_step(kept, backwards):
    with kept(graphs=[program.GRAPHS["killed"]], backwards=backwards) as rt:
        eventually(rt.recover)
        [doubt] = last(rt, "killed").questions
        assert (doubt.kind, doubt.tool, doubt.arguments) == ("unknown_outcome", "wire", {"account": "account 2"})
        assert doubt.key == doubt.operation_id  # where the step noted the idempotency key that it was given
        run = rt.answer(doubt.id, Outcome.done("found"))
    assert (run.status, run.state.got) == (
        "completed",
        {"ann": "wire account 1", "bob": "found", "cy": "wire account 3"},
    )
    assert effects == ["wire account 3"]


def test_an_exception_that_was_caught_as_step_failed_still_is(kept):
    with kept() as rt:
        assert finish(rt, "caught").state.got == {"how": "post after NoCourier none is free", "word": "ok"}
    assert effects == []


def test_approvals_with_prompts_of_their_own_are_not_asked_again(kept):
    with kept() as rt:
        [question] = last(rt, "prompted").questions
        assert question.prompt == "Give back the money for A2?"
        run = rt.answer(question.id, True)
    assert (run.status, run.state.got) == ("completed", {"A1": "refund A1", "A2": "refund A2"})
    assert effects == ["refund A2"]


def test_a_child_that_failed_over_its_limit_goes_on_where_it_stopped(kept):
    with kept() as rt:
        run = rt.resume(last(rt, "overrun").id, limits=Limits(steps=20))
        assert (run.status, run.state.count) == ("completed", 5)
        assert [child.status for child in rt.runs(graph="lap")] == ["completed"]
    assert effects == ["lap 3", "lap 4", "lap 5"]


def test_a_race_stays_decided(kept):
    with kept() as rt:
        assert finish(rt, "race").state.got == {"did": "release", "word": "ok", "left": None}
    assert effects == []


def test_a_question_that_was_cancelled_does_not_hold_its_run_up(kept):
    with kept() as rt:
        [manager] = (question for question in last(rt, "escalated").questions if question.prompt == "Manager?")
        run = rt.answer(manager.id, "no")
        assert (run.status, run.state.got, run.questions) == ("completed", {"did": "manager no"}, [])
    assert effects == ["manager no"]


# The first release itself got the rest wrong when it resumed them.


def test_steps_come_back_in_the_order_in_which_they_finished(kept):
    with kept() as rt:
        assert finish(rt, "finishing").state.got == {"order": ["quote cy", "quote ann", "quote bob"], "word": "ok"}
    assert effects == []


@pytest.mark.parametrize("thread", ["race", "race, mailed", "race, failed"])
def test_the_signal_that_lost_a_race_does_not_win_its_replay_and_is_kept(kept, thread):
    with kept() as rt:
        if thread == "race":
            rt.signal(thread, "paid", 500)
        else:
            rt.resume(last(rt, thread).id)
        assert finish(rt, thread).state.got == {"did": "release", "word": "ok", "left": 500}
    assert effects == []


def test_a_late_answer_to_a_cancelled_question_changes_nothing(kept):
    with kept() as rt:
        lead, manager = sorted(last(rt, "escalated").questions, key=lambda question: question.prompt)
        with contextlib.suppress(AlreadyAnswered):  # nothing on record says that it was cancelled
            rt.answer(lead.id, "yes")
        assert [question.id for question in last(rt, "escalated").questions] == [manager.id]
        assert rt.answer(manager.id, "no").state.got == {"did": "manager no"}
    assert effects == ["manager no"]


def test_an_increment_before_the_question_counts_once_and_so_does_one_after_it(kept):
    with kept() as rt:
        assert rt.store.get(("credit",), "ann") == 500
        assert finish(rt, "counted").state.got == {"word": "ok", "credit": 507}
        assert rt.store.get(("credit",), "ann") == 507


def test_spending_before_the_question_counts_once_and_so_does_that_after_it(kept):
    with kept() as rt:
        usage = finish(rt, "counted").usage
    assert (usage.input_tokens, usage.cost_usd) == (11, 0.75)

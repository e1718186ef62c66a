import json
from contextlib import ExitStack

import pytest

from perdure_session import (
    AlreadyClaimed,
    Blocked,
    Claimed,
    Completed,
    GateFailed,
    History,
    InvalidInput,
    NotClaimed,
    NotFound,
    UnknownTask,
)
from tests.session.history.history_support import T0, WithShortLeases, at, holding, ids, process


def task(history, id, team_id="team", **fields):
    return history.upsert_agent_team_task(id, team_id=team_id, title=id, **fields)


def claim(history, id, member="m1", token="token"):
    return history.claim_agent_team_task("team", id, member, token)


def complete(history, id, member="m1", token="token", **more):
    return history.complete_agent_team_task("team", id, member, token, **more)


class WithTeam:
    @pytest.fixture(autouse=True)
    def team(self, history):
        history.upsert_agent_team("rival", lead_agent_id="lead")
        history.upsert_agent_team("team", lead_agent_id="lead", parent_thread_id="t")
        for id in ("m2", "m1"):
            history.upsert_agent_team_member(id, team_id="team", name=id)


class TestTeams(WithTeam):
    def test_teams_list_by_latest_update(self, history, clock):
        clock.now = at(1)
        closed = history.upsert_agent_team("rival", status="closed", closed_at=at(1))
        assert (closed, closed.created_at, closed.lead_agent_id) == (history.get_agent_team("rival"), T0, "lead")
        assert ids(history.list_agent_teams().teams) == ["rival", "team"]
        for how in ({"status": "active"}, {"parent_thread_id": "t"}, {"offset": 1}):
            assert ids(history.list_agent_teams(**how).teams) == ["team"]

    def test_members_list_by_creation_and_have_unique_names(self, history, clock):
        clock.now = at(1)
        assert history.upsert_agent_team_member("m2", name="m2", agent_id="coder").created_at == T0
        history.upsert_agent_team_member("m3", team_id="rival", name="m1")
        for id, fields in [("m4", {"team_id": "team"}), ("m2", {})]:
            with pytest.raises(InvalidInput, match="already has a member named 'm1'"):
                history.upsert_agent_team_member(id, name="m1", **fields)
        assert ids(history.list_agent_team_members("team")) == ["m2", "m1"]

    def test_running_and_idle(self, history):
        running = history.mark_agent_team_member_running("team", "m1", "a", run_id="r")
        assert (running.member_status, running.current_task_id, running.run_id) == ("active", "a", "r")
        idle = history.mark_agent_team_member_idle("team", "m1")
        assert (idle.member_status, idle.current_task_id, idle) == ("idle", None, history.get_agent_team_member("m1"))
        with pytest.raises(NotFound, match="in team 'rival'"):
            history.mark_agent_team_member_idle("rival", "m1")

    def test_messages_are_events_of_the_team(self, history):
        everyone = history.send_agent_team_message("team", "m1", "hello")
        direct = history.send_agent_team_message("team", "m1", "psst", to="m2")
        other = history.append_run_event("team", "note")
        assert (everyone.event_type, everyone.payload) == ("team_message", {"from": "m1", "content": "hello"})
        assert direct.payload == {"from": "m1", "to": "m2", "content": "psst"}
        assert history.list_recent_run_events("team") == [everyone, direct, other]
        inboxes = [history.list_agent_team_messages("team", to=to) for to in (None, "m2", "m1")]
        assert inboxes == [[everyone, direct], [everyone, direct], [everyone]]

    def test_rows_need_a_team_and_stay_in_it(self, history):
        with pytest.raises(NotFound, match="ghost"):
            task(history, "a", "ghost")
        task(history, "a")
        with pytest.raises(InvalidInput, match="belongs to team 'team'"):
            task(history, "a", "rival")


class TestTasks(WithTeam):
    def test_listed_by_order_then_creation(self, history):
        for id, order in [("c", 1), ("b", 1), ("d", 0)]:
            task(history, id, order_index=order)
        task(history, "e", order_index=1, created_at=at(-1))
        assert ids(history.list_agent_team_tasks("team")) == ["d", "e", "c", "b"]

    def test_cycles_are_refused_and_diamonds_are_not(self, history):
        task(history, "d", depends_on=["b", "c"])
        task(history, "b", depends_on=["a"])
        task(history, "c", depends_on=["a"])
        for needs in (["a"], ["d"]):
            with history.with_transaction(), pytest.raises(InvalidInput, match="cycle"):
                task(history, "a", depends_on=needs)
            assert history.get_agent_team_task("a") is None
        task(history, "a")
        with pytest.raises(InvalidInput, match="cycle"):
            task(history, "a", depends_on=["d"])
        assert history.get_agent_team_task("a").depends_on == []

    def test_upsert_drops_the_claim_only_on_leaving_in_progress(self, history):
        task(history, "a")
        claim(history, "a")
        assert task(history, "a", objective="more").claim_token == "token"
        assert task(history, "a", status="in_progress").claim_token == "token"
        blocked = task(history, "a", status="blocked")
        assert (blocked.claimed_by_member_id, blocked.claim_token, blocked.objective) == (None, None, "more")

    def test_claim_outcomes_in_order(self, history):
        task(history, "theirs", "rival", status="done")
        task(history, "done", status="done")
        task(history, "a")
        task(history, "b", depends_on=["a", "done", "missing", "theirs"], status="in_progress")
        assert claim(history, "ghost") == claim(history, "theirs") == UnknownTask()
        assert claim(history, "b") == Blocked(["a", "missing", "theirs"])
        won = claim(history, "a")
        assert won == Claimed(history.get_agent_team_task("a"))
        assert (won.task.status, won.task.claimed_by_member_id, won.task.claim_token) == ("in_progress", "m1", "token")
        assert claim(history, "a", "m2") == claim(history, "a") == claim(history, "done") == AlreadyClaimed()
        assert [bool(outcome) for outcome in (won, claim(history, "a"), claim(history, "b"))] == [True, False, False]

    def test_completion_needs_the_claim(self, history):
        task(history, "a")
        assert (complete(history, "ghost"), complete(history, "a")) == (UnknownTask(), NotClaimed())
        claim(history, "a")
        assert complete(history, "a", "m2", evidence=["x"]) == complete(history, "a", token="stale") == NotClaimed()
        done = complete(history, "a")
        assert done == Completed(history.get_agent_team_task("a"))
        assert (done.task.status, done.task.gate_status, done.task.evidence) == ("done", "passed", [])
        assert complete(history, "a") == NotClaimed()

    def test_failed_gates_are_recorded_and_keep_the_claim(self, history):
        task(history, "dep", status="done")
        task(history, "a", depends_on=["dep"], owner_member_id="m2")
        claim(history, "a")
        task(history, "dep", status="todo")
        failed = complete(history, "a", evidence=[" "], require_evidence=True)
        assert failed == GateFailed(
            ["dependency 'dep' is not done", "the task's owner is 'm2', not 'm1'", "evidence is required"]
        )
        held = history.get_agent_team_task("a")
        assert (held.status, held.claim_token, held.gate_status) == ("in_progress", "token", "failed")
        assert held.gate_reason == "; ".join(failed.reasons)

    def test_evidence_accumulates_across_attempts(self, history):
        task(history, "a", owner_member_id="m2")
        claim(history, "a")
        complete(history, "a", evidence=["z", "y", "z"])
        complete(history, "a", evidence=["x", "y"])
        released = history.release_agent_team_task("team", "a")
        assert (released.status, released.claimed_by_member_id, released.claim_token) == ("todo", None, None)
        assert (released.gate_status, released.gate_reason) == ("pending", None)
        claim(history, "a", "m2")
        with pytest.raises(InvalidInput, match="list of strings"):
            complete(history, "a", "m2", evidence="tests pass")
        assert complete(history, "a", "m2", require_evidence=True).task.evidence == ["z", "y", "x"]
        assert history.release_agent_team_task("team", "a").status == "done"

    def test_shutdown_releases_the_members_tasks(self, history):
        for id, member in [("a", "m1"), ("b", "m2"), ("c", "m1"), ("d", "m1")]:
            task(history, id)
            claim(history, id, member)
        complete(history, "d")
        history.mark_agent_team_member_running("team", "m1", "a")
        assert history.shutdown_agent_team_member("team", "m1") == ["a", "c"]
        assert [t.status for t in history.list_agent_team_tasks("team")] == ["todo", "in_progress", "todo", "done"]
        member = history.get_agent_team_member("m1")
        assert (member.member_status, member.current_task_id) == ("stopped", None)


RACER = """
import json
with session.History(workspace) as history:
    print("ready")
    won = []
    for batch in range(10):
        input()
        for n in range(5 * batch, 5 * batch + 5):
            if history.claim_agent_team_task("team", f"t{n}", args[0], args[0]):
                won.append(f"t{n}")
        print(json.dumps(won))
"""
CLAIMANT = """
member, task = args
assert session.claim_agent_team_task(workspace, "team", task, member, "token")
session.mark_agent_team_member_running(workspace, "team", member, task)
"""


class TestProcesses(WithTeam, WithShortLeases):
    def test_eight_racers_claim_each_task_once(self, history, place):
        with history.with_transaction():
            for n in range(50):
                task(history, f"t{n}")
        with ExitStack() as stack:
            racers = {f"p{n}": stack.enter_context(process(place, RACER, f"p{n}")) for n in range(8)}
            assert [racer.stdout.readline() for racer in racers.values()] == ["ready\n"] * 8
            # Ten starting guns, so that whoever is ahead cannot run off with everything.
            for _ in range(10):
                for racer in racers.values():
                    print(file=racer.stdin, flush=True)
                wins = [(id, name) for name, racer in racers.items() for id in json.loads(racer.stdout.readline())]
        assert sorted(wins) == sorted((t.id, t.claimed_by_member_id) for t in history.list_agent_team_tasks("team"))
        assert len(wins) == 50
        assert len({name for _, name in wins}) > 1

    def test_killed_claimants_task_is_freed_and_a_live_ones_is_not(self, history, place):
        task(history, "a")
        task(history, "b")
        with holding(place, CLAIMANT, "m2", "b"):
            with holding(place, CLAIMANT, "m1", "a"):
                assert history.recover_orphans().total == 0
            assert claim(history, "a") == AlreadyClaimed()
            report = history.recover_orphans()
            assert (report.tasks, report.members, history.recover_orphans().total) == (["a"], ["m1"], 0)
            members = [(m.member_status, m.current_task_id) for m in history.list_agent_team_members("team")]
            assert members == [("active", "b"), ("idle", None)]
            assert complete(history, "a") == NotClaimed()
            assert isinstance(claim(history, "a"), Claimed)
            assert claim(history, "b") == AlreadyClaimed()

    def test_restarted_member_keeps_its_new_task(self, history, place):
        task(history, "a")
        task(history, "b")
        with holding(place, CLAIMANT, "m1", "a"):
            pass
        claim(history, "b")
        history.mark_agent_team_member_running("team", "m1", "b")
        report = history.recover_orphans()
        assert (report.tasks, report.members, history.get_agent_team_member("m1").current_task_id) == (["a"], [], "b")


def test_evidence_from_a_generator_is_kept(place):
    with History(place, fsync=False) as history:
        history.upsert_agent_team("team", lead_agent_id="lead")
        history.upsert_agent_team_task("task", team_id="team", title="Test")
        history.claim_agent_team_task("team", "task", "ada", "token")
        outcome = history.complete_agent_team_task("team", "task", "ada", "token", iter(["tests pass"]), True)
        assert outcome.task.evidence == ["tests pass"]

"""The costs and the word index of what the first release stored are made again from its journals."""

from contextlib import closing
from datetime import timedelta

import apsw
import pytest

from perdure import Agent, Runtime, Usage
from perdure.testing import Clock, ScriptedModel, call
from perdure_session import History, db_path
from perdure_session.database import index
from tests.harness.runtime.recorder.history_support import as_released
from tests.support import chain

from .test_kept_v1 import files, kept, last  # noqa: F401

pytestmark = pytest.mark.sqlite_only


def costs(history, group):
    return {line.key: line.cost_usd for line in history.cost_by(group) if line.cost_usd != 0}


def test_the_kept_runs_are_counted_whole_and_found_by_more(kept):  # noqa: F811
    with kept() as rt:
        roots = [each for each in rt.history.list_sessions().sessions if not each.parent_session_id]
        spent = sum(rt.history.get_session_tree(each.id).total.known_cost_usd for each in roots)
        for group in ("model", "agent", "day"):
            assert sum(line.known_cost_usd for line in rt.history.cost_by(group)) == pytest.approx(spent)
        for run in rt.runs(children=False):
            if run.status != "pending":
                assert rt.history.get_session_tree(run.id).total.cost_usd == pytest.approx(run.usage.cost_usd)
        asking, [approval] = last(rt, "question"), last(rt, "agent").questions
        [hit] = rt.history.search_sessions("cents back", thread_id="question").snippets[asking.id]
        assert hit.question_id == asking.questions[0].id
        words = " ".join(map(str, approval.arguments.values()))
        hits = rt.history.search_sessions(f"{approval.tool} {words}", thread_id="agent").snippets[approval.run_id]
        assert approval.id in [hit.question_id for hit in hits]


def test_with_no_journal_the_old_figures_stay_and_every_old_row_is_found(files, monkeypatch):  # noqa: F811
    monkeypatch.setattr(index, "_PAGE", 3)
    with closing(apsw.Connection(str(db_path(files)))) as con:
        query = "SELECT agent_definition_id, count(*), sum(input_tokens), total(cost_usd) FROM sessions GROUP BY 1"
        totals = {agent: pytest.approx(sums) for agent, *sums in con.execute(query)}
        said = con.execute("SELECT sessions.id, content FROM messages JOIN sessions ON session = number").fetchall()
    with History(files) as history:
        lines = history.cost_by("agent")
        assert {line.key: [line.sessions, line.input_tokens, line.known_cost_usd] for line in lines} == totals
        for id, text in said:
            assert id in [found.id for found in history.search_sessions(text).sessions]
        assert history.search_sessions("cents back").total


def test_a_run_is_split_as_far_as_its_journal_goes_and_nothing_pruned_comes_back(workspace):
    def spends(cost, model):
        return lambda state, ctx: ctx.spend(Usage(cost_usd=cost), model=model)

    def waits(state, ctx):
        ctx.ask("Go on?", bool)

    graph, clock = chain(spends(1, "small"), spends(2, "large"), waits, spends(4, "large")), Clock()
    agent = Agent("clerk", ScriptedModel([call("absent"), "Dear all, " * 400 + "marmalade"], price=0))
    with Runtime(workspace, clock=clock) as rt:
        pruned = rt.run(graph, {})
        rt.prune(keep_last=1)
        rt.run(chain(spends(8, "small"), name="forgotten"), {})
        clock.advance(1)
        assert rt.history.prune_sessions_before(timedelta(0)) == 1
        rt.run(chain(spends(16, "small"), spends(32, "large")), {})
        talk = rt.run(agent, "Hi")
        rt.history.trim_session_messages(talk.id, 1)
    as_released(workspace)
    with Runtime(workspace, [graph]) as rt:
        assert costs(rt.history, "model") == {None: 3, "small": 16, "large": 32}
        assert (len(rt.history.list_messages(talk.id)), rt.history.search_sessions("marmalade").total) == (1, 1)
        rt.answer(pruned.questions[0].id, True)
        assert costs(rt.history, "model") == {None: 3, "small": 16, "large": 36}

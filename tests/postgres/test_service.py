"""Labels, schedules and notices through `perdure copy`, and behind PgBouncer."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime

import pytest

from perdure import Runtime
from perdure.cli.app import main
from perdure.testing import Clock
from tests.support import chain, eventually

pytestmark = pytest.mark.sqlite_only

ACME, START = {"tenant": "acme"}, datetime(2027, 3, 1, tzinfo=UTC)
graph = chain(lambda state, ctx: {"log": [ctx.ask("Refund the teapot?", timeout=7200), ctx.labels, ctx.context]})


def test_a_copy_has_the_schedules_indexes_and_unsent_notices(workspace, tmp_path, url):
    clock, told = Clock(START), []
    with Runtime(workspace, [graph], clock=clock, notify=told.append) as rt:
        told_of = rt.run(graph, {}, labels=ACME)
    with Runtime(workspace, [graph], clock=clock) as rt:
        rt.schedule("job", graph, {}, cron="0 * * * *", overlap="allow", labels=ACME, context="fr")
        clock.advance(3600)
        rt.work(until_idle=True)
        rt.submit(graph, {}, labels={"tenant": "late"}, at=clock() + 60)
        schedules, questions = rt.schedules(), rt.questions()
    main(["--workspace", str(workspace), "copy", url(), "--json"])

    with Runtime(tmp_path / "other", [graph], database=url(), clock=clock, notify=told.append) as rt:
        rt.work(until_idle=True, per={"tenant": 1})
        assert (rt.schedules(), rt.questions(labels=ACME, text="teap")) == (schedules, questions)
        assert rt.answer(questions[0].id, "yes").state.log == ["yes", ACME, "fr"]
        clock.advance(3600)
        rt.work(until_idle=True, per={"tenant": 1})
        assert [run.status for run in rt.runs(labels=ACME)] == ["waiting", "completed", "failed"]
        assert (rt.count_questions(labels={"tenant": "late"}), rt.verify()) == (1, [])
    assert sorted(notice.kind for notice in told if notice.run.id == told_of.id) == ["asked", "expired", "failed"]
    assert len({notice.run.id for notice in told if notice.kind == "asked"}) == 4 == len(told) - 2


def test_workers_behind_pgbouncer_tick_notify_and_erase(pooler, schema, tmp_path):
    clock, told = Clock(START), []
    options = {"database": pooler.url(schema=schema), "clock": clock, "notify": told.append}
    with ThreadPoolExecutor() as pool, ExitStack() as stack:
        crew = [stack.enter_context(Runtime(tmp_path / name, [graph], **options)) for name in "abc"]
        for rt in crew:
            rt.schedule("job", graph, {}, cron="* * * * *", overlap="allow", labels=ACME)
            pool.submit(rt.work, per={"tenant": 1})
        for minutes in (1, 2, 3):
            clock.advance(60)
            eventually(lambda: len(told) == minutes)  # noqa: B023
        assert {notice.question.id for notice in told} == {each.id for each in rt.questions(labels=ACME, text="teap")}
        assert (rt.erase(labels=ACME), rt.runs(), rt.schedules(), rt.verify()) == (3, [], [], [])

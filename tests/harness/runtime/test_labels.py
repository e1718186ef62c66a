import asyncio
import threading
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import date

import pytest

from perdure import IncompatibleGraph, InvalidInput, NotStorable, ReadOnlyState, Runtime
from perdure.workers.keys import find_key
from tests.support import chain, eventually, failure

pytestmark = pytest.mark.parametrize("database_kind", ["sqlite", "postgres"], indirect=True)

ACME, GLOBEX = {"tenant": "acme", "user": "u7"}, {"tenant": "globex"}


def whose(state, ctx):
    return {"log": [[ctx.labels, ctx.context]]}


async def asks(state, ctx):
    return {"value": await ctx.ask("Go on?")}


def parent_of(child, thread=None):
    async def delegate(state, ctx):
        return {"log": (await ctx.run(child, {}, thread=thread)).state.log}

    return chain(delegate, name=f"above {child.name}")


class TestInheritance:
    def test_a_tree_has_its_roots_labels_and_context_after_a_wait_in_another_runtime(self, workspace):
        graph, context = parent_of(parent_of(chain(asks, whose))), {"language": "fr", "day": date(2027, 1, 1)}
        with Runtime(workspace) as rt:
            (question,) = rt.run(graph, {}, labels=ACME, context=context).questions
        with Runtime(workspace, [graph]) as rt:
            assert question.labels == rt.question(question.id).labels == ACME
            assert rt.answer(question.id, "yes").state.log == [[ACME, context]]
            assert [(run.labels, run.context) for run in rt.runs()] == [(ACME, context)] * 3
            assert rt.verify() == []

    def test_a_later_run_has_the_threads_labels_and_its_own_context(self, rt):
        graph = chain(whose)
        rt.run(graph, {}, thread="t", labels=ACME, context=1)
        queued = rt.submit(graph, {}, thread="t", context=2)
        assert (queued.labels, queued.context, rt.get(queued.id).context) == (ACME, 2, 2)
        rt.wait(queued.id)
        assert rt.run(graph, {}, thread="t").state.log == [[ACME, 1], [ACME, 2], [ACME, None]]

    def test_a_fork_of_a_pruned_thread_has_both(self, rt):
        rt.run(chain(lambda state: {}, lambda state: {}, whose), {}, thread="t", labels=ACME, context="fr")
        rt.prune(keep_last=2)
        fork = rt.fork(rt.checkpoints("t")[0].id)
        assert (fork.labels, fork.context, fork.state.log) == (ACME, "fr", [[ACME, "fr"]])

    def test_a_kept_signal_fixes_them(self, rt):
        rt.signal("t", "paid", labels=ACME)
        with pytest.raises(InvalidInput, match="other labels"):
            rt.run(chain(whose), {}, thread="t", labels=GLOBEX)
        assert rt.run(chain(whose), {}, thread="t").labels == ACME

    def test_a_context_is_typed_and_read_only(self, workspace):
        @dataclass
        class Customer:
            tags: list

        graph = chain(asks, lambda state, ctx: ctx.context.tags.append("x"))
        with Runtime(workspace) as rt, pytest.raises(NotStorable, match="types"):
            rt.run(graph, {}, context=Customer([]))
        with Runtime(workspace, types=[Customer]) as rt:
            run = rt.run(graph, {}, context=Customer(["vip"]))
            assert run.context == Customer(["vip"])
        with Runtime(workspace, [graph]) as rt, pytest.raises(IncompatibleGraph, match=r"context.*types"):
            rt.answer(run.questions[0].id, "yes")
        with Runtime(workspace, [graph], types=[Customer]) as rt:
            assert isinstance(failure(rt.resume, run.id).__cause__, ReadOnlyState)


class TestOtherLabels:
    @pytest.mark.parametrize("first", ["run", "submit"])
    def test_they_are_refused_and_nothing_changes(self, rt, first):
        graph = chain(asks)
        run = getattr(rt, first)(graph, {}, thread="t", labels=ACME)
        for labels in (GLOBEX, {"tenant": "acme"}, {}):
            for attempt in (
                lambda labels: rt.run(graph, {}, thread="t", labels=labels),
                lambda labels: rt.run(graph, {}, thread="t", labels=labels, on_busy="replace"),
                lambda labels: list(rt.stream(graph, {}, thread="t", labels=labels, on_busy="queue")),
                lambda labels: rt.submit(graph, {}, thread="t", labels=labels),
                lambda labels: rt.signal("t", "paid", labels=labels),
            ):
                with pytest.raises(InvalidInput, match="other labels") as refusal:
                    attempt(labels)
                assert "u7" not in str(refusal.value) and run.id not in str(refusal.value)
        assert rt.runs() == [run]

    @pytest.mark.parametrize("labels", [GLOBEX, None])
    def test_a_child_cannot_join_another_users_thread(self, rt, labels):
        rt.run(child := chain(whose), {}, thread="notes", labels=ACME)
        assert "other labels" in failure(rt.run, parent_of(child, "notes"), {}, labels=labels).run.error
        assert len(rt.runs(thread="notes")) == 1

    def test_of_racing_first_runs_one_user_gets_the_thread(self, rt):
        def submit(tenant):
            with _refusals(refused):
                rt.submit(graph, {}, thread="t", labels={"tenant": tenant})

        graph, refused = chain(whose), []
        racers = [threading.Thread(target=submit, args=(f"tenant {n % 2}",)) for n in range(8)]
        for racer in racers:
            racer.start()
        for racer in racers:
            racer.join()
        assert len(refused) == 4 and len({run.labels["tenant"] for run in rt.runs()}) == 1

    def test_a_key_gives_no_other_users_run(self, rt):
        run = rt.submit(graph := chain(whose), {}, key="k", labels=ACME, context="fr")
        assert rt.submit(graph, {}, key="k", labels=ACME, context="fr").id == run.id
        with pytest.raises(InvalidInput, match="other labels"):
            rt.submit(graph, {}, key="k", labels=GLOBEX, context="fr")
        with pytest.raises(InvalidInput, match="other input or context"):
            rt.submit(graph, {}, key="k", labels=ACME, context="de")

    def test_a_thread_that_was_named_after_a_keys_run_is_not_joined(self, rt):
        run_id, _ = find_key(rt._async._backend, "k")
        rt.run(graph := chain(whose), {}, thread=run_id, labels=GLOBEX)
        with pytest.raises(InvalidInput, match="other labels"):
            rt.submit(graph, {}, key="k", labels=ACME)
        assert rt.wait(rt.submit(graph, {}, key="k", labels=GLOBEX).id).state.log == [[GLOBEX, None]] * 2

    def test_bad_ones_are_named(self, rt):
        many = {f"name {n}": "v" for n in range(17)}
        for labels in ("acme", {"user": 7}, {"user": ""}, {"user": "\0"}, {"u" * 65: "v"}, {"user": "v" * 257}, many):
            with pytest.raises(InvalidInput, match="label"):
                rt.run(chain(whose), {}, labels=labels)
        assert rt.runs() == []


@contextmanager
def _refusals(refused):
    try:
        yield
    except InvalidInput as error:
        refused.append(error)


class TestFilters:
    def test_runs_have_all_the_labels_asked_for(self, rt):
        odd = {"tenant": "a'\"%_\\ 東京", "a.b[0]": "$"}
        ids = [rt.submit(chain(whose), {}, labels=labels).id for labels in (ACME, GLOBEX, None, ACME, odd)]
        rt.wait(ids[0])

        def found(**filters):
            return [ids.index(run.id) for run in rt.runs(**filters)]

        assert found(labels={"tenant": "acme"}) == found(labels=ACME, graph="chain") == [3, 0]
        assert found(labels=ACME, status="completed") == found(labels=ACME, before=ids[3]) == [0]
        assert found(labels=odd) == [4]
        assert found(labels={"tenant": "globex", "user": "u7"}) == []

    def test_questions_are_found_by_whom_and_what_they_are_about(self, rt):
        async def refund(state, ctx):
            await ctx.approve("issue_refund", {"order": "ORD1042", "note": ["Café 東京都"]})

        approval = rt.run(parent_of(chain(refund, name="clerk")), {}, thread="ticket-9", labels=ACME).questions
        ask = rt.run(chain(asks), {}, labels=GLOBEX).questions
        for filters in (
            *({"text": text} for text in ("ord1042", "1042", "REFUND ord", "cafe", "京都", "ticket-9")),
            *({"labels": {"user": "u7"}}, {"graph": "clerk"}, {"graph": "above clerk"}),
            *({"thread": "ticket-9"}, {"kind": "approval", "labels": ACME, "text": "issue"}),
        ):
            assert (rt.questions(**filters), rt.count_questions(**filters)) == (approval, 1), filters
        assert rt.questions(text="go on") == rt.questions(kind="ask") == ask
        assert rt.questions(text="%") == rt.questions(text="go", labels=ACME) == rt.questions(thread="ticket") == []
        assert rt.count_questions(text=" ") == 2
        rt.answer(ask[0].id, "yes")
        assert rt.questions(labels=GLOBEX) == []

    def test_questions_page_both_ways(self, rt):
        ids = [rt.run(chain(asks), {}, labels=ACME).questions[0].id for _ in range(5)][::-1]
        for filters in ({}, {"labels": ACME}, {"text": "go"}):
            assert [q.id for q in rt.questions(before=ids[1], limit=2, **filters)] == ids[2:4]
            assert [q.id for q in rt.questions(after=ids[3], limit=2, **filters)] == ids[1:3]


TENANT = ContextVar("tenant", default=None)


def providers(log):
    def plain(run):
        token = TENANT.set(run.labels["tenant"])
        log.append("enter")
        home = threading.get_ident()
        yield {"bank": run.labels["tenant"], "run": run.id, "context": run.context}
        TENANT.reset(token)
        log.append("leave" if threading.get_ident() == home else "left on another thread")

    async def awaitable(run):
        token = TENANT.set(run.labels["tenant"])
        log.append("enter")
        async with asyncio.TaskGroup():
            yield {"bank": run.labels["tenant"], "run": run.id, "context": run.context}
        TENANT.reset(token)
        log.append("leave")

    return [plain, awaitable, contextmanager(plain), asynccontextmanager(awaitable)]


class TestDepsFor:
    @pytest.mark.parametrize("form", range(4))
    def test_it_is_entered_for_each_stretch_of_the_tree(self, workspace, form):
        def uses(state, ctx):
            log.append([ctx.deps, TENANT.get()])

        log = []
        with Runtime(workspace, deps_for=providers(log)[form]) as rt:
            run = rt.run(
                parent_of(chain(uses, asks, lambda state, ctx: uses(state, ctx))), {}, labels=ACME, context="fr"
            )
            stretch = ["enter", [{"bank": "acme", "run": run.id, "context": "fr"}, "acme"], "leave"]
            assert log == stretch
            assert rt.answer(run.questions[0].id, "yes").status == "completed"
            assert log == stretch * 2

    def test_runs_side_by_side_have_their_own(self, workspace):
        async def deps_for(run):
            await asyncio.sleep(0)
            return run.labels["tenant"].upper()

        graph = chain(lambda state, ctx: {"value": ctx.deps})
        with Runtime(workspace, deps_for=deps_for) as rt:
            runs = [rt.submit(graph, {}, labels={"tenant": f"t{n}"}) for n in range(20)]
            rt.work(until_idle=True)
            assert [rt.get(run.id).state.value for run in runs] == [f"T{n}" for n in range(20)]

    @pytest.mark.parametrize("where", ["before", "after"])
    def test_its_error_fails_the_run_which_resumes_without_a_repeat(self, workspace, where):
        def deps_for(run):
            if outage == ["before"]:
                raise ConnectionError("the vault is down")
            yield None
            if outage:
                raise ConnectionError("the vault is down")

        outage, paid = [where], []
        with Runtime(workspace, deps_for=deps_for) as rt:
            run = failure(rt.run, chain(lambda state, ctx: ctx.step("pay", paid.append, 1)), {}).run
            assert "vault is down" in run.error and "deps_for" in run.traceback
            outage.clear()
            assert (rt.resume(run.id).status, paid) == ("completed", [1])

    def test_what_it_gives_stays_out_of_errors_and_is_not_compared(self, workspace):
        class Bank:
            def __init__(self, token):
                self.token = token

        def pay(bank):
            paid.append(bank.token)

        async def node(state, ctx):
            await ctx.step("pay", pay, ctx.deps)
            await ctx.ask("Go on?")
            raise RuntimeError(f"refused {ctx.deps.token}")

        paid, tokens = [], iter(["first-secret-value", "second-secret-value"])
        with Runtime(workspace, deps_for=lambda run: Bank(next(tokens))) as rt:
            run = failure(rt.answer, rt.run(chain(node), {}).questions[0].id, "yes").run
        assert (paid, run.error) == (["first-secret-value"], "RuntimeError: refused ***")

    @pytest.mark.parametrize("form", range(2))
    def test_it_is_left_when_the_run_is_cancelled(self, workspace, form):
        async def works(state):
            log.append("working")
            await asyncio.sleep(60)

        log = []
        with Runtime(workspace, deps_for=providers(log)[form]) as rt:
            run = rt.submit(chain(works), {}, labels=ACME)
            rt.recover(wait=0)
            eventually(lambda: "working" in log)
            rt.cancel(run.id)
            assert eventually(lambda: log[2:]) == ["leave"]

    def test_bad_ones_are_refused_at_once(self, workspace):
        for options in ({"deps_for": 1}, {"deps_for": lambda: 1}, {"deps_for": print, "deps": 1}, {"notify": "url"}):
            with pytest.raises(InvalidInput, match=r"deps_for|notify"):
                Runtime(workspace, **options)

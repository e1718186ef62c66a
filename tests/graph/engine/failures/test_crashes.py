"""A run that kills its process is failed in the end, and those that died beside it are not."""

import signal

import pytest

from perdure import START
from tests.postgres import switch
from tests.support import eventually

SOURCE = """
def die(who):
    effect(who)
    if not os.path.exists("mended"):
        os.kill(os.getpid(), signal.SIGKILL)

async def hog(state, ctx):
    await asyncio.sleep(0.03)
    die("hog")

async def bystander(state, ctx):
    await asyncio.sleep(0.1)
    return {"log": ["survived"]}

async def delegate(state, ctx):
    await ctx.run(guilty, {})

async def crawl(state, ctx):
    for page in range(3):
        await ctx.step("fetch", effect, page)
        die_once(f"died at {page}")

async def linger(state, ctx):
    effect("began")
    while not os.path.exists("mended"):
        await asyncio.sleep(0.01)

guilty, innocent, parent = one_node(hog, "guilty"), one_node(bystander, "innocent"), one_node(delegate, "parent")
crawler, slow = one_node(crawl, "crawler"), one_node(linger, "slow")

async def delegate_crawl(state, ctx):
    await ctx.run(crawler, {})

crawling_parent = one_node(delegate_crawl, "crawling parent")

routed = Graph("routed", State)
routed.add_node("never", lambda state: {})
routed.add_conditional_edges(START, lambda state: die("router") or "never", ["never"])

async def route_later(state):
    await asyncio.sleep(0.1)
    return die("router") or "never"

routed_later = Graph("routed later", State)
routed_later.add_node("first", lambda state: {})
routed_later.add_node("never", lambda state: {})
routed_later.add_edge(START, "first")
routed_later.add_conditional_edges("first", route_later, ["never"])

graphs = [guilty, innocent, parent, crawler, crawling_parent, slow, routed, routed_later]
"""


@pytest.fixture
def deploy(app):
    return lambda most, grace=1: app(SOURCE, runtime=f"Runtime('workspace', graphs, max_crashes={most}, grace={grace})")


def deaths_until_idle(program, serve="rt.work(until_idle=True)", most=8):
    """Starts one process after another, as a supervisor would. None if they are still dying."""
    for deaths in range(most):
        process = program.start(serve)
        _, err = process.communicate(timeout=60)
        if process.returncode == 0:
            return deaths
        assert process.returncode == -signal.SIGKILL, err
        switch.bury(process.pid, program.folder / "workspace")
    return None


def ends(rt):
    return sorted((run.graph, run.status) for run in rt.runs())


@pytest.mark.parametrize("serve", ["rt.work(until_idle=True)", "len(rt.recover())"])
def test_the_guilty_run_fails_and_the_others_finish(deploy, rt, serve):
    program = deploy(3)
    run_id = program("[rt.submit(graph, {}).id for graph in (innocent, guilty, innocent)][1]")
    assert deaths_until_idle(program, serve) == 3
    assert ends(rt) == [("guilty", "failed"), ("innocent", "completed"), ("innocent", "completed")]
    assert rt.get(run_id).error.startswith("CrashLimit: The process died 3 times in node 'hog'")


def test_resuming_starts_the_count_again(deploy, rt):
    program = deploy(3)
    run_id = program("rt.submit(guilty, {}).id")
    assert deaths_until_idle(program) == 3
    program.killed(f"rt.resume({run_id!r})")
    assert (deaths_until_idle(program), rt.get(run_id).status) == (2, "failed")
    (program.folder / "mended").touch()
    assert (program(f"rt.resume({run_id!r}).status"), rt.verify()) == ("completed", [])


def test_a_child_that_kills_fails_with_its_parent(deploy, rt):
    program = deploy(3)
    program("[rt.submit(graph, {}).id for graph in (parent, innocent)]")
    assert deaths_until_idle(program) == 3
    assert ends(rt) == [("guilty", "failed"), ("innocent", "completed"), ("parent", "failed")]
    assert "The process died 3 times in node 'hog'" in rt.runs(graph="parent")[0].error


@pytest.mark.parametrize("graph", ["crawler", "crawling_parent"])
def test_progress_starts_the_count_again(deploy, rt, graph):
    program = deploy(2)
    run_id = program(f"rt.submit({graph}, {{}}).id")
    assert (deaths_until_idle(program), rt.get(run_id).status, program.effects) == (3, "completed", ["0", "1", "2"])


def test_a_graceful_shutdown_is_no_death(deploy, rt):
    program = deploy(1, grace=0)
    run_id = program("rt.submit(slow, {}).id")
    for count in (1, 2, 3):
        worker = program.start("rt.work()")
        eventually(lambda count=count: len(program.effects) == count, 30)
        worker.terminate()
        worker.communicate(timeout=30)
    (program.folder / "mended").touch()
    assert program(f"rt.wait({run_id!r}).status") == "completed"


def test_none_is_no_limit(deploy, rt):
    program = deploy(None)
    run_id = program("rt.submit(guilty, {}).id")
    assert deaths_until_idle(program, most=6) is None
    (program.folder / "mended").touch()
    assert program(f"rt.wait({run_id!r}).status") == "completed"


@pytest.mark.parametrize(("graph", "node"), [("routed", START), ("routed_later", "first")])
def test_a_queued_run_whose_router_kills_fails_too(deploy, rt, graph, node):
    program = deploy(2)
    run_id = program(f"rt.submit({graph}, {{}}).id")
    assert deaths_until_idle(program) == 3
    assert rt.get(run_id).error.startswith(f"CrashLimit: The process died 3 times in the router after {node!r}")
    (program.folder / "mended").touch()
    assert (program(f"rt.resume({run_id!r}).status"), rt.verify()) == ("completed", [])


@pytest.mark.parametrize("graph", ["graph", "stepping", "parent"])
def test_a_run_that_only_waited_to_retry_through_two_deaths_does_not_stop_the_worker(app, rt, graph):
    program = app(
        """
        def flaky(state):
            raise ConnectionError(effect("tried"))

        def idle(state):
            pass

        async def step(state, ctx):
            await ctx.step("try", flaky, None, retry=later)

        async def delegate(state, ctx):
            await ctx.run(graph, {})

        later = Retry(delay=3600, max_delay=3600)
        graph, quick = one_node(flaky, retry=later), one_node(idle, "quick")
        stepping, parent = one_node(step, "stepping"), one_node(delegate, "parent")
    """,
        runtime="Runtime('workspace', [graph, quick, stepping, parent])",
    )
    run_id = program(f"rt.submit({graph}, {{}}).id")
    for _ in range(3):
        before, worker = rt.get(run_id).updated_at, program.start("rt.work()")
        eventually(lambda before=before: program.effects and rt.get(run_id).updated_at > before, 30)
        quick = program("rt.submit(quick, {}).id")
        eventually(lambda quick=quick: rt.get(quick).status == "completed", 30)
        worker.kill()
        worker.wait()
        switch.bury(worker.pid, program.folder / "workspace")

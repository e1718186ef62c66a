"""Workers that die, freeze or hog their event loop."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from perdure import Runtime
from tests.support import chain, eventually

LEASE = 1


@pytest.fixture
def fleet(app, url, ready_schema):
    return lambda source: app(
        source, runtime=f"Runtime(f'machine-{{os.getpid()}}', [graph], database={url(lease=LEASE)!r})"
    )


@pytest.fixture
def rt(workspace, url, ready_schema):
    with Runtime(workspace, database=url(lease=LEASE), grace=0.5) as runtime:
        yield runtime


PAYS_THEN_DIES = """
def node(state, ctx):
    ctx.step("pay", effect, "paid")
    die_once()
    return {"log": [ctx.step("ship", effect, "shipped")]}
graph = one_node(node)
"""


@pytest.mark.parametrize("successor", ["rt.recover()", "rt.work(until_idle=True)", "rt.wait(rt.runs()[0].id)"])
def test_a_dead_workers_run_is_taken_over_with_no_operator(fleet, successor):
    program = fleet(PAYS_THEN_DIES)
    program.killed("rt.run(graph, {})")
    assert program(f"[{successor}, rt.runs()[0].status][1]") == "completed"
    assert program.effects == ["paid", "shipped"]


# It freezes itself in the middle of a node, so that on waking it goes straight to what comes next.
FREEZES = """
def freeze_once():
    if not os.path.exists("froze"):
        Path("froze").touch()
        signal.raise_signal(signal.SIGSTOP)

async def mark():
    effect(os.getpid())

async def node(state, ctx):
    freeze_once()
    await ctx.step("mark", mark, idempotent={idempotent})
    return {{"log": [os.getpid()]}}
graph = one_node(node)
"""


def freeze_and_thaw(program, tmp_path):
    frozen = program.start("rt.run(graph, {}).state.log")
    eventually((tmp_path / "froze").exists)
    heir, log = program("[os.getpid(), rt.wait(rt.runs()[0].id).state.log]")
    frozen.send_signal(signal.SIGCONT)
    assert program.result(frozen) == log == [heir]
    return heir


@pytest.mark.parametrize("idempotent", [False, True])
def test_a_thawed_worker_commits_nothing_and_starts_no_step(fleet, tmp_path, rt, idempotent):
    program = fleet(FREEZES.format(idempotent=idempotent))
    heir = freeze_and_thaw(program, tmp_path)
    assert (program.effects, rt.verify()) == ([str(heir)], [])


def test_without_its_own_deadline_a_thawed_worker_starts_an_idempotent_step(fleet, tmp_path):
    careless = "from perdure_checkpoint.postgres.leases import Leases\nLeases.has_lease = lambda *_: True\n"
    program = fleet(careless + FREEZES.format(idempotent=True))
    freeze_and_thaw(program, tmp_path)
    assert len(program.effects) == 2


def test_a_runtime_that_was_taken_for_dead_goes_on_as_a_new_owner(rt, postgres, schema):
    graph = chain(lambda state: {"total": 1})
    rt.run(graph, {})
    [(before,)] = postgres.sql(f"DELETE FROM {schema}.owners RETURNING token")
    eventually(lambda: not rt._async._backend.has_lease(before))
    assert rt.run(graph, {}).status == "completed"
    assert postgres.sql(f"SELECT token <> %s FROM {schema}.owners", before) == [(True,)]


def test_a_node_that_hogs_the_event_loop_keeps_its_lease(fleet):
    program = fleet(f"""
        async def node(state):
            effect("began")
            time.sleep({2 * LEASE})
            end = time.monotonic() + {LEASE / 2}
            while time.monotonic() < end:
                pass
        graph = one_node(node)
    """)
    rival = program.start("[until('effects'), rt.wait(rt.runs()[0].id).status][1]")
    assert program("rt.run(graph, {}).status") == program.result(rival) == "completed"
    assert program.effects == ["began"]


def test_a_worker_that_freezes_inside_a_transaction_holds_others_up_for_one_lease(fleet, rt, tmp_path):
    program = fleet("""
        graph = one_node(lambda state: None)
        def freeze_with_the_lock(backend):
            backend.signal("t", "go", b'"lost"', 0)
            Path("froze").touch()
            signal.raise_signal(signal.SIGSTOP)
    """)
    frozen = program.start("(b := rt._async._backend).transact(lambda: freeze_with_the_lock(b))")
    eventually((tmp_path / "froze").exists)
    run = rt.run(chain(lambda state, ctx: {"value": ctx.wait_for("go")}), {}, thread="t")
    assert (run.status, frozen.poll()) == ("waiting", None)


def test_a_transaction_that_no_timeout_would_end_is_ended_with_its_owners_lease(rt, postgres, schema):
    """As when a process freezes halfway through sending a long message."""
    postgres.sql(f"INSERT INTO {schema}.owners VALUES ('stuck', %s, now() + interval '0.5 s')", schema)
    stuck = postgres.connect(application_name=schema)
    stuck.execute(f"INSERT INTO {schema}.threads VALUES ('t')")
    assert rt.run(chain(lambda state: None), {}, thread="t").status == "completed"
    stuck.close()


def test_a_thread_that_outlives_its_runtime_keeps_its_token_until_it_ends(url, workspace, postgres, schema, tmp_path):
    def slow():
        (tmp_path / "began").touch()
        eventually((tmp_path / "end").exists)

    async def node(state, ctx):
        await ctx.step("slow", slow)

    graph = chain(node)
    with ThreadPoolExecutor() as pool, Runtime(workspace, database=url(lease=LEASE), grace=0) as rt:
        pool.submit(rt.run, graph, {})
        eventually((tmp_path / "began").exists)
    time.sleep(1.4 * LEASE)
    with Runtime(workspace, [graph], database=url(lease=LEASE)) as rt:
        [run] = rt.recover()
        assert "still running" in run.questions[0].prompt
    (tmp_path / "end").touch()
    eventually(lambda: not postgres.sql(f"SELECT 1 FROM {schema}.owners"))

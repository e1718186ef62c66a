import os
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from perdure import InvalidInput, NotFound, Runtime, StorageError, ThreadBusy
from tests.support import chain, eventually, failure, says, wired

TYPED = """
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum

class Size(Enum):
    SMALL, LARGE = 1, 2

@dataclass(frozen=True)
class Line:
    price: Decimal
    size: Size

class Cart(BaseModel):
    lines: Annotated[list[Line], append] = []
    by_size: dict[Size, set[Line]] = {}
    reply: str = ""

def add_line(price):
    return lambda state: {"lines": [Line(Decimal(price), Size.LARGE)]}

def confirm(state, ctx):
    ctx.step("reserve", effect, "reserved")
    return {"reply": ctx.ask("Sure?")}

def index(state):
    while not rt.questions():
        time.sleep(0.01)
    return {"by_size": {Size.LARGE: set(state.lines)}}

graph = Graph("cart", Cart)
for name, fn in dict(one=add_line("1.10"), confirm=confirm, index=index, join=add_line("2.20")).items():
    graph.add_node(name, fn)
for a, b in [(START, "one"), ("one", "confirm"), ("one", "index"), ("confirm", "join"), ("index", "join")]:
    graph.add_edge(a, b)
"""


def asks(name="asks"):
    return chain(says("first"), lambda state, ctx: {"log": [ctx.ask("Word?")]}, name=name)


def bulky(name="bulky"):
    return chain(lambda state: {"value": os.urandom(50_000).hex()}, name=name)


def size(workspace):
    return sum(path.stat().st_size for path in workspace.glob("checkpoints.db*"))


def alter(workspace, sql):
    with closing(sqlite3.connect(workspace / "checkpoints.db")) as con, con:
        assert con.execute(sql).rowcount


def test_scenario_19_a_waiting_run_is_pruned_without_its_code_and_goes_on(app, rt):
    cart = app(TYPED)
    run, question, state = cart("[(run := rt.run(graph, {}, thread='t')).id, run.questions[0].id, repr(run.state)]")
    assert rt.prune(keep_last=1) == 2
    assert [checkpoint.node for checkpoint in rt.checkpoints("t")] == ["index"]
    before, status, after = cart(
        f"[repr(rt.get({run!r}).state), (run := rt.answer({question!r}, 'yes')).status, repr(run.state)]"
    )
    assert (before, status) == (state, "completed")
    line = "Line(price=Decimal('2.20'), size=<Size.LARGE: 2>)"
    assert after == state.replace(")], by_size", f"), {line}], by_size").replace("reply=''", "reply='yes'")
    assert cart.effects == ["reserved"]
    assert rt.verify() == []


def test_prune_keeps_the_last_checkpoints_and_they_can_be_forked(rt):
    graph = wired("START>a>b")
    runs = [rt.run(graph, {}, thread="t") for _ in range(3)]
    before = rt.checkpoints("t")
    assert [rt.prune(keep_last=count) for count in (20, 9, 5, 5, 4)] == [0, 0, 4, 0, 1]
    assert [(c.id, c.node, c.state, c.created_at) for c in rt.checkpoints("t")] == [
        (c.id, c.node, c.state, c.created_at) for c in before[-4:]
    ]
    assert rt.fork(before[-4].id).state == runs[1].state
    with pytest.raises(NotFound, match="pruned"):
        rt.fork(before[-5].id)
    assert [(run.status, run.state) for run in rt.runs(thread="t")[1:]] == [
        *(("completed", runs[1].state), ("completed", None))
    ]
    assert rt.run(graph, {}, thread="t").state.log == list("ab" * 4)


def test_prune_by_age_drops_nothing_younger(workspace):
    now = [0.0]
    with Runtime(workspace, clock=lambda: now[0]) as rt:
        for now[0] in (100, 200, 300):
            rt.run(chain(says("a")), {}, thread="t")
        assert rt.prune(older_than=150, keep_last=5) == 1
        assert rt.prune(older_than=timedelta(days=1)) == 0
        assert rt.prune(older_than=datetime.fromtimestamp(150, UTC)) == 1
        assert rt.prune(older_than=150) == 0
        assert [checkpoint.created_at.timestamp() for checkpoint in rt.checkpoints("t")] == [200, 200, 300, 300]
        now[0] = 1000
        assert rt.prune(older_than=0) == 3


@pytest.mark.parametrize(
    "options", [{}, {"keep_last": 0}, {"keep_last": 1.5}, {"older_than": -1}, {"older_than": "3d"}]
)
def test_prune_refuses_what_it_cannot_read(rt, options):
    with pytest.raises(InvalidInput):
        rt.prune(**options)


def test_prune_leaves_a_parent_the_results_of_its_children(rt):
    memory = chain(says("seen"), name="memory")

    def parent(state, ctx):
        runs = [ctx.run(memory, {}, thread="shared"), ctx.run(memory, {}, thread="shared"), ctx.run(memory, {})]
        return {"log": [ctx.ask("Word?"), *(len(run.state.log) for run in runs)]}

    run = rt.run(chain(parent), {})
    rt.run(memory, {}, thread="shared")
    rt.prune(keep_last=1)
    assert rt.answer(run.questions[0].id, "word").state.log == ["word", 1, 2, 1]
    rt.prune(keep_last=1)
    assert [len(rt.checkpoints(run.thread)) for run in rt.runs()] == [1] * 5


def test_a_failed_run_resumes_after_a_prune(rt):
    run = failure(rt.run, chain(says("a"), says("b"), lambda state: {"total": 6 // state.value}), {"value": 0}).run
    assert rt.prune(keep_last=1) == 2
    assert rt.resume(run.id, update={"value": 2}).state.total == 3


@pytest.mark.sqlite_only
def test_prune_and_delete_give_the_disk_space_back(rt, workspace):
    for _ in range(30):
        rt.run(bulky(), {}, thread="pruned")
        rt.run(wired("START>child", child=bulky()), {}, thread="deleted")
    assert size(workspace) > 9_000_000
    assert rt.delete_thread("deleted") == 60
    assert 3_000_000 < size(workspace) < 5_000_000
    rt.prune(keep_last=1)
    assert size(workspace) < 700_000
    assert (len(rt.runs()), rt.verify()) == (30, [])


def test_a_thread_that_is_needed_is_not_deleted(rt):
    run = rt.run(wired("START>done>child", done=chain(says("done")), child=asks()), {}, thread="t")
    for listed in rt.runs():
        with pytest.raises(ThreadBusy, match=run.id):
            rt.delete_thread(listed.thread)
    rt.cancel(run.id)
    assert (rt.delete_thread("t"), rt.runs()) == (3, [])
    with pytest.raises(NotFound):
        rt.delete_thread("t")


def test_a_deleted_threads_name_starts_afresh_and_offsets_keep_rising(rt):
    graph = chain(says("a"), lambda state, ctx: {"log": [ctx.wait_for("go")]})
    for value in ("used", "left over"):
        rt.signal("t", "go", value)
    last = list(rt.stream(graph, {}, thread="t"))[-1]
    rt.delete_thread("t")
    events = list(rt.stream(graph, {}, thread="t"))
    assert events[0].offset > last.offset
    assert [(run.status, run.state.log) for run in rt.runs()] == [("waiting", ["a"])]


def test_a_thread_that_has_only_signals_can_be_deleted(rt):
    rt.signal("typo", "go")
    assert rt.delete_thread("typo") == 0
    assert rt.run(chain(lambda state, ctx: ctx.wait_for("go")), {}, thread="typo").status == "waiting"


def test_backups_prunes_and_verifies_under_load_see_whole_moments(rt, tmp_path):
    stop, turns = threading.Event(), [0, 0, 0]
    graph = wired("START>a>child>b", child=chain(says("child")))

    def load(number):
        while not stop.is_set():
            rt.run(graph, {}, thread=f"t{number}")
            turns[number] += 1
            rt.store.put(("turns",), f"t{number}", turns[number])

    with ThreadPoolExecutor() as pool:
        loads = [pool.submit(load, number) for number in range(3)]
        try:
            for number in range(3):
                eventually(lambda number=number: min(turns) > 2 * number)
                rt.backup(tmp_path / f"copy{number}")
                rt.prune(keep_last=2)
                assert rt.verify() == []
        finally:
            stop.set()
    assert [load.result() for load in loads] == [None] * 3
    for number in range(3):
        with Runtime(tmp_path / f"copy{number}", [graph]) as copy:
            assert copy.verify() == []
            assert {run.status for run in copy.recover()} <= {"completed"}
            for thread in ("t0", "t1", "t2"):
                runs = copy.runs(thread=thread)
                assert runs[0].state.log == ["a", "child", "b"] * len(runs)
                assert len(runs) - (copy.store.get(("turns",), thread) or 0) in (0, 1)


@pytest.mark.sqlite_only
def test_a_backup_overwrites_nothing(rt, workspace, tmp_path):
    (tmp_path / "file").write_text("mine")
    for taken in (workspace, tmp_path / "file"):
        with pytest.raises(InvalidInput, match="exists already"):
            rt.backup(taken)
    with pytest.raises(StorageError, match="Cannot write"):
        rt.backup(tmp_path / "file" / "inside")
    assert (tmp_path / "file").read_text() == "mine"


@pytest.mark.parametrize(
    "sql",
    [
        "UPDATE records SET body = replace(body, 'first', 'frost') WHERE run = 1",
        "DELETE FROM records WHERE run = 1 AND seq = 6",
        "DELETE FROM records WHERE id = (SELECT max(id) FROM records WHERE run = 1)",
        "UPDATE snapshots SET body = replace(body, 'asks', 'axes') WHERE thread = 'damaged'",
        "DELETE FROM snapshots WHERE thread = 'damaged'",
        "UPDATE mail SET payload = '\"forged\"'",
    ],
)
@pytest.mark.sqlite_only
def test_verify_names_the_damaged_thread_which_can_then_be_deleted(workspace, sql):
    with Runtime(workspace) as rt:
        damaged, sound = (rt.run(asks(), {}, thread=thread) for thread in ("damaged", "sound"))
        if "snapshots" in sql:
            rt.prune(keep_last=1)
    with Runtime(workspace) as without_code:
        without_code.answer(damaged.questions[0].id, "word")
        assert without_code.verify() == []
    alter(workspace, sql)
    with Runtime(workspace, [asks()]) as rt:
        [problem] = rt.verify()
        assert (problem.thread, "damaged at position" in problem.message) == ("damaged", True)
        assert rt.recover() == []
        rt.prune(keep_last=1)
        assert [problem.thread for problem in rt.verify()] == ["damaged"]
        assert rt.answer(sound.questions[0].id, "word").status == "completed"
        rt.cancel(damaged.id)
        rt.delete_thread("damaged")
        assert rt.verify() == []


@pytest.mark.parametrize("table", ["runs", "runs_by_thread", "records", "store_items"])
@pytest.mark.sqlite_only
def test_verify_reports_a_wrecked_page_and_does_not_raise(workspace, table):
    with Runtime(workspace) as rt:
        rt.run(asks(), {})
        rt.store.put(("a",), "b", 1)
    with closing(sqlite3.connect(workspace / "checkpoints.db")) as con:
        [(page,)] = con.execute("SELECT rootpage FROM sqlite_master WHERE name = ?", (table,))
    with (workspace / "checkpoints.db").open("r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(b"\xff" * 4096)
    with Runtime(workspace) as rt:
        assert any("damaged" in problem.message for problem in rt.verify())


def test_a_failed_parent_is_not_deleted_from_under_a_child_that_waits_on_a_named_thread(rt):
    child = chain(lambda state, ctx: {"value": ctx.ask("Sure?")}, name="child")

    def broken(state):
        eventually(rt.questions)
        raise ValueError

    def call(state, ctx):
        ctx.run(child, {}, thread="named")

    root = failure(rt.run, wired("START>call START>broken", call=call, broken=broken), {}, thread="parent").run
    with pytest.raises(ThreadBusy, match=f"Cancel run {root.id} first"):
        rt.delete_thread("parent")
    rt.cancel(root.id)
    assert (rt.delete_thread("parent"), rt.questions()) == (1, [])
    assert rt.answer(rt.run(child, {}, thread="named").questions[0].id, "yes").state.value == "yes"

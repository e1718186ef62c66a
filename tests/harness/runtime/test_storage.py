import enum
import os
import sys
from typing import Annotated

import apsw
import pytest
from pydantic import BaseModel

from perdure import (
    END,
    CorruptJournal,
    IncompatibleGraph,
    Limits,
    NewerFormat,
    Runtime,
    StorageError,
)
from perdure_checkpoint.journal.writer import Position
from perdure_checkpoint.opening import open_backend
from perdure_checkpoint.sqlite.backend import SqliteBackend
from perdure_checkpoint.storage.rows import checksum
from tests.support import State, chain, says, stored, wired


def looping(node, turns, state=State):
    graph = chain(node, state=state)
    graph.add_conditional_edges("node0", lambda state: "node0" if state.total < turns else END, ["node0"])
    return graph


def message(state):
    return os.urandom(500).hex()


@pytest.mark.parametrize(
    "turn",
    [
        lambda state: {"total": 1, "log": [message(state)]},
        lambda state: {"total": 1, "value": [*(state.value or ()), message(state)]},
    ],
    ids=["reducer", "whole list"],
)
def test_scenario_18_storage_grows_with_the_turns_and_no_faster(tmp_path, turn, database_kind):
    sizes = []
    for turns in (150, 1500) if database_kind == "sqlite" else (50, 500):
        with Runtime(workspace := tmp_path / str(turns)) as rt:
            rt.run(looping(turn, turns), {})
        if database_kind == "sqlite":
            sizes.append(sum(path.stat().st_size for path in workspace.rglob("*") if path.is_file()))
        else:
            tables = "pg_class WHERE relnamespace = current_schema()::regnamespace AND relkind = 'r'"
            sizes.append(stored(workspace, f"SELECT sum(pg_total_relation_size(oid)) FROM {tables}")[0][0])
    assert sizes[1] < 11 * sizes[0]
    if database_kind == "sqlite":
        assert sizes[1] < turns * 2000
    else:  # where the empty tables alone weigh a megabyte
        assert sizes[1] - sizes[0] < (turns - 50) * 2500


def test_loading_a_long_thread_reads_only_its_last_snapshot_and_a_little_more(rt, workspace):
    run = rt.run(looping(lambda state: {"total": 1}, 1500), {})
    backend = open_backend(workspace)
    read, snapshots = backend.read(run.id), backend.snapshots(run.thread)
    backend.close()
    [(journal,)] = stored(workspace, "SELECT sum(length(body)) FROM records")
    assert sum(len(record.body) for record in read.records) < 40_000 < journal / 4
    assert sum(len(snapshot.body) for snapshot in snapshots) < journal / 2
    assert rt.get(run.id).state.total == 1500


def test_scenario_20_values_keep_their_types_across_a_restart(app):
    run = app(
        """
        import enum
        from datetime import datetime
        from decimal import Decimal
        from zoneinfo import ZoneInfo

        class Colour(enum.Enum):
            RED = 1

        class Animal(BaseModel):
            name: str

        class Dog(Animal):
            tricks: tuple[str, ...]

        class Rich(BaseModel):
            colour: Colour
            tags: set[int]
            pair: tuple[int, str]
            price: Decimal
            when: datetime
            raw: bytes
            by_id: dict[int, str]
            pet: Animal
            anything: Any
            seen: str = ""

        values = dict(
            colour=Colour.RED, tags={1, 2}, pair=(1, "a"), price=Decimal("1.50"), raw=b"\\xff\\x00", by_id={7: "x"},
            when=datetime(2026, 10, 25, 2, 30, tzinfo=ZoneInfo("Europe/Paris"), fold=1),
            pet=Dog(name="Rex", tricks=("sit",)), anything=[Colour.RED, {(1, 2): frozenset([Decimal(3)])}],
        )
        graph = one_node(lambda state, ctx: {"seen": ctx.ask("go?") and repr(state)}, state=Rich)
    """,
        fresh=True,
    )
    original = run("rt.run(graph, values) and repr(Rich(**values))")
    assert run("rt.answer(rt.questions()[0].id, 'yes').state.seen") == original
    run.fresh = False  # the answer has come through a new interpreter, and reading needs only a new process
    run.fresh = False  # the fork server is yet another interpreter
    assert run("repr(rt.runs()[0].state.model_copy(update={'seen': ''}))") == original


class Colour(enum.Enum):
    RED = "red"


class Painted(BaseModel):
    colour: Colour = Colour.RED


def test_scenario_22_a_class_that_the_graph_does_not_know_is_refused_and_not_imported(workspace, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("class Trap: pass")
    monkeypatch.syspath_prepend(tmp_path)
    graph = chain(lambda state, ctx: ctx.ask("go?") and None, state=Painted)
    with Runtime(workspace) as rt:
        run = rt.run(graph, {})
    digest = Position.start(run.thread).digest
    for record_id, body in stored(workspace, "SELECT id, body FROM records ORDER BY id"):
        body = body.replace(f"{__name__}.Colour".encode(), b"planted.Trap")
        digest = checksum(digest, body)
        stored(workspace, "UPDATE records SET body = ?, digest = ? WHERE id = ?", body, digest, record_id)
    stored(workspace, "UPDATE runs SET digest = ?", digest)
    with Runtime(workspace, [graph]) as rt:
        with pytest.raises(IncompatibleGraph, match=r"planted\.Trap is not known"):
            rt.answer(run.questions[0].id, "yes")
        assert rt.questions() == run.questions
    assert "planted" not in sys.modules


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("UPDATE records SET body = replace(body, '1000', '9900') WHERE run = 1", "position 1: a record was altered"),
        ("DELETE FROM records WHERE run = 1 AND seq = 2", "position 2: a record is missing"),
        ("UPDATE records SET id = -id WHERE run = 1 AND seq = 3", "position 3"),
        ("DELETE FROM records WHERE run = 1 AND seq > 3", "position 4: .* last records are missing"),
    ],
    ids=["altered", "missing", "moved", "truncated"],
)
@pytest.mark.sqlite_only
def test_damage_is_reported_before_any_effect_and_spares_other_threads(workspace, damage, message):
    paid = []
    graph = chain(lambda state, ctx: ctx.ask("pay?", bool) and ctx.step("pay", paid.append, state.total))
    with Runtime(workspace) as rt:
        damaged, healthy = (rt.run(graph, {"total": 1000}, thread=name) for name in ("damaged", "healthy"))
    stored(workspace, damage)
    with Runtime(workspace, [graph]) as rt:
        with pytest.raises(CorruptJournal, match=f"thread 'damaged' is damaged at {message}"):
            rt.answer(damaged.questions[0].id, True)
        assert rt.answer(healthy.questions[0].id, True).status == "completed"
    assert paid == [1000]


@pytest.mark.sqlite_only
def test_an_answer_altered_on_its_way_is_caught(workspace):
    graph = chain(lambda state, ctx: {"total": ctx.ask("how much?", int)})
    with Runtime(workspace) as rt:
        run = rt.run(graph, {})
    with Runtime(workspace) as rt:
        rt.answer(run.questions[0].id, 1000)
    stored(workspace, "UPDATE mail SET payload = '9900'")
    with Runtime(workspace, [graph]) as rt, pytest.raises(CorruptJournal, match="answer on its way"):
        rt.resume(run.id)


@pytest.mark.sqlite_only
def test_a_damaged_snapshot_falls_back_to_the_journal(rt, workspace, caplog):
    run = rt.run(looping(lambda state: {"total": 1}, 400), {}, limits=Limits(steps=None))
    assert stored(workspace, "UPDATE snapshots SET body = replace(body, 'total', 'value') RETURNING seq")
    assert rt.get(run.id).state == State(total=400)
    assert "damaged snapshot" in caplog.text


class Custom(BaseModel):
    best: Annotated[int, max] = 0
    pet: Painted | None = None


def test_the_journal_is_readable_and_answerable_without_the_code(workspace):
    graph = wired(
        "START>a>join START>b>join",
        state=Custom,
        a=lambda state: {"best": 3, "pet": Painted()},
        b=lambda state: {"best": 7},
        join=lambda state, ctx: {"best": ctx.ask("more?", int)},
    )
    with Runtime(workspace) as rt:
        rt.run(graph, {}, thread="t")
    with Runtime(workspace) as bare:
        [run] = bare.runs(status="waiting")
        assert run.state == {"best": 7, "pet": {"colour": "red"}}
        assert sorted(checkpoint.state["best"] for checkpoint in bare.checkpoints("t")) == [0, 3, 7]
        assert bare.answer(run.questions[0].id, 9).questions == []
        assert bare.recover() == []
    with Runtime(workspace, [graph]) as rt:
        assert [run.state.best for run in rt.recover()] == [9]


def foreign(path):
    con = apsw.Connection(str(path))
    con.execute("CREATE TABLE theirs (x)")
    con.close()


def newer(path):
    Runtime(path.parent).close()
    stored(path.parent, "PRAGMA user_version = 99")


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda path: path.write_text("notes\n" * 100), StorageError, "not a SQLite database"),
        (foreign, StorageError, "not a Perdure checkpoint database"),
        (newer, NewerFormat, "format version 99, and this Perdure reads up to version 2"),
    ],
    ids=["text", "foreign", "newer"],
)
@pytest.mark.sqlite_only
def test_a_file_that_is_not_ours_is_refused_untouched(workspace, make, error, message):
    workspace.mkdir()
    make(workspace / "checkpoints.db")
    before = {path: path.is_file() and path.read_bytes() for path in workspace.rglob("*")}
    with pytest.raises(error, match=message):
        Runtime(workspace)
    assert {path: path.is_file() and path.read_bytes() for path in workspace.rglob("*")} == before


@pytest.mark.sqlite_only
def test_a_workspace_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match=r"Cannot create the folder .*file"):
        Runtime(tmp_path / "file" / "workspace")


@pytest.mark.sqlite_only
def test_a_full_disk_loses_nothing_and_the_run_goes_on_once_there_is_room(app):
    run = app("""
        import resource
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)

        def room(size):
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

        def node(state, ctx):
            ctx.step("pay", effect, "paid")
            if not os.path.exists("filled"):
                Path("filled").touch()
                room(os.path.getsize("workspace/checkpoints.db-wal"))
            return {"log": ["done"]}

        def scenario(rt):
            try:
                rt.run(graph, {})
            except StorageError as error:
                room(resource.RLIM_INFINITY)
                return ["checkpoints.db" in str(error), [run.state.log for run in rt.recover()]]

        graph = one_node(node)
    """)
    assert run("scenario(rt)") == [True, [["done"]]]
    assert run.effects == ["paid"]


def test_the_journal_is_synced_on_every_commit(workspace):
    backend = SqliteBackend(workspace)
    with backend.database.connection() as con:
        assert (con.pragma("journal_mode"), con.pragma("synchronous")) == ("wal", 2)
    backend.close()


def test_parallel_tasks_share_commits(rt):
    graph = wired(" ".join(f"START>n{i}" for i in range(100)), **{f"n{i}": _async(says(i)) for i in range(100)})
    commits = {event.at for event in rt.events(rt.run(graph, {}).id)}
    assert len(commits) < 10


def _async(fn):
    async def node(state):
        return fn(state)

    return node

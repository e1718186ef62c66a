import shutil
from contextlib import closing

import apsw
import pytest

from perdure import CorruptJournal, QuestionEvent, Runtime, StorageError
from perdure_checkpoint.storage.rows import checksum
from tests.faults.damage import CENTS, carry_on, flips, graph, prepare, unpaid, wrong_payments

pytestmark = pytest.mark.sqlite_only


def sql(workspace, statement, *values):
    with closing(apsw.Connection(str(workspace / "checkpoints.db"))) as con:
        con.execute(statement, values).fetchall()


def records_of(thread):
    return f"run = (SELECT n FROM runs WHERE thread = '{thread}')"


def rows_of(thread):
    return f"run_id = (SELECT id FROM runs WHERE thread = '{thread}')"


def forged(table, column, where):
    return f"UPDATE {table} SET {column} = CAST(replace({column}, '1000', '9900') AS BLOB) WHERE {where}"


def row(thread, change):
    return f"UPDATE runs SET {change} WHERE thread = '{thread}'"


def swapped(table, column, one, other):
    one, other = (f"(SELECT {'n' if column == 'run' else 'id'} FROM runs WHERE thread = '{t}')" for t in (one, other))
    return f"UPDATE {table} SET {column} = iif({column} = {one}, {other}, {one}) WHERE {column} IN ({one}, {other})"


TIMER = records_of("timer")
AMOUNT = forged("records", "body", TIMER)

# What is done, which threads it stops, and what `verify` says.
DAMAGE = {
    "an amount in a record": (AMOUNT, "timer", "position 1: a record was altered"),
    "a missing record": (f"DELETE FROM records WHERE {TIMER} AND seq = 2", "timer", "position 2: a record is missing"),
    "a record twice": (
        f"INSERT INTO records (run, seq, at, digest, body) SELECT run, seq, at, digest, body FROM records "
        f"WHERE {TIMER} AND seq = 2",
        "timer",
        "missing or out of order",
    ),
    "records in another order": (
        f"UPDATE records SET id = id + 1000 WHERE {TIMER} AND seq = 2",
        "timer",
        "position 2: a record is missing or out of order",
    ),
    "a truncated journal": (f"DELETE FROM records WHERE {TIMER} AND seq > 2", "timer", "last records are missing"),
    "journals of other threads": (swapped("records", "run", "timer", "approval"), "timer approval", "was altered"),
    "a snapshot for pruned records": (forged("snapshots", "body", "base"), "pruned", "snapshot that replaced"),
    "an approval's arguments": (forged("questions", "body", rows_of("approval")), "approval", "was altered"),
    "questions of other runs": (swapped("questions", "run_id", "approval", "kept"), "approval kept", "was altered"),
    "an answer": (forged("mail", "payload", "kind = 'answer'"), "answered", "the answer on its way"),
    "the kind of mail": ("UPDATE mail SET kind = 'request'", "answered", "on its way"),
    "mail of other runs": (swapped("mail", "run_id", "answered", "queued"), "answered queued", "on its way"),
    "a kept signal": (forged("signals", "payload", "1"), "kept", "signal 'amount' that is kept"),
    "a listener": ("UPDATE listeners SET address = '9' || address", "listener", "no signal can reach it"),
    "a queued input": (forged("mail", "payload", "kind = 'request'"), "queued", "the request on its way"),
    "a missing queued input": ("DELETE FROM mail WHERE kind = 'request'", "queued", "queued with is missing"),
    "a cancel undone": (row("cancelled", "status = 'waiting'"), "cancelled", "the journal says cancelled"),
    "a false completion": (row("timer", "status = 'completed'"), "timer", "it says completed"),
    "one under a snapshot": (row("snapshot", "status = 'completed'"), "snapshot", "it says completed"),
    "an unknown status": (row("timer", "status = 'waitinh'"), "timer", "its status was altered"),
    "a run's usage": (row("timer", "usage = '{}'"), "timer", "its usage was altered"),
    "a usage that is no JSON": (row("timer", "usage = '{'"), "timer", "its usage was altered"),
    "a run's end": (row("timer", "head = 0"), "timer", "where its journal ends"),
    "a run's time": (row("timer", "created_at = 1e300"), "timer", "one of its times"),
    "a run's root": (row("timer", "root_id = (SELECT id FROM runs WHERE thread = 'kept')"), "timer", "graph or parent"),
    "a run's graph": (row("timer", "graph = 'other'"), "timer", "graph or parent"),
    "a child's status": (row("child", "status = 'failed'"), "parent", "it says failed"),
    "a missing child": ("DELETE FROM runs WHERE thread = 'child'", "parent", "its child run"),
}


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pristine")
    return folder, prepare(folder)


@pytest.fixture
def runs(pristine, workspace):
    shutil.copytree(pristine[0], workspace)
    return pristine[1]


def only(runs, *threads):
    return {thread: runs[thread] for thread in threads}


def test_a_sound_workspace_makes_every_payment_once(workspace, runs):
    problems, errors, paid = carry_on(workspace, runs)
    assert (problems, errors, wrong_payments(paid), unpaid(paid)) == ([], {}, [], set())


@pytest.mark.parametrize("name", DAMAGE)
def test_damage_is_named_stops_its_thread_before_any_effect_and_spares_the_others(workspace, runs, name):
    statement, threads, message = DAMAGE[name]
    sql(workspace, statement)
    threads = set(threads.split())
    healthy = "listener" if "listener" not in threads else "approval"
    problems, errors, paid = carry_on(workspace, only(runs, *threads, healthy))
    assert {thread: type(error) for thread, error in errors.items()} == dict.fromkeys(threads, CorruptJournal)
    assert wrong_payments(paid) == [] and threads <= unpaid(paid) | {"cancelled"} and healthy not in unpaid(paid)
    named = {problem.thread for problem in problems if message in problem.message}
    assert named and named <= threads | {"child"}, problems


@pytest.mark.parametrize(
    ("statement", "thread", "message"),
    [
        (f"DELETE FROM questions WHERE {rows_of('approval')}", "approval", "or its answer, is missing"),
        ("DELETE FROM mail WHERE kind = 'answer'", "answered", "or its answer, is missing"),
        ("DELETE FROM listeners", "listener", "a signal that can no longer reach it"),
        (row("timer", "wake_at = 9e9"), "timer", "wakes was altered"),
        ("DELETE FROM runs WHERE thread = 'timer'", None, "records belong to is missing"),
        (row("timer", "thread = 'tamer'"), "tamer", "its id, thread, graph or parent"),
    ],
    ids=["question", "answer", "listener", "timer", "run", "thread"],
)
def test_verify_finds_what_is_missing_though_nothing_would_ever_read_it(workspace, runs, statement, thread, message):
    sql(workspace, statement)
    with Runtime(workspace) as rt:
        [problem] = rt.verify()
    assert problem.thread == thread and message in problem.message


@pytest.mark.parametrize(
    "statement",
    [
        forged("snapshots", "body", "NOT base"),
        "UPDATE snapshots SET seq = seq - 1 WHERE NOT base",
        "UPDATE snapshots SET thread = 'kept', run = (SELECT n FROM runs WHERE thread = 'kept') WHERE NOT base",
    ],
    ids=["amount", "position", "thread"],
)
def test_a_bad_snapshot_is_named_and_the_journal_is_used(workspace, runs, statement):
    sql(workspace, statement)
    [problem], errors, paid = carry_on(workspace, only(runs, "snapshot", "kept"))
    assert "damaged snapshot" in problem.message and errors == {}
    assert wrong_payments(paid) == [] and not {"snapshot", "kept"} & unpaid(paid)


def test_a_damaged_run_is_listed_and_can_be_cancelled_and_deleted(workspace, runs, caplog):
    sql(workspace, row("approval", "usage = 'x'"))
    sql(workspace, forged("questions", "body", rows_of("approval")))
    with Runtime(workspace) as rt:
        assert runs["approval"] not in {question.run_id for question in rt.questions()} and rt.questions()
        assert "neither shown nor answered" in caplog.text
        assert [run.questions for run in rt.runs(thread="approval")] == [[]]
        assert rt.cancel(runs["approval"]).status == "cancelled"
        assert rt.delete_thread("approval") == 1 and rt.verify() == []


@pytest.mark.parametrize("midway", [False, True])
def test_a_stream_shows_no_altered_question(workspace, runs, midway):
    with Runtime(workspace) as rt:
        [asked] = [event for event in rt.events(runs["approval"]) if isinstance(event, QuestionEvent)]
        sql(workspace, forged("records", "body", f"{records_of('approval')} AND instr(body, 'Allow')"))
        with pytest.raises(CorruptJournal, match="a record was altered"):
            list(rt.events(runs["approval"], after=asked.offset - 1 if midway else 0))


def test_a_thread_does_not_go_back_to_an_earlier_run(workspace):
    with Runtime(workspace, deps=[]) as rt:
        last = [rt.run(graph, {"cents": cents}, thread="t") for cents in (9900, CENTS)][-1]
    sql(workspace, "UPDATE runs SET head = 0 WHERE id = ?", last.id)
    with Runtime(workspace, deps=[]) as rt, pytest.raises(CorruptJournal):
        rt.run(graph, {}, thread="t")


@pytest.mark.parametrize("name", [b"untim", b"unti\xec"], ids=["a letter", "not UTF-8"])
def test_an_altered_table_is_called_damage(workspace, runs, name):
    path = workspace / "checkpoints.db"
    path.write_bytes(path.read_bytes().replace(b"until REAL", name + b" REAL"))
    with Runtime(workspace) as rt:
        assert "the definition of listeners was altered" in rt.verify()[0].message
        with pytest.raises(StorageError, match="restore it from a backup"):
            rt.signal("listener", "amount", CENTS)


def test_flipped_bits_in_the_file_cause_no_wrong_payment(tmp_path):
    assert [(seed, outcome) for seed, outcome in flips(tmp_path, range(8)) if outcome.startswith("WRONG")] == []


@pytest.mark.parametrize("name", ["an amount in a record", "an approval's arguments", "an answer", "a kept signal"])
def test_without_the_checksum_the_forged_amount_is_caught_getting_through(workspace, monkeypatch, name):
    monkeypatch.setattr(checksum, "__code__", (lambda previous, body: bytes(8)).__code__)
    statement, thread, _ = DAMAGE[name]
    runs = prepare(workspace)
    sql(workspace, statement)
    _, errors, paid = carry_on(workspace, only(runs, thread))
    assert errors == {} and "9900" in "".join(wrong_payments(paid))

import json
import re
import uuid

import pytest

from perdure_session import (
    CwdNotEligible,
    DamagedFile,
    FileSessionStore,
    InvalidInput,
    InvalidSessionState,
    NotStorable,
    SessionKindUnsupported,
    SessionNotFound,
    append_message,
    estimate_message_token_cost,
    load_history,
    load_history_snapshot,
    read_messages,
    rewrite_messages,
)
from tests.session.files_support import (
    MAIN,
    SAMPLES,
    VARIANTS,
    WORKER,
    contents,
    copy_sample,
    kill,
    race,
    release,
    rows,
    start,
    system,
    tree,
    user,
)

BUDGETS = [
    (MAIN, range(4), [], 0, False),
    (MAIN, range(4, 16), [2, 3, 7], 41, True),
    (MAIN, range(16, 23), [2, 3, 6, 7], 53, True),
    (MAIN, range(23, 34), [2, 3, 5, 6, 7], 60, True),
    (MAIN, range(34, 100), [2, 3, 4, 5, 6, 7], 71, True),
    (WORKER, range(4), [], 0, False),
    (WORKER, range(4, 19), [5], 4, False),
    (WORKER, [19], [4, 5], 19, False),
    (WORKER, range(20, 27), [3, 4, 5], 20, False),
    (WORKER, range(27, 36), [2, 3, 4, 5], 27, False),
    (WORKER, range(36, 100), [1, 2, 3, 4, 5], 36, False),
]


@pytest.fixture
def sample(tmp_path):
    return FileSessionStore(copy_sample("tars", tmp_path))


@pytest.fixture
def store(tmp_path):
    return FileSessionStore(tmp_path / "store")


def index_of(store):
    return store.folder / "sessions" / "sessions.json"


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_sample_store(tmp_path, variant):
    store = FileSessionStore(copy_sample("tars", tmp_path, variant))
    before = tree(tmp_path)
    assert [(each.id, each.kind) for each in store.list()] == [(MAIN, "main")]
    assert [(each.id, each.kind) for each in store.list(include_hidden=True)] == [(WORKER, "worker"), (MAIN, "main")]
    assert (store.latest().id, store.latest(include_hidden=True).id) == (MAIN, WORKER)
    assert (store.ensure_main().id, store.ensure_worker("labels").id) == (MAIN, WORKER)
    first, second = (read_messages(store.transcript_path(each)) for each in (MAIN, WORKER))
    assert [estimate_message_token_cost(each) for each in first] == [7, 21, 16, 11, 7, 12, 4]
    assert [estimate_message_token_cost(each) for each in second] == [9, 7, 1, 15, 4]
    assert first[1].content.startswith("[COMPACTION SUMMARY]") and first[2].content.startswith("## Active Plan")
    assert (first[4].role, first[4].tool_name) == ("tool", "read_file")
    assert {each.id for each in second} == {None}
    assert contents(second)[1:4] == ["소금 호밀빵", "", "塩のライ麦パンとコーヒー。"]
    assert tree(tmp_path) == before

    append_message(store.transcript_path(MAIN), user("More"))
    assert contents(read_messages(store.transcript_path(MAIN))) == [*contents(first), "More"]


@pytest.mark.parametrize(("session_id", "budgets", "numbers", "tokens", "compacted"), BUDGETS)
def test_the_sample_budgets(session_id, budgets, numbers, tokens, compacted):
    path = SAMPLES / "tars" / "sessions" / f"{session_id}.jsonl"
    kept = [read_messages(path)[number - 1] for number in numbers]
    for budget in budgets:
        assert load_history_snapshot(path, budget) == (kept, tokens, compacted)
        assert load_history(path, budget) == kept


def test_only_the_last_system_summary_and_the_plans_right_after_it_are_brought_back(tmp_path):
    summary, tasks = system("[COMPACTION SUMMARY] new"), system("## Active Session Tasks")
    between = [user("[COMPACTION SUMMARY] quoted"), system("## Active Session Tasks, later")]
    rewrite_messages(
        path := tmp_path / "t", [system("[COMPACTION SUMMARY] old"), summary, tasks, *between, user("end")]
    )
    assert contents(load_history(path, 1)) == [summary.content, tasks.content, "end"]


@pytest.mark.parametrize(("text", "units"), [("々〇𠮷ｶあᄀ", 6), ("ー。、・ｰ🙂éЖ", 1)])
def test_characters_count_by_script(text, units):
    assert {estimate_message_token_cost(user(character * 4)) for character in text} == {units}


def test_a_change_to_the_index_leaves_every_other_byte(sample):
    before = index_of(sample).read_text()
    sample.touch(MAIN)
    now = json.loads(index_of(sample).read_text())[MAIN]["updated_at"]
    assert index_of(sample).read_text() == before.replace("2026-03-02T09:21:04.5Z", now) != before
    assert sample.get(MAIN).model_extra == {"pinned_at": "2026-03-02T09:10:00Z"}


def test_a_rewrite_keeps_unknown_fields_and_nanoseconds(sample):
    path = sample.transcript_path(MAIN)
    path.write_bytes(path.read_bytes().replace(b'"role":"tool"', b'"role":"tool","mood":{"a":1},"usage":"high"'))
    path.chmod(0o600)
    before = rows(path)
    rewrite_messages(path, read_messages(path))
    assert rows(path) == before
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("index", [None, "", " \n", "{}", "null"])
def test_a_missing_or_empty_index_has_no_sessions(store, index):
    if index is not None:
        index_of(store).parent.mkdir(parents=True)
        index_of(store).write_text(index)
    assert store.list() == []
    with pytest.raises(SessionNotFound):
        store.latest()


@pytest.mark.parametrize(
    ("old", "new", "line"), [('"kind": "main",', '"kind" "main",', 5), ('"worker:labels"', "7", 24)]
)
def test_a_damaged_index_is_reported_and_never_overwritten(sample, old, new, line):
    index_of(sample).write_text(damaged := index_of(sample).read_text().replace(old, new))
    with pytest.raises(DamagedFile, match=rf"sessions\.json, line {line}:"):
        sample.rename(WORKER, "Other")
    assert index_of(sample).read_text() == damaged


def test_the_life_of_a_session(store):
    one, other = store.create("One"), store.create("")
    own = str(store.folder / "artifacts" / one.id)
    assert re.fullmatch("[0-9a-f]{16}", one.id)
    assert (one.work_dirs, one.current_dir, store.get(one.id)) == ((own,), own, one)
    assert store.latest() == other
    assert store.rename(one.id, "Renamed") == store.latest()
    child = store.create("Child", hidden=True, parent_session_id=one.id)
    assert store.create("Grandchild", parent_session_id=child.id).root_session_id == one.id
    entries = json.loads(index_of(store).read_text())
    assert list(entries) == sorted(entries)
    assert not entries[one.id].keys() & {"kind", "hidden", "parent_session_id", "goal"}
    assert store.configure(one.id, prompt_override="Be brief.").prompt_override == "Be brief."
    assert store.configure(one.id, prompt_override=None).prompt_override is None

    append_message(store.transcript_path(one.id), user("hi"))
    store.delete(one.id)
    store.delete(one.id)
    assert list(tree(store.folder)) == [index_of(store)]
    for call in (store.get, store.touch, store.clear_goal):
        with pytest.raises(SessionNotFound):
            call(one.id)


def test_unusable_values_change_nothing(sample):
    before = tree(sample.folder)
    for call in (
        lambda: sample.create("Second", kind="main"),
        lambda: sample.create(7),
        lambda: sample.rename(MAIN, " "),
        lambda: sample.configure(MAIN, title="x"),
        lambda: sample.configure(MAIN, tool_config="all"),
        lambda: sample.update_goal(MAIN, status="done"),
        lambda: sample.set_work_dirs(MAIN, "one folder"),
    ):
        with pytest.raises(InvalidInput):
            call()
    with pytest.raises(NotStorable):
        rewrite_messages(sample.transcript_path(MAIN), [user("ok"), user("bad", extra={"x": object()})])
    assert tree(sample.folder) == before


@pytest.mark.parametrize("session_id", ["../../outside", "/tmp/outside", "..\\outside", "..", "", "a\0"])
def test_an_id_never_becomes_a_path_outside_the_store(sample, tmp_path, session_id):
    (outside := tmp_path / "outside.jsonl").write_text("keep")
    entries = json.loads(index_of(sample).read_text())
    index_of(sample).write_text(json.dumps({session_id: entries[MAIN] | {"id": session_id}}))
    with pytest.raises(InvalidInput):
        sample.transcript_path(session_id)
    sample.delete(session_id)
    assert outside.read_text() == "keep" and sample.list() == []


def test_the_current_folder_stays_within_the_working_folders(store, tmp_path):
    (project := tmp_path.resolve() / "project").mkdir()
    (project / "exit").symlink_to(tmp_path)
    (tmp_path / "alias").symlink_to(project)
    session = store.create("One")
    assert store.set_work_dirs(session.id, [tmp_path / "alias", project]).work_dirs == (
        *session.work_dirs,
        str(project),
    )
    assert store.set_current_dir(session.id, tmp_path / "alias" / "src").current_dir == str(project / "src")
    for outside in (project / "..", project / "exit", f"{project}-other"):
        with pytest.raises(CwdNotEligible):
            store.set_current_dir(session.id, outside)
    assert store.set_current_dir(session.id, "").current_dir == session.current_dir
    store.set_current_dir(session.id, project)
    assert store.set_work_dirs(session.id, []).current_dir == session.current_dir


def test_goals(sample):
    assert sample.get(MAIN).goal.description == "Plan the Saturday bake"
    plain = sample.create("Plain").id
    limits = [sample.set_goal(plain, "Bake", max_auto_continues=n).goal.max_auto_continues for n in (0, 5, 99)]
    assert limits == [3, 5, 20]
    goal = sample.update_goal(plain, status="exhausted", auto_continue_count=20).goal
    assert (goal.description, goal.status, goal.auto_continue_count) == ("Bake", "exhausted", 20)
    assert sample.clear_goal(plain).goal is None
    with pytest.raises(InvalidSessionState):
        sample.update_goal(plain, status="satisfied")
    with pytest.raises(SessionKindUnsupported):
        sample.set_goal(WORKER, "Bake")


def test_appending_creates_the_file_and_assigns_missing_ids(tmp_path):
    path = tmp_path / "new" / "t.jsonl"
    assert read_messages(path) == []
    stored = [append_message(path, message) for message in (user("a"), user("b"), user("c", id="mine"))]
    assert read_messages(path) == stored
    assert uuid.UUID(stored[0].id).version == 7 and stored[0].id < stored[1].id and stored[2].id == "mine"
    assert list(rows(path)[0]) == ["id", "role", "content", "timestamp"]


@pytest.mark.parametrize(
    "bad",
    [
        b"{oops}",
        b'{"role":"us',
        b"[]",
        b'{"role":"user","content":"x"}',
        b'{"role":"u","content":"","timestamp":"May"}',
    ],
)
def test_other_damage_raises_with_its_line(sample, bad):
    path = sample.transcript_path(WORKER)
    path.write_bytes(path.read_bytes() + bad + b"\n")
    with pytest.raises(DamagedFile, match=rf"{WORKER}\.jsonl, line 7:"):
        read_messages(path)


def test_appending_discards_nothing_but_a_torn_line(tmp_path):
    (path := tmp_path / "t.jsonl").write_bytes(joined := b'{"role":"user"}{"role":"us')
    append_message(path, user("next"))
    assert path.read_bytes().startswith(joined + b"\n")


def test_racing_processes_share_one_main_session_and_lose_nothing(store):
    code = """
        store = FileSessionStore(sys.argv[1])
        main, worker = store.ensure_main(), store.ensure_worker("shop")
        for number in range(10):
            store.create(sys.argv[2])
            append_message(store.transcript_path(main.id), Message(role=sys.argv[2], content=str(number) * 9000))
        print(main.id, worker.id, worker.title, worker.hidden)
    """
    [printed] = set(race(code, 4, store.folder))
    assert printed.endswith("worker:shop True")
    assert len(store.list(include_hidden=True)) == 42
    assert len({(each.role, each.content) for each in read_messages(store.transcript_path(printed[:16]))}) == 40


def test_a_rewrite_is_seen_whole_even_when_its_writer_is_killed(tmp_path):
    code = """
        for number in range(10**9):
            rewrite_messages(sys.argv[1], [Message(role="user", content=str(number) * 2000)] * 50)
            if not number:
                print(flush=True)
    """
    release(writer := start(code, path := tmp_path / "t.jsonl"))
    try:
        writer.stdout.readline()
        seen = [contents(read_messages(path)) for _ in range(60)]
    finally:
        kill(writer)
    assert {(len(each), len(set(each))) for each in [*seen, contents(read_messages(path))]} == {(50, 1)}
    rewrite_messages(path, [])
    assert tree(tmp_path) == {path: b""}

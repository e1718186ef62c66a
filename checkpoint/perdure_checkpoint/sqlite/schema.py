"""The tables of `checkpoints.db`.

records     the journal, and the only source for resuming
snapshots   shortcuts through it
runs        an index of the journal, which also holds each run's owner: the fence that every commit checks
questions   an index of what runs have asked, where racing answers meet
mail        answers, signals and late results on their way into a journal
listeners   calls that wait for a signal
signals     signals that no call has taken yet, or that a run has yet to act on
schedules   what is submitted by the clock
notices     the outbox, which is filled once `subscription` has its row
dropped     the queued runs that ended with no record, which history would otherwise not hear of

run_labels      an index of runs and of the queue, by label
question_terms  an index of the open questions

store_items    the key-value store
store_vectors  its embeddings, in an ordinary table so that the file needs no extension to open, change or copy
store_state    one row: what outlives the store's items
"""

from ..storage import TRIGGERS
from .database import Schema

_JOURNAL = """
CREATE TABLE runs (
    n INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    thread TEXT NOT NULL,
    graph TEXT NOT NULL,
    signature TEXT NOT NULL,
    root_id TEXT NOT NULL,
    created_at REAL NOT NULL,
    updated_at REAL NOT NULL,
    status TEXT NOT NULL,
    parent_id TEXT,
    address TEXT,
    owner TEXT,
    head INTEGER NOT NULL,
    digest BLOB NOT NULL,
    usage TEXT NOT NULL,
    wake_at REAL,
    error TEXT,
    checksum BLOB NOT NULL,
    usage_checksum BLOB NOT NULL,
    due REAL  -- when a root run can next go on; NULL while only an outsider can move it, so that it costs nothing
);
CREATE INDEX runs_by_thread ON runs (thread);
CREATE INDEX runs_by_status ON runs (status);
CREATE INDEX runs_by_graph ON runs (graph, status);
CREATE INDEX runs_unfinished ON runs (thread) WHERE status IN ('pending', 'running', 'waiting');
CREATE INDEX runs_by_parent ON runs (parent_id, address) WHERE parent_id IS NOT NULL;
CREATE INDEX runs_by_owner ON runs (owner) WHERE owner IS NOT NULL;
CREATE INDEX runs_by_due ON runs (due) WHERE due IS NOT NULL;

CREATE TABLE records (
    id INTEGER PRIMARY KEY,
    run INTEGER NOT NULL,
    seq INTEGER NOT NULL,
    at REAL NOT NULL,
    digest BLOB NOT NULL,
    body BLOB NOT NULL
);
CREATE INDEX records_by_run ON records (run);

CREATE TABLE snapshots (
    thread TEXT NOT NULL,
    seq INTEGER NOT NULL,
    run INTEGER NOT NULL,
    record INTEGER NOT NULL,
    base INTEGER NOT NULL,
    digest BLOB NOT NULL,
    checksum BLOB NOT NULL,
    body BLOB NOT NULL,
    UNIQUE (thread, seq)
);

CREATE TABLE questions (
    n INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    run_id TEXT NOT NULL,
    address TEXT NOT NULL,
    body BLOB NOT NULL,
    created_at REAL NOT NULL,
    status TEXT NOT NULL,
    answer BLOB,
    answered_by TEXT,
    checksum BLOB NOT NULL
);
CREATE INDEX questions_by_run ON questions (run_id, address);
CREATE INDEX questions_open ON questions (n) WHERE status = 'open';

CREATE TABLE mail (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    run_id TEXT NOT NULL,
    address TEXT NOT NULL,
    kind TEXT NOT NULL,
    payload BLOB NOT NULL,
    checksum BLOB NOT NULL
);
CREATE INDEX mail_by_run ON mail (run_id);

CREATE TABLE listeners (
    n INTEGER PRIMARY KEY,
    run_id TEXT NOT NULL,
    address TEXT NOT NULL,
    thread TEXT NOT NULL,
    name TEXT NOT NULL,
    until REAL,
    checksum BLOB NOT NULL
);
CREATE INDEX listeners_by_name ON listeners (thread, name);
CREATE INDEX listeners_by_run ON listeners (run_id, address);

CREATE TABLE signals (
    n INTEGER PRIMARY KEY,
    thread TEXT NOT NULL,
    name TEXT NOT NULL,
    payload BLOB NOT NULL,
    checksum BLOB NOT NULL
);
CREATE INDEX signals_by_name ON signals (thread, name);
"""

_STORE = """
CREATE TABLE store_items (
    n INTEGER PRIMARY KEY,
    namespace BLOB NOT NULL,
    key BLOB NOT NULL,
    version INTEGER NOT NULL,
    created_at REAL NOT NULL,
    updated_at REAL NOT NULL,
    expires_at REAL,
    checksum BLOB NOT NULL,
    body BLOB NOT NULL,
    UNIQUE (namespace, key)
);
CREATE INDEX store_items_by_expiry ON store_items (expires_at) WHERE expires_at IS NOT NULL;

CREATE TABLE store_vectors (
    item INTEGER PRIMARY KEY REFERENCES store_items ON DELETE CASCADE,
    vector BLOB NOT NULL
);

CREATE TABLE store_state (
    retired_version INTEGER NOT NULL,  -- the highest that a removed item had; new items start above it
    vector_space TEXT
);
INSERT INTO store_state VALUES (0, NULL);

CREATE TRIGGER store_retire_version AFTER DELETE ON store_items BEGIN
    UPDATE store_state SET retired_version = old.version WHERE retired_version < old.version;
END;
CREATE TRIGGER store_drop_stale_vector AFTER UPDATE OF version ON store_items BEGIN
    DELETE FROM store_vectors WHERE item = old.n;
END;
"""

_VERSION_2 = """
ALTER TABLE questions ADD COLUMN expires_at REAL;
ALTER TABLE signals ADD COLUMN returned INTEGER NOT NULL DEFAULT 0;

CREATE TABLE deletions (  -- the runs that were deleted, for history to follow and for keys to avoid
    n INTEGER PRIMARY KEY,
    run_id TEXT NOT NULL,
    parent_id TEXT,
    graph TEXT NOT NULL,
    created_at REAL NOT NULL,
    head INTEGER NOT NULL,
    usage TEXT NOT NULL
);
CREATE INDEX deletions_by_run ON deletions (run_id);
ALTER TABLE signals ADD COLUMN run_id TEXT;
ALTER TABLE signals ADD COLUMN address TEXT;
CREATE INDEX signals_lent ON signals (run_id, address) WHERE run_id IS NOT NULL;
ALTER TABLE runs ADD COLUMN holds TEXT;
ALTER TABLE runs ADD COLUMN restored INTEGER NOT NULL DEFAULT 0;
ALTER TABLE runs ADD COLUMN stamp TEXT;
CREATE INDEX runs_holding ON runs (thread) WHERE holds IS NOT NULL;
ALTER TABLE runs ADD COLUMN labels TEXT;
ALTER TABLE runs ADD COLUMN priority INTEGER NOT NULL DEFAULT 0;
DROP INDEX runs_by_due;
CREATE INDEX runs_by_due ON runs (priority, due) WHERE due IS NOT NULL;
ALTER TABLE signals ADD COLUMN labels TEXT;
ALTER TABLE questions ADD COLUMN terms TEXT;

ALTER TABLE runs ADD COLUMN starter_id TEXT;
CREATE INDEX runs_by_starter ON runs (starter_id) WHERE starter_id IS NOT NULL;
ALTER TABLE runs ADD COLUMN below TEXT;
ALTER TABLE runs ADD COLUMN summed INTEGER NOT NULL DEFAULT 0;  -- 1 once it is in its parent's or starter's `below`
CREATE INDEX runs_unsummed ON runs (coalesce(parent_id, starter_id), status)
    WHERE summed = 0 AND coalesce(parent_id, starter_id) IS NOT NULL;
CREATE TABLE dropped (n INTEGER PRIMARY KEY, run_id TEXT NOT NULL);
CREATE INDEX dropped_by_run ON dropped (run_id);
CREATE TABLE steering_keys (id TEXT PRIMARY KEY, run_id TEXT NOT NULL, request TEXT NOT NULL);
CREATE INDEX steering_keys_by_run ON steering_keys (run_id);

CREATE TABLE run_labels (
    run INTEGER NOT NULL,
    name TEXT NOT NULL,
    value TEXT NOT NULL,
    rank INTEGER NOT NULL,  -- the run's priority
    next_due REAL,  -- and its due
    PRIMARY KEY (run, name)
) WITHOUT ROWID;
CREATE INDEX run_labels_by_value ON run_labels (name, value, run);
CREATE INDEX run_labels_due ON run_labels (name, value, rank DESC, next_due, run) WHERE next_due IS NOT NULL;

CREATE TABLE question_terms (question INTEGER NOT NULL, term TEXT NOT NULL, PRIMARY KEY (question, term)) WITHOUT ROWID;
CREATE INDEX question_terms_by_term ON question_terms (term, question);
CREATE INDEX questions_unindexed ON questions (n) WHERE status = 'open' AND terms IS NULL;

CREATE TABLE key_salt (salt TEXT PRIMARY KEY);
INSERT INTO key_salt VALUES (hex(randomblob(16)));
CREATE TABLE subscription (one INTEGER PRIMARY KEY, caught_up INTEGER NOT NULL);
CREATE TABLE notices (
    n INTEGER PRIMARY KEY AUTOINCREMENT,
    run_id TEXT NOT NULL,
    address TEXT NOT NULL,
    question_id TEXT,
    kind TEXT NOT NULL,
    at REAL NOT NULL,
    due REAL NOT NULL,
    tries INTEGER NOT NULL DEFAULT 0,
    retry_at REAL NOT NULL DEFAULT 0,
    owner TEXT
);
CREATE INDEX notices_by_due ON notices (due, n);
CREATE INDEX notices_by_run ON notices (run_id);
CREATE INDEX notices_by_owner ON notices (owner) WHERE owner IS NOT NULL;

CREATE TABLE schedules (
    name TEXT PRIMARY KEY,
    graph TEXT NOT NULL,
    signature TEXT NOT NULL,
    stamp TEXT NOT NULL,
    cron TEXT NOT NULL,
    tz TEXT NOT NULL,
    overlap TEXT NOT NULL,
    labels TEXT,
    request BLOB NOT NULL,
    checksum BLOB NOT NULL,
    created_at REAL NOT NULL,
    next_at REAL,
    last_at REAL NOT NULL,
    last_run_id TEXT,
    skipped INTEGER NOT NULL,
    restored INTEGER NOT NULL
);
CREATE INDEX schedules_by_time ON schedules (next_at);
""" + "".join(
    f"CREATE TRIGGER {name} AFTER {event} WHEN {condition} BEGIN {'; '.join(statements)}; END;\n"
    for name, event, condition, statements in TRIGGERS
)

# For the copy that a backup makes.
MARK_RESTORED = """
UPDATE runs SET restored = 1 WHERE parent_id IS NULL AND status NOT IN ('completed', 'cancelled');
UPDATE schedules SET restored = 1
"""

SCHEMA = Schema(
    "checkpoint database", application_id=int.from_bytes(b"PRDC"), migrations=[_JOURNAL + _STORE, _VERSION_2]
)

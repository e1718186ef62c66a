"""The tables of the history database, which the run ledger shares.

sessions, messages, tool_calls   what happened; `session_counts` keeps each status's total
spends, session_questions        what a run spent and asked, copied from its journal
search                           the word index
imports                          the messages that each imported session has already taken, and its source's details
agent_runs, workflow_runs, run_events, run_sequences, run_telemetry
teams, team_members, team_tasks
deleted_spending                 what the sessions of deleted threads spent, and the pruned sessions that had labels
spending_sums                    all spending, added up by day; `counted` and `uncounted` say what it includes
session_labels                   an index of the `labels` of sessions, kept by triggers
settings                         named integers
cursors                          how far each journal has been copied here, as JSON

Times are RFC 3339 text of one width, so they sort as text. An `owner` is the token of the process or run doing the
work; work with none is left alone by recovery. An `origin` is the checksum of the journal record that a row was copied
from.

Format 1 had no sums, and indexed less. Its rows may be too many for one transaction, so the migration only notes the
last of each table, as `old_TABLE` in `settings`, and `Store` indexes and counts them when they are first needed. The
cursor `old_runs` tells a Runtime to read their spends and questions from its journal.
"""

import re
from functools import cache

from perdure_checkpoint.sqlite import Schema

DEFAULT_FTS_SNIPPET_BYTES = 2**31 - 1  # no text is longer
FORMAT_1_SNIPPET_BYTES = 2000

# The rowid of an index entry is `session << 35 | id << 1 | is_tool_call`, with id 0 for the session's own entry. A
# session's entries are thus one range, and asking whether it holds a word is a seek, however common the word.
SESSION_SHIFT = 35
FIRST_QUESTION = 1 << (SESSION_SHIFT - 1)  # questions take the upper half of that range

_FIRST = f"""
CREATE TABLE settings (name TEXT PRIMARY KEY, value INTEGER NOT NULL) STRICT, WITHOUT ROWID;
INSERT INTO settings VALUES
    ('snippet_bytes', {FORMAT_1_SNIPPET_BYTES}), ('sessions', 0), ('messages', 0), ('tool_calls', 0);
CREATE TABLE cursors (source TEXT PRIMARY KEY, position TEXT NOT NULL) STRICT, WITHOUT ROWID;

CREATE TABLE sessions (
    number INTEGER PRIMARY KEY AUTOINCREMENT CHECK (number < 1 << {63 - SESSION_SHIFT}),
    id TEXT NOT NULL UNIQUE CHECK (id != ''),
    agent_definition_id TEXT NOT NULL,
    agent_definition_name TEXT NOT NULL,
    session_key TEXT NOT NULL,
    parent_session_id TEXT REFERENCES sessions (id) ON DELETE SET NULL,
    thread_id TEXT,
    source_channel TEXT,
    status TEXT NOT NULL,
    model TEXT,
    turn_count INTEGER NOT NULL,
    input_tokens INTEGER NOT NULL,
    output_tokens INTEGER NOT NULL,
    cached_input_tokens INTEGER NOT NULL,
    cost_usd REAL,
    transcript_path TEXT,
    started_at TEXT NOT NULL,
    ended_at TEXT,
    owner TEXT
) STRICT;
CREATE INDEX sessions_by_start ON sessions (started_at);
CREATE INDEX sessions_by_status ON sessions (status, started_at);
CREATE INDEX sessions_owned ON sessions (status, owner) WHERE owner IS NOT NULL;
CREATE INDEX sessions_by_agent ON sessions (agent_definition_id, started_at);
CREATE INDEX sessions_by_parent ON sessions (parent_session_id, started_at) WHERE parent_session_id IS NOT NULL;
CREATE INDEX sessions_by_thread ON sessions (thread_id, started_at) WHERE thread_id IS NOT NULL;

CREATE TABLE session_counts (status TEXT PRIMARY KEY, total INTEGER NOT NULL) STRICT, WITHOUT ROWID;
INSERT INTO session_counts VALUES ('running', 0), ('completed', 0), ('failed', 0), ('interrupted', 0);

CREATE TABLE messages (
    id INTEGER PRIMARY KEY AUTOINCREMENT CHECK (id < 1 << {SESSION_SHIFT - 1}),
    session INTEGER NOT NULL REFERENCES sessions ON DELETE CASCADE,
    role TEXT NOT NULL,
    model TEXT,
    input_tokens INTEGER CHECK (input_tokens >= 0),
    output_tokens INTEGER CHECK (output_tokens >= 0),
    cost_usd REAL CHECK (cost_usd BETWEEN 0 AND 1e308),
    created_at TEXT NOT NULL,
    origin BLOB,
    details TEXT,
    content TEXT NOT NULL
) STRICT;
CREATE INDEX messages_by_session ON messages (session);

CREATE TABLE tool_calls (
    id INTEGER PRIMARY KEY AUTOINCREMENT CHECK (id < 1 << {SESSION_SHIFT - 1}),
    session INTEGER NOT NULL REFERENCES sessions ON DELETE CASCADE,
    message_id INTEGER REFERENCES messages ON DELETE SET NULL,
    tool_name TEXT NOT NULL,
    status TEXT NOT NULL,
    duration_ms INTEGER CHECK (duration_ms >= 0),
    created_at TEXT NOT NULL,
    origin BLOB,
    tool_input TEXT,
    tool_output TEXT
) STRICT;
CREATE INDEX tool_calls_by_session ON tool_calls (session);
CREATE INDEX tool_calls_by_name ON tool_calls (tool_name, session);
CREATE INDEX tool_calls_by_message ON tool_calls (message_id) WHERE message_id IS NOT NULL;

CREATE TABLE imports (
    session INTEGER PRIMARY KEY REFERENCES sessions ON DELETE CASCADE,
    message_ids TEXT NOT NULL
) STRICT;

CREATE VIRTUAL TABLE search USING fts5 (words, content='', contentless_delete=1, tokenize='ascii');

CREATE TRIGGER session_added AFTER INSERT ON sessions BEGIN
    UPDATE session_counts SET total = total + 1 WHERE status = new.status;
END;
CREATE TRIGGER session_moved AFTER UPDATE OF status ON sessions WHEN old.status != new.status BEGIN
    UPDATE session_counts SET total = total - 1 WHERE status = old.status;
    UPDATE session_counts SET total = total + 1 WHERE status = new.status;
END;
CREATE TRIGGER session_removed AFTER DELETE ON sessions BEGIN
    UPDATE session_counts SET total = total - 1 WHERE status = old.status;
    DELETE FROM search WHERE rowid = old.number << {SESSION_SHIFT};
END;
CREATE TRIGGER message_removed AFTER DELETE ON messages BEGIN
    DELETE FROM search WHERE rowid = (old.session << {SESSION_SHIFT}) + 2 * old.id;
END;
CREATE TRIGGER tool_call_removed AFTER DELETE ON tool_calls BEGIN
    DELETE FROM search WHERE rowid = (old.session << {SESSION_SHIFT}) + 2 * old.id + 1;
END;

CREATE TABLE agent_runs (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    kind TEXT NOT NULL,
    status TEXT NOT NULL,
    parent_run_id TEXT,
    parent_thread_id TEXT,
    agent_id TEXT,
    prompt_ref TEXT,
    worker_thread_id TEXT,
    task_board_id TEXT,
    task_card_id TEXT,
    checkpoint_path TEXT,
    started_at TEXT NOT NULL,
    updated_at TEXT NOT NULL,
    completed_at TEXT,
    owner TEXT,
    summary TEXT,
    error TEXT,
    metadata TEXT NOT NULL,
    checkpoint TEXT
) STRICT;
CREATE INDEX agent_runs_by_update ON agent_runs (updated_at);
CREATE INDEX agent_runs_by_status ON agent_runs (status, updated_at);
CREATE INDEX agent_runs_owned ON agent_runs (status, owner) WHERE owner IS NOT NULL;
CREATE INDEX agent_runs_by_parent ON agent_runs (parent_run_id, updated_at) WHERE parent_run_id IS NOT NULL;
CREATE INDEX agent_runs_by_thread ON agent_runs (parent_thread_id, updated_at) WHERE parent_thread_id IS NOT NULL;

CREATE TABLE workflow_runs (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    definition_id TEXT NOT NULL,
    parent_thread_id TEXT,
    status TEXT NOT NULL,
    started_at TEXT NOT NULL,
    updated_at TEXT NOT NULL,
    completed_at TEXT,
    owner TEXT,
    summary TEXT,
    child_run_ids TEXT NOT NULL,
    phase_states TEXT,
    input TEXT
) STRICT;
CREATE INDEX workflow_runs_by_update ON workflow_runs (updated_at);
CREATE INDEX workflow_runs_by_status ON workflow_runs (status, updated_at);
CREATE INDEX workflow_runs_owned ON workflow_runs (status, owner) WHERE owner IS NOT NULL;
CREATE INDEX workflow_runs_by_thread ON workflow_runs (parent_thread_id, updated_at)
    WHERE parent_thread_id IS NOT NULL;

CREATE TABLE run_events (
    run_id TEXT NOT NULL,
    sequence INTEGER NOT NULL,
    event_type TEXT NOT NULL,
    timestamp TEXT NOT NULL,
    origin BLOB,
    payload TEXT,
    PRIMARY KEY (run_id, sequence)
) STRICT;
CREATE TABLE run_sequences (run_id TEXT PRIMARY KEY, last INTEGER NOT NULL) STRICT, WITHOUT ROWID;

CREATE TABLE run_telemetry (
    run_id TEXT PRIMARY KEY,
    input_tokens INTEGER NOT NULL,
    output_tokens INTEGER NOT NULL,
    cached_input_tokens INTEGER NOT NULL,
    cost_usd REAL,
    tool_count INTEGER NOT NULL,
    elapsed_ms INTEGER,
    model TEXT,
    provider TEXT,
    updated_at TEXT NOT NULL,
    error TEXT
) STRICT;

CREATE TABLE teams (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    parent_thread_id TEXT,
    lead_agent_id TEXT NOT NULL,
    status TEXT NOT NULL,
    created_at TEXT NOT NULL,
    updated_at TEXT NOT NULL,
    closed_at TEXT,
    summary TEXT
) STRICT;
CREATE INDEX teams_by_update ON teams (updated_at);

CREATE TABLE team_members (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    team_id TEXT NOT NULL REFERENCES teams (id),
    name TEXT NOT NULL,
    agent_id TEXT,
    member_status TEXT NOT NULL,
    current_task_id TEXT,
    worker_thread_id TEXT,
    run_id TEXT,
    created_at TEXT NOT NULL,
    updated_at TEXT NOT NULL,
    UNIQUE (team_id, name)
) STRICT;

CREATE TABLE team_tasks (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    team_id TEXT NOT NULL REFERENCES teams (id),
    status TEXT NOT NULL,
    owner_member_id TEXT,
    claimed_by_member_id TEXT,
    claim_token TEXT,
    gate_status TEXT NOT NULL,
    gate_reason TEXT,
    source_run_id TEXT,
    order_index INTEGER NOT NULL,
    created_at TEXT NOT NULL,
    updated_at TEXT NOT NULL,
    owner TEXT,
    depends_on TEXT NOT NULL,
    title TEXT NOT NULL,
    objective TEXT,
    evidence TEXT NOT NULL
) STRICT;
CREATE INDEX team_tasks_in_order ON team_tasks (team_id, order_index, created_at);
CREATE INDEX team_tasks_claimed ON team_tasks (claimed_by_member_id) WHERE status = 'in_progress';
"""

_ADD_LABELS = "INSERT INTO session_labels SELECT new.number, key, value, new.started_at FROM json_each(new.labels);"
_REMOVE_LABELS = "DELETE FROM session_labels WHERE session = old.number;"
_UNCOUNT = "INSERT INTO uncounted VALUES ({}) ON CONFLICT DO NOTHING;"
_UNCOUNT_OWNER = "INSERT INTO uncounted SELECT id FROM sessions WHERE number = {}.session ON CONFLICT DO NOTHING;"
_HAS_USAGE = "coalesce({0}.input_tokens, {0}.output_tokens, {0}.cost_usd) IS NOT NULL"
_CHARGED = ("agent_definition_id", "model", "input_tokens", "output_tokens", "cost_usd", "started_at", "labels")
# The triggers that both databases have: each one's event, condition and statements.
_TRIGGERS = {
    "session_labelled": ("INSERT ON sessions", "new.labels IS NOT NULL", _ADD_LABELS),
    "session_relabelled": (
        "UPDATE OF labels, started_at ON sessions",
        "old.labels IS DISTINCT FROM new.labels OR old.started_at != new.started_at",
        f"{_REMOVE_LABELS} {_ADD_LABELS}",
    ),
    "session_charged": ("INSERT ON sessions", "true", _UNCOUNT.format("new.id")),
    "session_recharged": (
        f"UPDATE OF {', '.join(_CHARGED)} ON sessions",
        " OR ".join(f"old.{column} IS DISTINCT FROM new.{column}" for column in _CHARGED),
        _UNCOUNT.format("new.id"),
    ),
    "session_uncharged": ("DELETE ON sessions", "true", _UNCOUNT.format("old.id")),
    "message_charged": ("INSERT ON messages", _HAS_USAGE.format("new"), _UNCOUNT_OWNER.format("new")),
    "message_recharged": ("UPDATE ON messages", "true", _UNCOUNT_OWNER.format("new")),
    "message_uncharged": ("DELETE ON messages", _HAS_USAGE.format("old"), _UNCOUNT_OWNER.format("old")),
    "spend_charged": ("INSERT ON spends", "true", _UNCOUNT_OWNER.format("new")),
    "spend_uncharged": ("DELETE ON spends", "true", _UNCOUNT_OWNER.format("old")),
    "spending_kept": ("INSERT ON deleted_spending", "true", _UNCOUNT.format("new.session")),
    "spending_relabelled": ("UPDATE OF labels ON deleted_spending", "true", _UNCOUNT.format("new.session")),
    "spending_removed": ("DELETE ON deleted_spending", "true", _UNCOUNT.format("old.session")),
}

_VERSION_2 = f"""
CREATE TABLE deleted_spending (
    session TEXT NOT NULL,
    agent TEXT NOT NULL,
    model TEXT,
    day TEXT NOT NULL,
    input_tokens INTEGER NOT NULL,
    output_tokens INTEGER NOT NULL,
    cost_usd REAL,
    ancestor TEXT,  -- the nearest session above it that was not deleted
    labels TEXT
) STRICT;
CREATE INDEX deleted_spending_by_session ON deleted_spending (session);
CREATE INDEX deleted_spending_by_ancestor ON deleted_spending (ancestor) WHERE ancestor IS NOT NULL;

ALTER TABLE sessions ADD COLUMN labels TEXT;
ALTER TABLE workflow_runs ADD COLUMN labels TEXT;
ALTER TABLE imports ADD COLUMN details TEXT;

ALTER TABLE team_tasks ADD COLUMN created_by_run TEXT;
CREATE INDEX team_tasks_by_creator ON team_tasks (created_by_run) WHERE created_by_run IS NOT NULL;
CREATE INDEX team_tasks_by_source ON team_tasks (source_run_id) WHERE source_run_id IS NOT NULL;

CREATE TABLE session_labels (
    session INTEGER NOT NULL REFERENCES sessions ON DELETE CASCADE,
    name TEXT NOT NULL,
    value TEXT NOT NULL,
    began TEXT NOT NULL,
    PRIMARY KEY (session, name)
) STRICT, WITHOUT ROWID;
CREATE INDEX session_labels_by_value ON session_labels (name, value, began, session);

CREATE TABLE spends (
    id INTEGER PRIMARY KEY,
    session INTEGER NOT NULL REFERENCES sessions ON DELETE CASCADE,
    created_at TEXT NOT NULL,
    origin BLOB,
    agent TEXT NOT NULL,
    model TEXT,
    input_tokens INTEGER NOT NULL,
    output_tokens INTEGER NOT NULL,
    cost_usd REAL
) STRICT;
CREATE INDEX spends_by_session ON spends (session, created_at);

CREATE TABLE spending_sums (
    digest TEXT PRIMARY KEY,
    name TEXT NOT NULL,
    value TEXT NOT NULL,
    labels TEXT,
    day TEXT NOT NULL,
    agent TEXT NOT NULL,
    model TEXT,
    last_day TEXT NOT NULL,
    last_day_of_agent TEXT NOT NULL,
    last_day_of_model TEXT NOT NULL,
    charges REAL NOT NULL,
    unpriced_charges REAL NOT NULL,
    input_tokens REAL NOT NULL,
    output_tokens REAL NOT NULL,
    unpriced_tokens REAL NOT NULL,
    picodollars REAL NOT NULL
) STRICT;
CREATE INDEX spending_sums_by_name ON spending_sums (name, day) WHERE labels IS NULL;
CREATE INDEX spending_sums_by_label ON spending_sums (value, name, day) WHERE labels IS NULL;
CREATE INDEX spending_sums_by_set ON spending_sums (name, value, day) WHERE labels IS NOT NULL;
CREATE TABLE counted (session TEXT PRIMARY KEY, charges TEXT NOT NULL) STRICT, WITHOUT ROWID;
CREATE TABLE uncounted (session TEXT PRIMARY KEY) STRICT, WITHOUT ROWID;

CREATE TABLE session_questions (
    id INTEGER PRIMARY KEY AUTOINCREMENT CHECK (id < {FIRST_QUESTION // 2}),
    session INTEGER NOT NULL REFERENCES sessions ON DELETE CASCADE,
    created_at TEXT NOT NULL,
    origin BLOB,
    question TEXT NOT NULL
) STRICT;
CREATE INDEX session_questions_by_session ON session_questions (session);
CREATE TRIGGER question_removed AFTER DELETE ON session_questions BEGIN
    DELETE FROM search WHERE rowid = (old.session << {SESSION_SHIFT}) + {FIRST_QUESTION} + 2 * old.id;
END;
INSERT INTO session_questions (session, created_at, origin, question)
    SELECT number, timestamp, origin, payload FROM run_events JOIN sessions ON id = run_id
    WHERE event_type = 'question' AND origin IS NOT NULL AND payload IS NOT NULL;

INSERT INTO search (search) VALUES ('delete-all');
UPDATE settings SET value = {DEFAULT_FTS_SNIPPET_BYTES}
    WHERE name = 'snippet_bytes' AND value = {FORMAT_1_SNIPPET_BYTES};
INSERT INTO settings SELECT 'old_' || name, value FROM settings WHERE name != 'snippet_bytes';
INSERT INTO settings VALUES ('session_questions', 0);
INSERT INTO cursors SELECT 'old_runs', '1' WHERE EXISTS (SELECT 1 FROM cursors);
""" + "".join(
    f"CREATE TRIGGER {name} AFTER {event} WHEN {condition} BEGIN {statements} END;\n"
    for name, (event, condition, statements) in _TRIGGERS.items()
)

SCHEMA = Schema("session history", application_id=int.from_bytes(b"PdSH"), migrations=[_FIRST, _VERSION_2])

# PostgreSQL has the same tables, but its own index of words. A row of totals that each new session changed would leave
# a dead version behind each time, so the changes are collected, and `FOLD_COUNTS` adds them once in a transaction.
_POSTGRES_ONLY = """
CREATE TABLE search (
    n bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    session bigint NOT NULL REFERENCES sessions ON DELETE CASCADE,
    entry bigint NOT NULL,
    words text COLLATE "C" NOT NULL
);
CREATE INDEX search_by_entry ON search (session, entry);
CREATE INDEX search_by_words ON search USING gin (array_to_tsvector(string_to_array(btrim(words), ' ')))
    WITH (gin_pending_list_limit = 256);
CREATE FUNCTION unindex() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT SET enable_seqscan = off AS $$
BEGIN
    DELETE FROM search WHERE session = old.session AND entry = 2 * old.id + TG_ARGV[0]::bigint; RETURN NULL; END $$;
CREATE TRIGGER message_removed AFTER DELETE ON messages FOR EACH ROW EXECUTE FUNCTION unindex(0);
CREATE TRIGGER tool_call_removed AFTER DELETE ON tool_calls FOR EACH ROW EXECUTE FUNCTION unindex(1);

ALTER TABLE session_counts RENAME TO session_totals;
CREATE TABLE session_changes (n bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, status text COLLATE "C", total bigint);
CREATE VIEW session_counts AS SELECT * FROM session_totals UNION ALL SELECT status, total FROM session_changes;
CREATE FUNCTION count_session() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    INSERT INTO session_changes (status, total) SELECT * FROM (VALUES (old.status, -1), (new.status, 1)) moved (status)
    WHERE status IS NOT NULL AND old.status IS DISTINCT FROM new.status; RETURN NULL; END $$;
CREATE TRIGGER session_counted AFTER INSERT OR DELETE OR UPDATE OF status ON sessions
    FOR EACH ROW EXECUTE FUNCTION count_session();
"""
FOLD_COUNTS = """
WITH folded AS (DELETE FROM session_changes RETURNING status, total)
UPDATE session_totals SET total = session_totals.total + change.total
FROM (SELECT status, sum(total) AS total FROM folded GROUP BY 1) change WHERE session_totals.status = change.status
"""
_SERIAL = "bigint GENERATED BY DEFAULT AS IDENTITY PRIMARY KEY"
_AS_POSTGRES = {
    r"(?s)CREATE TRIGGER.*?END;|(CREATE VIRTUAL|INSERT INTO search).*?;": "",
    r" STRICT(, WITHOUT ROWID)?| AUTOINCREMENT CHECK \(.*\)|  --.*": "",
    r"(number|id) INTEGER PRIMARY KEY": rf"\1 {_SERIAL}",
    r"(?s)(TABLE deleted_spending \(.*?)\n\)": rf"\1, n {_SERIAL})",  # a table that is published needs a key
    r"\bINTEGER\b": "bigint",
    r"\bTEXT\b": 'text COLLATE "C"',
    r"\bREAL\b": "float8",
    r"\bBLOB\b": "bytea",
    # Each of SQLite's indexes ends in the row's key, which listings rely on.
    r"(ON (?:sessions|agent_runs|workflow_runs|teams) \([^)]*_at)\)": r"\1, number)",
    r"(ON (?:messages|tool_calls) \(session)\)": r"\1, id)",
    # A model may ask for a tool by a name of any length, and an index key holds about 2,700 bytes.
    r"ON tool_calls \(tool_name": "ON tool_calls (left(tool_name, 500)",
}


@cache
def postgres_migrations() -> list[list[str]]:
    """The statements of each of `SCHEMA`'s migrations, as PostgreSQL takes them."""
    scripts = list(SCHEMA.migrations)
    for pattern, replacement in _AS_POSTGRES.items():
        scripts = [re.sub(pattern, replacement, script) for script in scripts]
    scripts[0] += _POSTGRES_ONLY
    scripts[1] += (
        "CREATE TRIGGER question_removed AFTER DELETE ON session_questions"
        f" FOR EACH ROW EXECUTE FUNCTION unindex('{FIRST_QUESTION}');\n"
    )
    for name, (event, condition, statements) in _TRIGGERS.items():
        body = statements.replace("json_each(new.labels)", "json_each_text(new.labels::json)")
        scripts[1] += (
            f"CREATE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT"
            f" SET enable_seqscan = off AS $$ BEGIN {body} RETURN NULL; END $$;\n"
            f"CREATE TRIGGER {name} AFTER {event} FOR EACH ROW WHEN ({condition}) EXECUTE FUNCTION {name}();\n"
        )
    return [[statement for statement in script.split(";\n") if statement.strip()] for script in scripts]

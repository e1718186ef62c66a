"""The triggers of format 2, for both databases.

They keep the indexes of labels and of questions, the list of dropped runs, and the outbox. So no commit can forget
one, and a copy of `runs` and `questions` rebuilds their indexes.
"""

from typing import NamedTuple


class Trigger(NamedTuple):
    name: str
    event: str
    condition: str
    statements: list[str]


# `subscription` has one row once any Runtime has asked for notices, and none before.
_NOTICE = "INSERT INTO notices (run_id, address, question_id, kind, at, due) SELECT {} FROM subscription"
_FAILED = _NOTICE.format("new.id, '', NULL, 'failed', new.updated_at, 0")
_ROOT_FAILED = "new.status = 'failed' AND new.parent_id IS NULL"
_INDEX_QUESTION = "INSERT INTO question_terms SELECT new.n, key FROM json_each(new.terms)"
_UNINDEX_QUESTION = "DELETE FROM question_terms WHERE question = old.n"

TRIGGERS = [
    Trigger(
        "run_labelled",
        "INSERT ON runs",
        "new.labels IS NOT NULL",
        ["INSERT INTO run_labels SELECT new.n, key, value, new.priority, new.due FROM json_each(new.labels)"],
    ),
    Trigger(
        "labelled_run_due",
        "UPDATE OF due ON runs",
        "new.labels IS NOT NULL AND new.due IS DISTINCT FROM old.due",
        ["UPDATE run_labels SET next_due = new.due WHERE run = new.n"],
    ),
    Trigger("run_deleted", "DELETE ON runs", "old.labels IS NOT NULL", ["DELETE FROM run_labels WHERE run = old.n"]),
    Trigger(
        "run_dropped",
        "UPDATE OF status ON runs",
        "new.head = 0 AND new.status IN ('failed', 'cancelled')",
        ["INSERT INTO dropped (run_id) VALUES (new.id)"],
    ),
    Trigger("run_failed_at_once", "INSERT ON runs", _ROOT_FAILED, [_FAILED]),
    Trigger("run_failed", "UPDATE OF status ON runs", f"{_ROOT_FAILED} AND old.status != 'failed'", [_FAILED]),
    Trigger(
        "question_asked",
        "INSERT ON questions",
        "new.status = 'open'",
        [
            _INDEX_QUESTION,
            _NOTICE.format("new.run_id, new.address, new.id, 'asked', new.created_at, 0"),
            "DELETE FROM notices WHERE run_id = new.run_id AND question_id = new.id AND kind = 'expired'",
            _NOTICE.format("new.run_id, new.address, new.id, 'expired', new.expires_at, new.expires_at")
            + " WHERE new.expires_at IS NOT NULL",
        ],
    ),
    Trigger(
        "old_question_indexed",
        "UPDATE OF terms ON questions",
        "old.terms IS NULL AND new.status = 'open'",
        [_INDEX_QUESTION],
    ),
    Trigger("question_closed", "UPDATE OF status ON questions", "new.status != 'open'", [_UNINDEX_QUESTION]),
    Trigger("question_deleted", "DELETE ON questions", "old.status = 'open'", [_UNINDEX_QUESTION]),
]

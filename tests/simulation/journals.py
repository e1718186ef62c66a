"""What the stored records say, read without the engine's own fold, so that a judge does not share its mistakes."""

import json
from collections import defaultdict


def records_of(backend, roots):
    """Of these runs and their descendants, in the order of their commits."""
    everyone = (row for root in roots for row in backend.tree(root.id).everyone)
    return sorted(record for row in everyone if not row.parent_id for record in backend.follow(0, 10**6, row.id))


def read(stored):
    """A record's JSON, with `when` for the time of its commit."""
    return json.loads(stored.body) | {"when": stored.at}


class Journals:
    """A call here is a run, a task and a key."""

    def __init__(self, backend, roots):
        self.rows = {row.id: row for root in roots for row in backend.tree(root.id).everyone}
        self.of_run, self.of_call = defaultdict(list), defaultdict(list)
        self.finished = {}  # when, by run and task
        self.late_mail = set()  # the calls whose outcome was posted, and is not in a journal
        self._roots_with_mail = set()
        for stored in records_of(backend, roots):
            self.of_run[stored.run_id].append(record := read(stored))
            for key in [record["key"]] if "key" in record else record.get("fatal", ()):
                self.of_call[stored.run_id, record["task"], key].append(record)
            if record["k"] == "done":
                self.finished[stored.run_id, record["task"]] = stored.at
        for row in self.rows.values():
            for mail in backend.mail(row.id) if row.status != "completed" else ():
                if mail.kind in ("late", "record"):
                    self._roots_with_mail.add(row.root_id)
                if mail.kind == "late" and json.loads(mail.payload).keys() & {"value", "error"}:
                    task, _, key = mail.address.partition("/")
                    self.late_mail.add((row.id, int(task), key))

    def intents(self, call):
        """When each was committed."""
        return [record["when"] for record in self.of_call.get(call, ()) if record["k"] == "call"]

    def first_intent(self, call):
        """0 for an idempotent step, whose `call` record only says afterwards that a try left no outcome."""
        calls = (record for record in self.of_call.get(call, ()) if record["k"] == "call" and not record.get("keyed"))
        return min((record["when"] for record in calls), default=0)

    def is_in_doubt(self, call, when):
        """Whether a step had an intent and no outcome, or an exception that failed its task and allows no repeat."""
        in_doubt, is_risky, tries = False, False, 0
        for record in (record for record in self.of_call.get(call, ()) if record["when"] <= when):
            tries = 0 if record["k"] == "redo" else tries + (record["k"] == "call")
            if record["k"] == "late" and "error" in record and record["try"] < tries:
                continue  # it says nothing of the latest try
            if record["k"] in ("call", "redo"):
                in_doubt = is_risky = record["k"] == "call"
            elif record["k"] == "fail":
                in_doubt = is_risky
            elif _is_outcome(record):
                error, in_doubt = record.get("error"), False
                is_risky = bool(
                    self.intents(call) and error and not error.get("repeatable") and error["type"] != "Failed"
                )
        return in_doubt

    def has_outcome_since(self, call, when):
        return any(_is_outcome(record) and record["when"] >= when for record in self.of_call.get(call, ()))

    def ended_late(self, call):
        return call in self.late_mail or any(record["k"] == "late" for record in self.of_call.get(call, ()))

    def doubts(self, root_id, when):
        """The steps in doubt that a tree's unfinished tasks had then."""
        calls = (call for call in self._calls(root_id) if self.is_in_doubt(call, when))
        return [call for call in calls if self.is_needed(*call[:2], when)]

    def has_doubt_below(self, root_id, when):
        """Whether any step was in doubt under an unfinished task of the root, even one that a child had given up."""

        def under(run_id, task):
            row = self.rows[run_id]
            return under(row.parent_id, int(row.address.partition("/")[0])) if row.parent_id else (run_id, task)

        doubts = (call for call in self._calls(root_id) if self.is_in_doubt(call, when))
        return any(self.is_needed(*under(*call[:2]), when) for call in doubts)

    def took_effects(self, root_id, when):
        """Whether a tree had finished a step or written to the store."""
        return any(
            record["when"] <= when
            and (record.get("write") or (_is_step(call) and _is_outcome(record) and "value" in record))
            for call in self._calls(root_id)
            for record in self.of_call[call]
        )

    def posted_an_effect(self, root_id):
        """A late result, a key's use and a write come as mail, which does not say when it was posted."""
        records = (record for call in self._calls(root_id) for record in self.of_call[call])
        return root_id in self._roots_with_mail or any(r["k"] in ("late", "begin") or r.get("write") for r in records)

    def gave_out_a_key(self, root_id, when):
        """Whether a step of a tree may have read its idempotency key."""
        records = (record for call in self._calls(root_id) for record in self.of_call[call])
        return any(record["when"] <= when and (record["k"] == "begin" or record.get("keyed")) for record in records)

    def _calls(self, root_id):
        return [call for call in self.of_call if self.rows[call[0]].root_id == root_id]

    def is_needed(self, run_id, task, when):
        if (run_id, task) in self.finished and self.finished[run_id, task] <= when:
            return False
        row = self.rows[run_id]
        return not row.parent_id or self.is_needed(row.parent_id, int(row.address.partition("/")[0]), when)


def _is_step(call):
    return not call[2].startswith("ctx.")


def _is_outcome(record):
    return record["k"] in ("result", "error", "late") and ("value" in record or "error" in record)

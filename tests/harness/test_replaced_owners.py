"""A process that has lost a run may go on for a while with its child runs and its steps."""

from perdure import ThreadBusy
from tests.support import chain


def parent_of(child):
    return chain(lambda state, ctx: {"log": ctx.run(child, {}).state.log})


def hand_children_to(rt, owner):
    with rt._async._open.backend.database.transaction() as con:
        con.execute("UPDATE runs SET owner = ? WHERE parent_id IS NOT NULL", (owner,))


ASKING = chain(lambda state, ctx: {"log": [ctx.ask("go on?")]}, name="child")


def test_a_parent_waits_until_its_last_owner_lets_go_of_the_child(rt, monkeypatch):
    [question] = rt.run(parent_of(ASKING), {}).questions
    backend, refusals = rt._async._open.backend, []
    hand_children_to(rt, other := backend.enter())

    def claim(*args, claim=backend.claim):
        try:
            return claim(*args)
        except ThreadBusy as error:
            refusals.append(error)
            backend.leave(other)
            raise

    monkeypatch.setattr(backend, "claim", claim)
    assert rt.answer(question.id, "yes").state.log == ["yes"]
    assert refusals


def test_a_child_that_was_let_go_just_after_it_was_read_still_gets_its_answer(rt, monkeypatch):
    [question] = rt.run(parent_of(ASKING), {}).questions
    backend, stale = rt._async._open.backend, []

    def claim(run_id, *args, claim=backend.claim):
        if run_id == question.run_id and not stale:
            return stale.append(run_id)  # as when its status is no longer the one that was read
        return claim(run_id, *args)

    def run(run_id, run=backend.run):
        row = run(run_id)
        return row._replace(status="running") if row.parent_id and backend.mail(run_id) and not stale else row

    monkeypatch.setattr(backend, "claim", claim)
    monkeypatch.setattr(backend, "run", run)
    assert rt.answer(question.id, "yes").state.log == ["yes"]
    assert stale


def test_a_child_that_a_dead_owner_took_is_taken_back(rt):
    tries = []

    def work(state):
        tries.append(len(tries))
        if tries == [0]:
            hand_children_to(rt, "dead")
        return {"log": tries}

    assert rt.run(parent_of(chain(work, name="child")), {}).state.log == [0, 1]

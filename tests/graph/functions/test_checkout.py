"""The checkout of the examples, in real processes: killed at each of its commits, and deployed anew while it waits."""

from itertools import count
from pathlib import Path

import pytest

from tests.postgres import switch

pytestmark = pytest.mark.parametrize("database_kind", ["sqlite", "postgres"], indirect=True)

EXAMPLE = (Path(__file__).parents[3] / "examples" / "checkout.py").read_text().partition("if __name__")[0]
DRIVER = """
PAST = {"reserve": "reserved", "charge": "charged", "ship": "shipped"}
PAST |= {"undo charge": "refunded", "undo reserve": "released"}

class Shop:
    append = staticmethod(effect)

def log(order):
    Path("effects").touch()
    return [line.split()[0] for line in Path("effects").read_text().splitlines() if order in line.split()]

def die_after(rt, commits):
    async def listen():
        rt._async._open.engine.committer.listeners.add(
            lambda: next(made) == commits and os.kill(os.getpid(), signal.SIGKILL)
        )
    made = iter(range(1, 1000))
    rt._call(listen())

def place(rt, order, to):
    return rt.submit(checkout, {"order": order, "cents": 5, "to": to}, thread=order, key=order)

def finish(rt, order, to):
    while (run := rt.wait(place(rt, order, to).id)).questions:
        question = run.questions[0]
        result = f"the payment for {order}" if question.tool == "charge" else None
        try:
            rt.answer(question.id, Outcome.done(result) if PAST[question.tool] in log(order) else Outcome.retry())
        except RunFailed:
            pass
    return run.status, log(order)
"""
RUNTIME = "Runtime('workspace', [checkout], deps=Shop())"


@pytest.mark.parametrize(
    ("to", "outcome"),
    [
        ("Leeds", ["completed", ["reserved", "charged", "shipped"]]),
        ("the Moon", ["failed", ["reserved", "charged", "refunded", "released"]]),
    ],
)
def test_it_ends_the_same_after_a_kill_at_any_commit(app, workspace, to, outcome):
    program = app(EXAMPLE + DRIVER, runtime=RUNTIME)
    for commits in count(1):  # each process finishes the order that the last one died in, and dies in the next
        earlier, order = f"finish(rt, 'A{commits - 1}', {to!r})" if commits > 1 else "None", f"A{commits}"
        begin = f"place(rt, {order!r}, {to!r}), rt.signal({order!r}, 'packed'), die_after(rt, {commits})"
        process = program.start(f"[{earlier}, {begin}, finish(rt, {order!r}, {to!r})]")
        _, errors = process.communicate(timeout=100)
        assert process.returncode in (0, -9), errors
        switch.bury(process.pid, workspace)
        if process.returncode == 0:
            break
    assert program(f"[finish(rt, f'A{{n}}', {to!r}) for n in range(1, {commits})]") == [outcome] * (commits - 1)
    assert commits > 8 and program("rt.verify()") == []


def test_a_deploy_adds_a_step_for_new_orders_alone(app):
    added = """
    if await ctx.patched("screen"):
        await ctx.step("screen", ctx.deps.append, f"screened {order}")
    receipt = await charge("""
    old = app(EXAMPLE + DRIVER, runtime=RUNTIME)
    new = app(EXAMPLE.replace("\n    receipt = await charge(", added) + DRIVER, runtime=RUNTIME)
    old("[place(rt, 'A', 'Leeds'), place(rt, 'B', 'the Moon'), rt.work(until_idle=True)]")
    new("[place(rt, 'C', 'Leeds'), rt.work(until_idle=True)]")
    with_no_code = app("", runtime="Runtime('workspace')")
    with_no_code("[rt.signal(order, 'packed') for order in 'ABC']")
    assert new("[finish(rt, 'A', 'Leeds'), finish(rt, 'B', 'the Moon'), finish(rt, 'C', 'Leeds')]") == [
        ["completed", ["reserved", "charged", "shipped"]],
        ["failed", ["reserved", "charged", "refunded", "released"]],
        ["completed", ["reserved", "screened", "charged", "shipped"]],
    ]

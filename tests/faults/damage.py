"""Flips bits in a real database file, and checks that no payment is wrong, repeated, or lost without a word.

    python -m tests.faults.damage 1000 [--seed 0]

The workspace has a payment of 1000 at each point where one can wait, each on a thread named for that point.
"""

import argparse
import faulthandler
import logging
import random
import shutil
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from perdure import START, Graph, PerdureError, Runtime

CENTS = 1000
THREADS = ("approval", "answered", "kept", "listener", "queued", "snapshot", "pruned", "parent", "timer", "cancelled")
_FILLER = "~"


class Payment(BaseModel):
    cents: int


def pay(state, ctx):
    cents, thread = state.cents, ctx.thread
    if thread == "approval":
        cents = ctx.approve("pay", {"cents": cents}).arguments["cents"]
    elif thread == "answered":
        cents = ctx.ask("How much?", int)
    elif thread == "timer":
        ctx.sleep(60)
    elif thread == "snapshot":
        ctx.emit(_FILLER * 33_000)  # which makes a snapshot worth taking
    elif thread == "parent":
        ctx.run(graph, state, thread="child")
    if thread in ("kept", "snapshot", "pruned", "parent", "cancelled"):
        ctx.ask("Go on?", bool)
    if thread in ("kept", "listener"):
        cents = ctx.wait_for("amount")
    ctx.step("pay", lambda *payment: ctx.deps.append(payment), thread, cents)


graph = Graph("payment", Payment)
graph.add_node("check", lambda state: None)
graph.add_node("pay", pay)
graph.add_edge(START, "check")
graph.add_edge("check", "pay")


def prepare(workspace):
    """Returns each thread's run's id. The child has paid already."""
    given = {"cents": CENTS}
    with Runtime(workspace, deps=[], clock=lambda: 1000.0) as rt:
        runs = {"pruned": rt.run(graph, given, thread="pruned")}
        assert rt.prune(keep_last=1)
        runs |= {name: rt.run(graph, given, thread=name) for name in THREADS if name not in ("pruned", "queued")}
        runs["queued"] = rt.submit(graph, given, thread="queued")
        rt.signal("kept", "amount", CENTS)
        rt.cancel(runs["cancelled"].id)
    with Runtime(workspace, clock=lambda: 1000.0) as rt:  # without the graph, so that the answer stays in the mail
        rt.answer(runs["answered"].questions[0].id, CENTS)
    return {name: run.id for name, run in runs.items()}


def carry_on(workspace, runs):
    """Verify, then take each run to its end. Returns the problems, the errors by thread, and what was paid or shown."""
    paid, errors = [], {}
    with Runtime(workspace, [graph], deps=paid) as rt:
        problems = rt.verify()
        for thread, run_id in runs.items():
            try:
                _carry_on(rt, thread, run_id, paid)
            except PerdureError as error:
                errors[thread] = error
        with suppress(PerdureError):
            rt.recover()
            for question in [*rt.questions(), *(question for run in rt.runs() for question in run.questions)]:
                _show(question, paid)
    return problems, errors, paid


def _carry_on(rt, thread, run_id, paid):
    if thread == "cancelled" and rt.get(run_id).status == "cancelled":
        return
    run = rt.resume(run_id)
    if thread == "listener":
        rt.signal(thread, "amount", CENTS)
    for question in run.questions:
        _show(question, paid)
        rt.answer(question.id, True)


def _show(question, paid):
    if question.kind == "approval" and (question.arguments != {"cents": CENTS} or str(CENTS) not in question.prompt):
        paid.append(("shown", question.prompt, question.arguments))


def wrong_payments(paid):
    return list((Counter(map(repr, paid)) - Counter(repr((name, CENTS)) for name in THREADS[:-1])).elements())


def unpaid(paid):
    return {name for name in THREADS[:-1] if (name, CENTS) not in paid}


def flip(pristine, runs, workspace, seed):
    """Flip one bit of a byte that holds something, and say what came of it."""
    shutil.copytree(pristine, workspace)
    chance, data = random.Random(seed), bytearray((path := workspace / "checkpoints.db").read_bytes())
    while data[offset := chance.randrange(len(data))] in (0, ord(_FILLER)):
        pass
    data[offset] ^= 1 << chance.randrange(8)
    path.write_bytes(data)
    try:
        problems, errors, paid = carry_on(workspace, runs)
    except PerdureError:
        return "the file was refused"
    if wrong := wrong_payments(paid):
        return f"WRONG: {wrong}"
    if (unpaid(paid) or errors) and not problems:
        return f"WRONG: verify saw nothing, yet {unpaid(paid)} did not pay: {errors}"
    if unpaid(paid):
        return "one thread stopped" if len(unpaid(paid)) == 1 else "several threads stopped"
    return "reported, and all was paid" if problems else "it made no difference"


def flips(folder, seeds):
    runs = prepare(folder / "pristine")
    for seed in seeds:
        try:
            yield seed, flip(folder / "pristine", runs, folder / "copy", seed)
        except Exception as error:
            yield seed, f"WRONG: an error that is not Perdure's own: {error!r}"
        shutil.rmtree(folder / "copy")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("flips", type=int)
    parser.add_argument("--seed", type=int, default=0, help="of the first flip; the runs' ids are random")
    options, counts = parser.parse_args(), Counter({"WRONG": 0})
    logging.getLogger("perdure").setLevel(logging.CRITICAL)
    with tempfile.TemporaryDirectory() as folder:
        for seed, outcome in flips(Path(folder), range(options.seed, options.seed + options.flips)):
            faulthandler.dump_traceback_later(120, exit=True)  # a flip that makes anything hang is a failure too
            counts[outcome.partition(":")[0]] += 1
            if outcome.startswith("WRONG"):
                print(f"seed {seed}: {outcome}", file=sys.stderr)
    for name, count in counts.most_common():
        print(f"{count:>6}  {name.lower()}")
    return bool(counts["WRONG"])


if __name__ == "__main__":
    sys.exit(main())

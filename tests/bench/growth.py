"""How time and memory grow with the size of the work: python -m tests.bench.growth"""

import tempfile
from statistics import median

from perdure import END, START, Graph, Runtime

from .one import in_new_process
from .ours import UNLIMITED, State
from .workloads import SIZES, timed

ROUNDS = 5


def tenfold():
    print("| Workload | Time a step, at tenfold | Peak MiB | At tenfold |\n|---|--:|--:|--:|")
    for workload, n in SIZES.items():
        rounds = [[in_new_process("perdure-async", workload, size) for size in (n, 10 * n)] for _ in range(ROUNDS)]
        growth = median(large["seconds"] / small["seconds"] / 10 for small, large in rounds)
        memory = " | ".join(f"{median(one['memory'] for one in size):.0f}" for size in zip(*rounds, strict=True))
        print(f"| {workload} | {growth - 1:+.0%} | {memory} |", flush=True)


def counting_then_asking(steps):
    async def count(state):
        return {"n": state["n"] + 1}

    async def ask(state, ctx):
        while await ctx.ask("Again?", bool):
            pass

    graph = Graph("long", State)
    graph.add_node("count", count)
    graph.add_node("ask", ask)
    graph.add_edge(START, "count")
    graph.add_conditional_edges("count", lambda state: "count" if state["n"] < steps else "ask", ["count", "ask", END])
    return graph


def resuming(sizes=(1000, 100_000), rounds=15):
    """Seconds for a new Runtime to load a waiting thread of each size, take an answer, and run until it asks again."""
    with tempfile.TemporaryDirectory() as folder:
        graphs, questions, times = {n: counting_then_asking(n) for n in sizes}, {}, {n: [] for n in sizes}
        for n, graph in graphs.items():
            with Runtime(f"{folder}/{n}") as rt:
                questions[n] = rt.run(graph, {"n": 0}, limits=UNLIMITED).questions[0].id
        for _ in range(rounds):
            for n, graph in graphs.items():
                with Runtime(f"{folder}/{n}", [graph]) as rt:
                    seconds, run = timed(lambda n=n, rt=rt: rt.answer(questions[n], True))
                    assert run.state["n"] == n
                    questions[n] = run.questions[0].id
                    times[n].append(seconds)
        return {n: median(seconds) for n, seconds in times.items()}


if __name__ == "__main__":
    tenfold()
    for steps, seconds in resuming().items():
        print(f"Resuming a thread of {steps:,} steps: {seconds * 1000:.1f} ms")

"""Five workloads. Every system commits each step to a SQLite file before it starts the next.

loop    one run, N steps, each adds 1 to a counter
chat    one run, N steps, each appends a distinct 1,000-byte message
fanout  one run, N parallel tasks, each returns one number, then a join
many    N runs at once, 10 steps each
agent   one agent, a scripted model, N tool calls in turn, each returns 1,000 bytes
"""

import random
import time

SIZES = {"loop": 1000, "chat": 1000, "fanout": 1000, "many": 200, "agent": 200}
STEPS_PER_RUN = 10


def message(i):
    return {"role": "assistant", "content": random.Random(i).randbytes(500).hex()}


def timed(call):
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result

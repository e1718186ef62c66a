"""A stand-in for the outside world, and the ways in which these tests make a node run again."""

import asyncio

from perdure import ReplayMismatch, Retry, current_step
from tests.support import failure

HOUR, DAY = 3600, 86400
AT_ONCE = Retry(attempts=3, delay=0)


class World:
    def __init__(self):
        self.done = []
        self.keys = []
        self.outages = 0

    def do(self, *words):
        self.done.append(said := " ".join(map(str, words)))
        return said

    def take(self, thing):
        """Equal calls give different results, so each shows whose record it came from."""
        return self.do(thing, 1 + sum(done.startswith(thing) for done in self.done))

    def flaky(self, *words):
        if self.outages:
            self.outages -= 1
            raise ConnectionError("the service is down")
        return self.do(*words)

    def keyed(self, *words):
        self.keys.append(current_step().key)
        return self.flaky(*words)


def prompts(run):
    return sorted(question.prompt for question in run.questions)


def question(run, prompt=""):
    [found] = (question for question in run.questions if prompt in question.prompt)
    return found


def reply(rt, run, value="ok", *, to=""):
    return rt.answer(question(run, to).id, value)


def finish(rt, run):
    """Answers one question at a time, so that the node is replayed for each."""
    while run.questions:
        assert run.questions[-1].kind == "ask", run.questions[-1].prompt
        run = rt.answer(run.questions[-1].id, "ok")
    assert run.status == "completed"
    return run


def mismatch(call, *args, **kwargs):
    failed = failure(call, *args, **kwargs)
    assert isinstance(failed.__cause__, ReplayMismatch), failed
    return failed


async def first_of(**calls):
    """The name and result of the call that ends first. The others are cancelled."""
    tasks = {name: asyncio.ensure_future(call) for name, call in calls.items()}
    done, rest = await asyncio.wait(tasks.values(), return_when=asyncio.FIRST_COMPLETED)
    for task in rest:
        task.cancel()
    return next((name, task.result()) for name, task in tasks.items() if task in done)


async def turn(name, order):
    """Holds a coroutine back by its place in `order`."""
    await asyncio.sleep(0.02 * order.index(name))

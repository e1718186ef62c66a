"""Agents whose model is a pure function of the conversation, their tools, and what must hold of their messages."""

import random
import zlib
from collections import Counter
from typing import NamedTuple

from perdure import Agent, Deny, ToolCall, current_step, tool
from perdure.testing import ScriptedModel, call

from .programs import MAYBE, Act
from .service import Flaky

APPROVAL_SECONDS = 0.02


class ToolUse(NamedTuple):
    """Stands for a `Try` before the service. A call's label is its own in the whole history, and so is its name."""

    steps: dict
    name = staticmethod(str)


def _use(kind, task):
    world = current_step()._attempt.process.threads.world
    world.counts[f"tool calls: {current_step().name}"] += 1
    return world.service, ToolUse({task: (Act(kind, task, seconds=0), None)})


async def pay(task: str) -> str:
    service, use = _use("once", task)
    return await service.call_async(use, task)


def pay_plainly(task: str) -> str:
    service, use = _use("once", task)
    return service.call(use, task)


async def look_up(task: str) -> str:
    service, use = _use("idempotent", task)
    return await service.call_async(use, task)


async def lose_reply(task: str) -> str:
    await pay(task)
    raise TimeoutError


async def _recover(key):
    return await current_step()._attempt.process.threads.world.service.recover(key)


TOOLS = [
    tool(pay),
    tool(pay_plainly),
    tool(look_up, idempotent=True),
    tool(lose_reply),
    tool(lose_reply, name="lose_reply_and_recover", recover=_recover),
    tool(pay, name="guarded", approval=True),
    tool(pay_plainly, name="guarded_by_rule", approval=lambda task: True),
    tool(pay, name="guarded_briefly", approval=True, approval_timeout=APPROVAL_SECONDS),
]


class Agents:
    def __init__(self, world):
        self._world = world
        self._decisions = {}  # by a call's label: True, a denial, or None to let its time run out
        self.helper = Agent("helper", ScriptedModel(self._reply), tools=TOOLS)
        self.clerk = Agent("clerk", ScriptedModel(self._reply), tools=[*TOOLS, self.helper])

    def turns(self, task):
        """The calls of each reply to a task. A call's id is its label, and is also its one argument."""
        rng, is_delegated = random.Random(f"{self._world.program.seed} turns {task}"), MAYBE in task
        names = [each.name for each in TOOLS] + ["helper"] * (0 if is_delegated else 2)
        widths = rng.choice([[1], [2]] if is_delegated else [[1], [2], [3], [1, 1], [2, 1]])
        labels = [[f"{task}{MAYBE}{turn}{place}" for place in range(width)] for turn, width in enumerate(widths)]
        return [
            [ToolCall(**vars(call(rng.choice(names), task=label)) | {"id": label}) for label in turn] for turn in labels
        ]

    async def _reply(self, request):
        world = self._world
        world.require(not unanswered(request.messages), "the model was sent a call without exactly one result")
        await world.dawdle()
        if world.strikes("outages of the model", world.odds.failure):
            raise Flaky
        task, since = _last_task(request.messages)
        turns, turn = self.turns(task), sum(message.role == "assistant" for message in since)
        return turns[turn] if turn < len(turns) else _answer(task, since)

    def decide(self, question):
        label, choices = question.arguments["task"], [True, True, False, Deny("No.")]
        if label not in self._decisions:
            self._decisions[label] = self._world.luck.choice(choices + [None] * (3 if question.expires_at else 0))
        return self._decisions[label]

    def judge(self, run):
        world, messages = self._world, run.state.messages
        calls = {each.id: each for message in messages for each in message.tool_calls}
        results = Counter(message.tool_call_id for message in messages if message.role == "tool")
        assert all(results[label] == 1 and label in calls for label in results), f"calls have the results {results}"
        # The next run on the thread answers the last calls of one that stopped short.
        last = next((message.tool_calls for message in reversed(messages) if message.role != "tool"), ())
        excused = set() if run.status == "completed" else {each.id for each in last}
        assert unanswered(messages) <= excused, f"the calls {unanswered(messages)} have no result"
        for label, each in calls.items():
            is_barred = each.name.startswith("guarded") and self._decisions.get(label) is not True
            assert not (is_barred and label in world.service.effects), f"{label} took effect without approval"
        if messages:
            task, since = _last_task(messages)
            for message in (message for message in since if message.role == "tool"):
                self._judge_result(message)
        world.counts["results that the next run supplied"] += any("may or may not" in m.content for m in messages)
        if run.status == "completed":
            made = [list(message.tool_calls) for message in since if message.tool_calls]
            assert made == self.turns(task), f"the agent made the calls {made} for {task}"
            assert run.output == _answer(task, since), f"the agent answered {run.output!r} to {task}"
            world.counts["replies with parallel calls"] += sum(len(turn) > 1 for turn in made)

    def _judge_result(self, message):
        world, label, name, said = self._world, message.tool_call_id, message.tool_name, message.content
        receipts = [effect.receipt for effect in world.service.log if effect.label == label]
        if name == "helper":
            is_true = "was cancelled" in said if message.tool_is_error else said.startswith(f"{label} is done")
            world.counts["agents as tools"] += 1
        elif not message.tool_is_error:
            is_true = said in receipts
            world.counts["tool calls that were approved"] += name.startswith("guarded")
        elif "Nobody approved" in said:
            is_true = name == "guarded_briefly" and not receipts
            world.counts["approvals that expired"] += 1
        elif "was denied" in said:
            is_true = self._decisions[label] not in (True, None) and not receipts
            world.counts["tool calls that were denied"] += 1
        elif said.startswith("Declined"):
            is_true = not receipts or name == "look_up"
        else:  # and never the timeout that followed an effect
            is_true = said.startswith("Flaky") and receipts
        assert is_true, f"the call {label} of {name} had the effects {receipts}, and the model was told {said!r}"


def _last_task(messages):
    """What the user last asked for, and the messages since."""
    start = max(place for place, message in enumerate(messages) if message.role == "user")
    return messages[start].content, messages[start + 1 :]


def _answer(task, since):
    results = [message.content for message in since if message.role == "tool"]
    return f"{task} is done: {zlib.crc32(repr(results).encode()):x}"


def unanswered(messages):
    """The calls that are not followed by exactly one result before anything else is said."""
    wrong, awaited = set(), set()
    for message in messages:
        if message.role != "tool":
            wrong, awaited = wrong | awaited, {each.id for each in message.tool_calls}
        elif message.tool_call_id in awaited:
            awaited.remove(message.tool_call_id)
        else:
            wrong.add(message.tool_call_id)
    return wrong | awaited

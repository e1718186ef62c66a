"""The scripted models of a long session of examples/coding_agent.py. They mark their progress in the current folder."""

import asyncio
import os
import re
import signal
from pathlib import Path

from perdure import Delta, Message, ModelReply, TokenUsage, ToolCall
from perdure.testing import ScriptedModel, call

DOLLARS = 1 / 64  # for each reply; sums of it are exact
CORRECTIONS = ["Leave billing.py alone.", "And keep the changelog."]
ANSWER = "All 444 files are written, and billing.py is as it was."
TOPICS = ["north", "south"]
READS = 24  # by each researcher


def die_once(mark):
    if not os.path.exists(mark):
        Path(mark).touch()
        os.kill(os.getpid(), signal.SIGKILL)


async def until(*marks):
    while not all(map(os.path.exists, marks)):
        await asyncio.sleep(0.02)


def reply(text="", *calls):
    calls = [ToolCall(id=f"c{number}", name=each.name, arguments=each.arguments) for number, each in enumerate(calls)]
    message = Message(role="assistant", content=text, tool_calls=calls, model="scripted")
    return ModelReply(message, TokenUsage(input=100, output=10, cost_usd=DOLLARS))


def writes(first, count):
    """So many replies of four calls."""
    for start in range(first, first + 4 * count, 4):
        calls = [
            call("write_file", path=f"out/{number}.py", text=f"n = {number}\n") for number in range(start, start + 4)
        ]
        yield reply(f"Writing from {start}. ", *calls)


def plan(status):
    return call("update_plan", goal="Write the modules", steps=[{"text": "Write them", "status": status}])


def corrected(number):
    """The correction is sent while this reply is on its way, so its call must never be made."""

    async def think(request):
        Path(f"thinking {number}").touch()
        await until(f"sent {number}")
        return reply("Removing it. ", call("write_file", path="billing.py", text=""))

    return think


async def killed_in_a_reply(request):
    if not os.path.exists("first kill"):
        await until(*(f"{topic} 2" for topic in TOPICS))
        request.on_delta(Delta("This is never fin"))
        await until("seen")
        die_once("first kill")
    await until(*(f"{topic} 4" for topic in TOPICS))
    return reply("Testing. ", call("run_command", command="echo ran >> commands; kill -9 $PPID"))


def waits_for_the_first_task(request):
    started = next(each.content for each in request.messages if each.content.startswith("You have started"))
    return reply("Waiting. ", call("wait_for_task", task_id=re.findall(r"- (\w+):", started)[0]))


async def thinks_until_the_other_task_has_ended(request):
    Path("fetched").touch()
    await until("both ended")
    return reply("Nearly there. ", plan("done"))


SCRIPT = [
    reply("Planning. ", plan("doing"), *(call("researcher", task=topic) for topic in TOPICS)),
    *writes(0, 20),
    corrected(0),
    *writes(80, 40),
    killed_in_a_reply,
    *writes(240, 30),
    corrected(1),
    *writes(360, 21),
    waits_for_the_first_task,
    thinks_until_the_other_task_has_ended,
    reply(ANSWER),
]


def coder(request):
    if request.turn is None:
        return reply("Many files have been written.")
    sent = [message.content for message in request.messages]
    assert all(sent.count(text) <= 1 for text in CORRECTIONS)
    step = SCRIPT[request.turn]
    return step(request) if callable(step) else step


async def researcher(request):
    """It is in the middle of a model call at each kill."""
    topic = request.messages[0].content
    if request.turn in (2, 4) and not os.path.exists(mark := f"{topic} {request.turn}"):
        Path(mark).touch()
        await asyncio.Event().wait()
    if request.turn < READS // 4:
        return reply("", *(call("read_file", path=f"{topic}/{4 * request.turn + n}.txt") for n in range(4)))
    Path(f"read {topic}").touch()
    await until("read south", "joined" if topic == "north" else "fetched")
    die_once("third kill")
    return reply(f"Nothing is amiss in the {topic}.")


def agent_of(example):
    return example.build(ScriptedModel(coder, price=1), ScriptedModel(researcher, price=1), context_tokens=4000)

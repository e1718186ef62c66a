"""The fourth kind of history: messages are sent to one agent's thread at any moment, with `on_busy="steer"`."""

import random
from collections import Counter

from perdure import Agent, InvalidInput, Limits, ToolCall
from perdure.testing import ScriptedModel, call
from perdure_checkpoint.storage.rows import UNFINISHED, Tree

from .agents import TOOLS, Agents, unanswered
from .history import History
from .journals import Journals
from .programs import MAYBE, Program
from .service import Flaky
from .world import World

_WAITING = "This call is still waiting"


class Desk(World):
    """After each message from the customer, its agent calls tools or withdraws a call. Otherwise it just answers."""

    def __init__(self, seed, backend):
        self.replied = {}  # by message: when the model first replied to a request that had it
        super().__init__(Program(seed, [], [], busy=0), backend)

    def _graphs(self):
        self.agents, self.agent = Agents(self), Agent("desk", ScriptedModel(self._reply), tools=TOOLS)
        return [self.agent]

    async def _reply(self, request):
        self.require(not unanswered(request.messages), "the model was sent a call without exactly one result")
        await self.dawdle()
        if self.strikes("outages of the model", self.odds.failure):
            raise Flaky
        for message in request.messages:
            self.replied.setdefault(message.content, self.timeline.now)
        if not request.messages[-1].content.startswith("message"):
            return "Noted."
        rng = random.Random(f"{self.program.seed} turn {request.turn}")
        waiting = [each for each in request.messages if each.role == "tool" and each.content.startswith(_WAITING)]
        if waiting and "withdraw_call" in [each.name for each in request.tools] and rng.random() < 0.5:
            withdrawal = call("withdraw_call", handle=waiting[-1].content.split()[-1])
            return ToolCall(**vars(withdrawal) | {"id": f"{request.turn} withdraws {waiting[-1].tool_call_id}"})
        labels = [f"call {request.turn}{MAYBE}{place}" for place in range(rng.choice([0, 1, 1, 2]))]
        return [ToolCall(**vars(call(rng.choice(TOOLS), task=label)) | {"id": label}) for label in labels] or "Noted."


class SteeredRuns(History):
    def __init__(self, seed, backend):
        self.thread = f"seed {seed}"
        super().__init__(Desk(seed, backend), [self.thread])
        self.world.on_commit = self._committed
        self._to_send = [f"message {number}" for number in range(self.luck.randint(2, 4))]
        self._keyed = {text for text in self._to_send if self.luck.random() < 0.5}
        self._on_their_way = []  # processes and messages
        self._sent = {}  # by message: when its sender was answered, and with which run
        self._cancel_odds = self.luck.choice([0, 0, 0.03])

    def _look(self):
        return Tree(self.backend.runs(thread=self.thread), self.backend.questions())

    def _is_over(self, tree):
        last = self.backend.last_started(self.thread)
        is_busy = any(row.status in UNFINISHED for row in tree.runs) or (last and last.status == "failed")
        if not (is_busy or self._to_send or self._on_their_way) and last and last.status == "cancelled":
            self._to_send.append(f"message after {last.id}")  # for the run that reads what that one left
        return not (is_busy or self._to_send or self._on_their_way)

    def _is_in_hand(self, tree):
        return any(self.backend.is_alive(row.owner) for row in tree.runs)

    def _next_move(self, process, tree):
        rt, luck, last = process.rt, self.luck, self.backend.last_started(self.thread)
        if self._to_send and luck.random() < 0.4:
            return self._send(process)
        if last and last.status == "failed" and luck.random() < 0.6:
            return self._resume(rt, last)
        if (
            tree.questions
            and luck.random() < 0.6
            and (reply := self.world.person.reply(rt, luck.choice(tree.questions)))
        ):
            return reply
        if self._is_in_hand(tree) and luck.random() < 0.7:
            return None
        return rt.recover() if luck.random() < 0.7 else rt.work(until_idle=True)

    async def _resume(self, rt, failed):
        self._require_bad_luck(failed)
        try:
            await rt.resume(failed.id)
        except InvalidInput as error:
            assert "was cancelled" in str(error) or "was followed" in str(error), error

    async def _send(self, process):
        """Only a message with a key is sent again when nobody can tell whether it went."""
        if not self._to_send:
            return
        world, rt, text = self.world, process.rt, self._to_send.pop(0)
        self._on_their_way.append((process, text))
        world.note("send", text)
        options = {"thread": self.thread, "on_busy": "steer", "limits": Limits(concurrency=self.luck.choice([1, 256]))}
        options |= {
            "labels": world.tenants.labels(self.thread),
            "context": world.tenants.context(world.ticket_name("")),
        }
        try:
            if text in self._keyed:
                run = await rt.submit(world.agent, text, key=f"{self.thread} {text}", **options)
            else:
                run = await (rt.run if self.luck.random() < 0.7 else rt.submit)(world.agent, text, **options)
            world.note("sent", text, run.id)
            self._sent[text] = world.timeline.now, run.id
        finally:
            if not process.loop.dead:
                self._give_up(process, text)

    def _give_up(self, process, text):
        self._on_their_way.remove((process, text))
        self._to_send += [text] * (text in self._keyed and text not in self._sent)

    def _kill(self, process):
        super()._kill(process)
        for each in [each for each in self._on_their_way if each[0] is process]:
            self._give_up(*each)

    def _committed(self):
        world = self.world
        if world.strikes("cancels at a random moment", self._cancel_odds):
            world.timeline.at(world.timeline.now + world.timeline.lag(), None, self._interject, self._cancel)
        elif self._to_send and self.luck.random() < 0.15:
            world.timeline.at(world.timeline.now + world.timeline.lag(), None, self._interject, self._send)

    async def _cancel(self, process):
        if (last := self.backend.last_started(self.thread)) and last.status in UNFINISHED:
            self.world.note("cancel", last.id)
            await process.rt.cancel(last.id)

    def _interject(self, move):
        if living := [each for each in self.world.processes if not each.disowned and not each.engine.closing]:
            process = self.luck.choice(living)

            async def interject():
                await self._attempt(move(process))
                await self._operate(process)

            self._employ(process, interject())

    def _judge(self):
        world, roots = self.world, self._roots()
        if not (last := self.backend.last_started(self.thread)):
            return
        messages = world.catalog.get(last.id).state.messages
        said = Counter(each.content for each in messages if each.content.startswith("message"))
        assert max(said.values()) == 1 and said.keys() >= self._sent.keys(), f"of {list(self._sent)}, it read {said}"
        assert not unanswered(messages) and not self.backend.questions(), "a call was left open"
        for text, (_, run_id) in self._sent.items():
            if (run := world.catalog.get(run_id)).status == "completed":
                assert text in [each.content for each in run.state.messages], f"run {run_id} completed without {text}"
        self.counts["messages that steered a run"] += sum(
            bool(each.internal) for each in messages if each.content in said
        )
        self._judge_calls(messages, Journals(self.backend, roots))

    def _judge_calls(self, messages, journals):
        world, read = self.world, set()
        late = Counter(each.internal.get("result_of") for each in messages if each.internal)
        had_zombie = any(process.disowned for process in world.processes)
        withdrawn = {
            each.tool_call_id.partition(" withdraws ")[2] for each in messages if "has been withdrawn" in each.content
        }
        self.counts["calls that were withdrawn"] += len(withdrawn)
        assert not withdrawn & world.service.effects.keys(), f"of {withdrawn}, one took effect"
        for message in messages:
            read.add(message.content)
            label = message.tool_call_id
            if message.role == "tool" and message.content.startswith(_WAITING):
                self.counts["calls that a run went on without"] += 1
                # After a cancel, the next run tells of a withdrawn call too if its task had yet to end.
                assert late[label] in (1, label not in withdrawn), f"the result of {label} came {late[label]} times"
            elif message.role == "tool" and "was not made" in message.content:
                self.counts["calls that a message forestalled"] += 1
                assert label not in world.service.effects, f"{label} took effect, and the model was told otherwise"
            for each in message.tool_calls:
                effect = world.service.effects.get(each.id)
                if effect and not had_zombie:
                    began = journals.first_intent(effect.call)
                    # A call that waited for approval may begin after messages that follow it, once they have a reply.
                    known = read | {text for text, at in world.replied.items() if at <= began}
                    unread = [text for text, (at, _) in self._sent.items() if at < began and text not in known]
                    assert not unread or self._was_queued(unread, effect), f"{each.id} began before {unread} was read"

    def _was_queued(self, texts, effect):
        """Whether these went to later runs, as they do behind a failed one."""
        return all(self._sent[text][1] != effect.call[0] for text in texts)

"""Whoever answers the inbox. They tell the truth, and object to a question that the program gave no cause for."""

import asyncio
import re

from perdure import AlreadyAnswered, Outcome
from perdure_graph.runs.questions import question_from


class Person:
    def __init__(self, world):
        self._world = world
        # By run and task:
        self.cleaned_up = set()  # it made a step while it handled an exception
        self.strayed = {}  # its node, once a try has left out calls that an earlier one made
        # By prompt:
        self.timeouts = {}  # its seconds, and the earliest that they can be over
        self.withdrawn = set()  # it lost a race, and an effect has followed from that
        self.accepted = {}  # the answer
        # By the id of a child run that a clean-up put in doubt:
        self.standing = {}  # whether it still stands
        self.undone_runs = set()  # it does not, or is under one that does not

    def expects_mismatch(self, error):
        return any(run_id in error and repr(node) in error for (run_id, _), node in self.strayed.items())

    def check_inbox(self, tree):
        if self.withdrawn and tree.runs[0].status == "waiting":
            for prompt in (question_from(row).prompt for row in tree.questions):
                self._world.require(prompt not in self.withdrawn, f"the cancelled question {prompt} is in the inbox")

    def reply(self, rt, row):
        """The work of answering a question, or None if it is too soon to say."""
        world, question = self._world, question_from(row)
        task = row.run_id, int(row.address.partition("/")[0])
        if "may have undone" in question.prompt:
            world.require(task in self.cleaned_up, f"nothing was undone, yet the run asks: {question.prompt}")
            kind = "questions after a clean-up"
            answer = self._child_stands(question.prompt) if question.kind == "ask" else self._still_stands(question.key)
        elif "may have changed 'receipt'" in question.prompt:
            kind, answer = "questions about a change that was lost", True
        elif question.kind == "approval":
            kind, answer = "approvals that were answered", world.agents.decide(question)
        elif question.key:
            kind, answer = "unknown outcomes", world.service.outcome(question.key)
        elif question.kind == "unknown_outcome" or question.schema.get("type") == "boolean":
            world.require(task in self.strayed, f"the task made the same calls, yet the run asks: {question.prompt}")
            kind, answer = "questions about calls with no record", question.kind == "ask" or Outcome.retry()
        else:
            return self._answer(rt, question, row.created_at)
        if answer is None:
            return None
        world.counts[kind] += 1
        world.note("answer", question.prompt, question.key, answer)
        return rt.answer(question.id, answer)

    def _child_stands(self, prompt):
        """A rival always does, since its race would otherwise be open again."""
        world, (graph, run_id) = self._world, re.search(r"'(\w+)' \((\w+)\)", prompt).groups()
        if run_id not in self.standing:
            self.standing[run_id] = graph != world.child.name or world.luck.random() < 0.4
            if not self.standing[run_id]:
                world.counts["child runs that were undone"] += 1
                self.undone_runs.update(row.id for row in world.backend.tree(run_id).runs)
        return self.standing[run_id]

    def _still_stands(self, key):
        world = self._world
        effect = world.service.ledger.get(key) or world.service.unread.get(key)
        assert effect, f"the run asks whether {key} was undone, and it never happened"
        if effect.undone:
            world.counts["effects that were undone"] += 1
            return Outcome.retry()
        # An idempotent step may have had several receipts, and its node knows one of them.
        return Outcome.done() if effect.is_idempotent else Outcome.done(effect.receipt)

    async def _answer(self, rt, question, asked_at):
        world, prompt = self._world, question.prompt
        if prompt in self.timeouts and world.luck.random() < 0.5:
            await asyncio.sleep(0.02 * world.luck.random())
        late = prompt in self.timeouts and world.timeline.now > asked_at + self.timeouts[prompt][0]
        answer = f"{prompt} {world.luck.random()}"
        world.counts["answers"] += 1
        world.note("answer", answer)
        try:
            run = await rt.answer(question.id, answer)
        except AlreadyAnswered:
            world.counts["answers that came too late"] += late
            raise
        world.require(not late, f"an answer to {prompt} was accepted after its deadline")
        self.accepted[prompt] = answer
        return run

"""History's sums against what a provider billed, for generated trees of agents.

PERDURE_BILLING_SEEDS=200 runs that many seeds on each database, in place of one.
"""

import json
import os
import random
import re
import shutil
from collections import defaultdict
from datetime import UTC, datetime, timedelta

import msgspec
import pytest

from perdure import Agent, FallbackModel, Price, RunFailed, Runtime
from perdure.testing import Clock
from perdure_graph.progress import records
from tests.provider_server import Fault, ProviderServer, Reply

from .history_support import as_released, on_both

SEEDS = range(4, 4 + int(os.environ.get("PERDURE_BILLING_SEEDS", 1)))  # the first has every kind of event
PRICES = {"big": Price(15, 75, cached_input=1.5), "small": Price(0.8, 4, cached_input=0.08), "local": None}
NAMES = ["triage", "billing", "legal", "scout", "clerk"]
GROUPS = ("model", "agent", "day", "label:tenant")


def read(page: int) -> str:
    """Read a page."""
    return "word " * 300


class Provider:
    """Answers at random, and keeps its own bill from nothing but the requests, its replies and the clock."""

    def __init__(self, rng, clock):
        self.rng, self.clock, self.tenant, self.turns_left = rng, clock, None, 0
        self.bill, self.seen = [], set()

    def __call__(self, body):
        rng, model = self.rng, body["model"]
        self.clock.advance(rng.choice([1, 1, 1, 86_400]))
        if model == "flaky" or (rng.random() < 0.1 and "retry" not in self.seen):
            self.seen.add("fallback" if model == "flaky" else "retry")
            return Fault(400 if model == "flaky" else 500)
        taken = rng.randrange(1, 5000)
        usage = taken, rng.randrange(1, 500), rng.choice([0, rng.randrange(taken)])
        # A request for a summary does not say whose it is, so each agent has a summarizer of its own.
        is_summary = model.startswith("summaries-")
        agent = model.removeprefix("summaries-") if is_summary else re.search(r"You are (\w+)", json.dumps(body))[1]
        price = PRICES["small" if is_summary else model]
        cost = price and ((taken - usage[2]) * price.input + usage[2] * price.cached_input + usage[1] * price.output)
        day = str(datetime.fromtimestamp(self.clock(), UTC).date())
        keys = dict(zip(GROUPS, (model, agent, day, self.tenant), strict=True))
        self.bill.append((keys, *usage[:2], cost and cost / 1e6))
        if is_summary:
            self.seen.add("summary")
            return Reply("They read.", usage=usage)
        return self._turn([tool.get("function", tool)["name"] for tool in body["tools"]], usage)

    def _turn(self, tools, usage):
        self.turns_left -= 1
        if self.turns_left < 0:
            return Reply("Done.", usage=usage)
        if self.rng.random() < 0.1:
            self.seen.add("rejected")
            return Reply("I would", stop="truncated", usage=usage)
        name = self.rng.choice([*tools, "read", "read"])
        self.seen.add("handoff" if name.startswith("transfer") else "child" if name in NAMES else "tool")
        arguments = {"page": self.turns_left} if name == "read" else {"task": "Look."} if name in NAMES else {}
        return Reply(calls=[(name, arguments)], usage=usage)

    def billed(self, group):
        lines = defaultdict(lambda: [0, 0, 0, 0])
        for keys, taken, given, cost in self.bill:
            amounts = taken, given, cost or 0, 0 if cost else taken + given
            lines[keys[group]] = [sum(pair) for pair in zip(lines[keys[group]], amounts, strict=True)]
        return {key: pytest.approx(amounts, rel=1e-9) for key, amounts in lines.items()}


def team(rng, server):
    """Each agent may hand off to, or call as a tool, those that follow it."""
    api = rng.choice(["openai-chat", "anthropic"])
    models = [server.model(api, name, price=price) for name, price in PRICES.items() if price]
    models += [server.model("openai-chat", "local"), FallbackModel(server.model(api, "flaky"), models[0])]
    agents = []
    for name in reversed(NAMES):
        others = rng.sample(agents, len(agents))
        split = rng.randrange(len(others) + 1)
        options = {"context_tokens": 1200, "compact": server.model(api, f"summaries-{name}", price=PRICES["small"])}
        tools, handoffs = [read, *others[:split]], others[split:]
        agents.append(Agent(name, rng.choice(models), f"You are {name}.", tools, handoffs=handoffs, **options))
    return agents[-1]


def finished(rt, start):
    while True:
        try:
            return start()
        except RunFailed as failure:  # a reply was cut short, and is paid for all the same
            start = lambda run=failure.run: rt.resume(run.id)  # noqa: E731


def counted(history):
    return [
        {
            line.key: [line.input_tokens, line.output_tokens, line.known_cost_usd, line.unpriced_tokens]
            for line in history.cost_by(group)
            if line.input_tokens or line.known_cost_usd
        }
        for group in GROUPS
    ]


@on_both
@pytest.mark.parametrize("seed", SEEDS)
def test_each_sum_is_what_the_provider_billed(seed, workspace, database_kind, monkeypatch):
    rng, clock = random.Random(seed), Clock(datetime(2030, 1, 1, 12, tzinfo=UTC))
    provider = Provider(rng, clock)
    with ProviderServer(default=provider) as server, Runtime(workspace, clock=clock) as rt:
        agent = team(rng, server)
        for thread, provider.tenant in (("one", "acme"), ("one", "acme"), ("two", None)):
            provider.turns_left, labels = 6, {"tenant": provider.tenant} if provider.tenant else {}
            finished(rt, lambda: rt.run(agent, "Help.", thread=thread, labels=labels))  # noqa: B023
        provider.turns_left, provider.tenant = 3, "acme"
        finished(rt, lambda point=rng.choice(rt.checkpoints("one")): rt.fork(point.id))  # noqa: B008
        billed = [provider.billed(group) for group in GROUPS]
        assert counted(rt.history) == billed
        rt.rebuild_history()
        assert counted(rt.history) == billed
    if len(SEEDS) == 1:
        assert provider.seen == {"tool", "handoff", "child", "summary", "fallback", "retry", "rejected"}
    if database_kind == "sqlite":  # the release kept no history in PostgreSQL
        as_released(old := shutil.copytree(workspace, workspace.parent / "old"))
        with monkeypatch.context() as patch:
            patch.setattr(records, "decode", without_agents(records.decode))
            with Runtime(old) as rt:
                assert counted(rt.history)[:3] == billed[:3]  # it had no labels
    with Runtime(workspace, clock=clock) as rt:
        rt.prune(keep_last=1)
        rt.rebuild_history()
        rt.delete_thread("two")
        clock.advance(1)
        assert rt.history.prune_sessions_before(timedelta(0)) >= 3
        assert counted(rt.history) == billed


def without_agents(decode):
    """Reads spends as format 1 wrote them."""

    def read(*arguments):
        record = decode(*arguments)
        return msgspec.structs.replace(record, agent=None) if isinstance(record, records.Spend) else record

    return read

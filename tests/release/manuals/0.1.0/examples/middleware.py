"""Two middleware: one keeps email addresses from the model, and one answers a repeated request from the store.

    python examples/middleware.py

The model is scripted, so it needs no key. For a real one, pass model="anthropic:claude-sonnet-5-5" or the like.
"""

import hashlib
import json
import re
import tempfile
from collections.abc import Awaitable, Callable
from dataclasses import replace

from perdure import Agent, Context, Message, Middleware, ModelReply, ModelRequest, Runtime, TokenUsage
from perdure.testing import ScriptedModel

Proceed = Callable[[ModelRequest], Awaitable[ModelReply]]


class Redact(Middleware):
    """Hides a pattern in what is sent, tools' results and requests for summaries included. The record keeps it."""

    def __init__(self, pattern: str) -> None:
        self._pattern = re.compile(pattern)

    async def model(self, request: ModelRequest, proceed: Proceed, ctx: Context) -> ModelReply:
        hidden = [m.model_copy(update={"content": self._pattern.sub("[hidden]", m.content)}) for m in request.messages]
        return await proceed(replace(request, messages=hidden))


class Cache(Middleware):
    """Shares replies between runs and processes. Give each model its own `name`, since a request names no model."""

    def __init__(self, name: str, ttl: float = 3600) -> None:
        self._namespace, self._ttl = ("replies", name), ttl

    async def model(self, request: ModelRequest, proceed: Proceed, ctx: Context) -> ModelReply:
        messages = [m.model_dump(include={"role", "content", "images", "tool_calls"}) for m in request.messages]
        asked = [request.instructions, messages, [tool.to_json() for tool in request.tools], request.output_schema]
        key = hashlib.sha256(json.dumps(asked).encode()).hexdigest()
        if stored := await ctx.store.get(self._namespace, key):
            return ModelReply(Message.model_validate_json(stored), TokenUsage(cost_usd=0))
        reply = await proceed(request)
        if reply.stop_reason in ("end", "tool_calls"):
            await ctx.store.put(self._namespace, key, reply.message.model_dump_json(), ttl=self._ttl)
        return reply


agent = Agent(
    "support",
    model=ScriptedModel(lambda request: f"You wrote: {request.messages[-1].content}"),
    middleware=[Redact(r"[\w.+-]{1,64}@[\w-]+(\.[\w-]+)+"), Cache("scripted")],
)

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as workspace, Runtime(workspace) as rt:
        for address in ("one@example.com", "two@example.org"):
            run = rt.run(agent, f"Unsubscribe {address} please")
            print(f"{run.output} ({run.usage.tokens} tokens)")

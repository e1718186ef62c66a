"""One run of another framework's agent, as steps of the node that it runs in. Every adapter is built on this."""

import functools
from collections.abc import Awaitable, Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, Self

from ..agents import CallingNode
from .bodies import INSIDE, cannot_ask
from .calls import Call, Reply, Result
from .crossing import Back, from_coroutine, from_thread
from .jobs import Ids, job_in
from .objects import Closures, picture_of
from .origins import Origin
from .records import RunRecords
from .replies import count_reply
from .settings import ToolSettings, were_made_in
from .tool_calls import ToolCaller
from .trails import FailedRuns, Trail


class AgentRun:
    """Records the calls of one run of an agent. Its methods may be called from any thread or event loop of the node.

    Inside a step, as in a tool that runs another agent, nothing can be recorded. Calls are then made directly, and only
    counted, and a lost reply leaves the step around them in doubt.
    """

    def __init__(self, node: CallingNode, records: RunRecords, tools: ToolSettings) -> None:
        self._node, self._records, self._agent, self._undos = node, records, records.origin.agent, node.undos
        self._failed, self._offered = FailedRuns(node), frozenset[str]()
        self._caller = ToolCaller(node, records, tools)

    @classmethod
    def begin(
        cls,
        agent: str,
        prompt: Any,
        said: str,
        tools: ToolSettings,
        *,
        context: Any = None,
        conversation: Hashable = None,
        owner: object = None,
        ids: Mapping[str, Any] | None = None,
        fresh: Collection[str] = (),
        said_before: Sequence[str] = (),
    ) -> Self | None:
        """A run of the node that is calling, or None outside a node.

        `prompt` is the user's input, which must be the same on every try but for readings of the clock. `said` is its
        text, for history. What tools change in `context` is changed again on a replay. `conversation` stands for the
        messages before the prompt, so that a run in another conversation is not taken for a retry. `owner` is the
        agent's own object, for the same reason. `ids` has whatever else the caller gave to say whose job this is,
        such as metadata or the id of a thread. They are compared as the context is. `fresh` has the places of those
        that are surely drawn at random on each try, such as "metadata.id", and which a replay need not have again.
        `said_before` has the texts of the user's earlier messages, oldest first, so that a replay in another
        conversation does not get this run's records.
        """
        if (node := CallingNode.find()) is None:
            return None
        job, around = job_in(picture_of(node, context)), INSIDE.get()
        outer = around.trail.origin if around else None
        known = Ids.of(node, ids or {}, fresh)
        origin = Origin(agent, prompt, said, conversation, [job], known, outer, owner, said_before)
        records = RunRecords(node, Trail(origin), context, Closures(node, were_made_in(tools, node)))
        return cls(node, records, tools.within(around.tools) if around else tools)

    @property
    def tools(self) -> ToolSettings:
        """The options of the run's tools. Set it if they change, as at a handoff."""
        return self._caller.tools

    @tools.setter
    def tools(self, tools: ToolSettings) -> None:
        self._caller.tools = tools

    def check_tools(self, offered: Collection[str], functions: Mapping[str, Any] | None = None) -> None:
        """Call this before each call of the model, with the names of the tools whose calls will come to `tool`.

        `functions` has, by name, the function of each tool, and any other code of the user's that the agent has. With
        them, a run is known by what they close over, and another object of the agent can take a failed run over.
        """
        if functions is not None:
            self._records.note_functions(functions)
        self._offered = frozenset(offered)
        self.tools.warn_of_misspellings(offered)
        for name in offered if self._node.is_inside_step else ():
            if self.tools.of(name).get("approval"):  # said now, before the agent has done anything
                raise cannot_ask(f"Agent {self._agent!r}", name)

    async def model(self, call: Callable[[], Awaitable[Reply]], instructions: str = "") -> Any:
        """Call the model, unless this reply is on record. Returns the reply's `data`.

        `instructions` are those that the model is sent. They may say which job the run is for.
        """
        return await from_coroutine(self._node, functools.partial(self._model, call, instructions))

    def model_sync(self, call: Callable[[], Reply], instructions: str = "") -> Any:
        """As `model`, blocking."""
        return from_thread(self._node, functools.partial(self._model, call, instructions))

    async def tool(self, call: Call, invoke: Callable[[Mapping[str, Any] | None], Awaitable[Result]]) -> Result:
        """Get any approval, and make the call as a step. `invoke` is given the arguments if they were edited."""
        return await from_coroutine(self._node, functools.partial(self._caller.call, call, invoke))

    def tool_sync(self, call: Call, invoke: Callable[[Mapping[str, Any] | None], Result]) -> Result:
        """As `tool`, blocking."""
        timeout = self.tools.of(call.name).get("timeout") or call.timeout
        return from_thread(self._node, functools.partial(self._caller.call, call, invoke), may_time_out=bool(timeout))

    async def approve(self, call: Call) -> Mapping[str, Any] | Result:
        """Ask about a call that the framework wants approved. Returns the arguments to use, or the denial."""
        return await from_coroutine(self._node, lambda _: self._caller.approve(call))

    async def step(self, name: str, place: str, call: Callable[[], Awaitable[Any]], *, idempotent: bool) -> Any:
        """Record any other work of the framework's. Calls with one `name` and `place` must come in the same order."""

        async def work(back: Back) -> Any:
            async def body() -> Any:
                return await back(call)

            await self._records.ensure_started()
            _, call_id = self._records.next_call(f"{name} at {place}")
            if self._node.is_inside_step:
                return await body()
            if idempotent:
                return await self._node.spending_step(name, call_id, body)
            return await self._node.ctx.step(name, body, call_id=call_id)

        return await from_coroutine(self._node, work)

    def fail(self) -> None:
        """Call this if the run ends in an exception or a cancel, so that a retry does not repeat its calls."""
        self._failed.note_failed(self._records.origin)
        self._failed.add(self._records.trail, self._records.context_now(), self._undos)

    async def _model(self, call: Callable[[], Any], instructions: str, back: Back) -> Any:
        called: list[str] = []

        async def ask_model() -> Any:
            reply: Reply = await back(call)
            count_reply(self._node, message := reply.message)
            called[:] = [each.name for each in message.tool_calls]
            taken = self._records.origin.taken_from(instructions, [each.arguments for each in message.tool_calls])
            return [[[each.id, each.name] for each in message.tool_calls], reply.data, *taken]

        def leads_to_step() -> bool:
            """A reply that only calls tools is committed with their intents. An answer is committed at once."""
            return bool(called) and self._offered.issuperset(called)

        await self._records.ensure_started()
        return await self._records.next_reply(ask_model, leads_to_step, instructions)


def records_of(run: AgentRun) -> RunRecords:
    """For Perdure's own adapters. It is no part of the public API."""
    return run._records

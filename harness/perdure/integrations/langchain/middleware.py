"""The middleware that passes an agent's model calls and tool calls through an `AgentRun`."""

import threading
import uuid
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from typing import Annotated, Any, NotRequired, cast

from langchain.agents.middleware import AgentMiddleware, AgentState, ModelRequest, ModelResponse, ToolCallRequest
from langchain.agents.middleware.types import PrivateStateAttr
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import (
    AIMessage,
    ToolMessage,
    message_to_dict,
    messages_from_dict,
)
from langchain_core.outputs import LLMResult
from langchain_core.tools import BaseTool, ToolException
from langchain_core.tracers.context import register_configure_hook
from langgraph.channels import EphemeralValue
from langgraph.channels.untracked_value import UntrackedValue
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.config import get_config
from langgraph.errors import GraphBubbleUp, GraphInterrupt, ParentCommand
from langgraph.runtime import Runtime
from langgraph.types import Command
from pydantic import BaseModel

from perdure_checkpoint.codec import Codec, encode_any
from perdure_checkpoint.errors import NotStorable
from perdure_checkpoint.system import bound

from ...agents import CallingNode, Message, TokenUsage, plain
from ..bodies import INSIDE, stop_if_lost
from ..calls import Call, Reply, Result
from ..crossing import at_once
from ..fresh import fresh_places
from ..replies import count_reply, reply_of
from ..runs import AgentRun, records_of
from ..settings import ToolSettings
from .inputs import ids_of, prompt_of, said_before
from .threads import Thread

_SERIALIZER = JsonPlusSerializer()  # with which LangGraph's checkpointers would store the same values
_SIGNALS = {cls.__name__: cls for cls in (GraphInterrupt, ParentCommand)}  # exceptions that are no failures
_PLACE = "langgraph_checkpoint_ns"  # in a call's metadata: the node that makes it, and those around that


class _State(AgentState[Any]):
    perdure_run: NotRequired[Annotated[Any, UntrackedValue, PrivateStateAttr]]
    perdure_turn: NotRequired[Annotated[Any, EphemeralValue, PrivateStateAttr]]  # see `threads`


class PerdureMiddleware(AgentMiddleware[Any, Any]):
    """Records an agent's model calls and tool calls, whenever it runs inside a node or workflow.

    `tools` gives a tool, by name, the options of `@tool`.
    """

    state_schema = _State

    def __init__(self, *, tools: Mapping[str, Mapping[str, Any]] | None = None) -> None:
        super().__init__()
        self._settings = ToolSettings(tools)

    def before_agent(self, state: Any, runtime: Runtime[Any]) -> dict[str, Any] | None:
        if (begun := self._begin(state, runtime, blocks=True)) is None:
            return None
        run, thread = begun
        return at_once(thread.rewound(records_of(run).start_sync(thread.note))) | {"perdure_run": run}

    async def abefore_agent(self, state: Any, runtime: Runtime[Any]) -> dict[str, Any] | None:
        if (begun := self._begin(state, runtime, blocks=False)) is None:
            return None
        run, thread = begun
        return await thread.rewound(await records_of(run).start(thread.note)) | {"perdure_run": run}

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[[Any], ModelResponse[Any]]) -> Any:
        if (run := self._run_for_model(request)) is None:
            return handler(request)
        turn = _Turn(request)

        def call() -> Reply:
            with bound(_WATCHER, _UNWATCHED):  # the step counts this reply, so nothing else may
                return turn.reply(handler(request))

        return turn.response(run.model_sync(call, request.system_prompt or ""))

    async def awrap_model_call(self, request: ModelRequest[Any], handler: Callable[[Any], Awaitable[Any]]) -> Any:
        if (run := self._run_for_model(request)) is None:
            return await handler(request)
        turn = _Turn(request)

        async def call() -> Reply:
            with bound(_WATCHER, _UNWATCHED):
                return turn.reply(await handler(request))

        return turn.response(await run.model(call, request.system_prompt or ""))

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[Any], Any]) -> Any:
        if (run := self._run_for_tool(request)) is None:
            return handler(request)
        use = _ToolUse(request, run)

        def invoke(edited: Mapping[str, Any] | None) -> Result:
            try:
                with use.watched(edited) as watched:
                    return use.result(handler(watched))
            except (GraphInterrupt, ParentCommand) as signal:
                return use.result(signal)

        return use.output(run.tool_sync(use.call, invoke))

    async def awrap_tool_call(self, request: ToolCallRequest, handler: Callable[[Any], Awaitable[Any]]) -> Any:
        if (run := self._run_for_tool(request)) is None:
            return await handler(request)
        use = _ToolUse(request, run)

        async def invoke(edited: Mapping[str, Any] | None) -> Result:
            try:
                with use.watched(edited) as watched:
                    return use.result(await handler(watched))
            except (GraphInterrupt, ParentCommand) as signal:
                return use.result(signal)

        return use.output(await run.tool(use.call, invoke))

    def _begin(self, state: Any, runtime: Runtime[Any], *, blocks: bool) -> tuple[AgentRun, Thread] | None:
        if (node := CallingNode.find()) is None:
            return None
        given, fresh = _INVOCATIONS.input()
        prompt = prompt_of(state["messages"], given)
        content, text = (prompt.content, str(prompt.text)) if prompt else (None, "")
        conversation = _thread() or hash(tuple(str(each.content) for each in state["messages"] if each is not prompt))
        name, ids = _agent_name() or "agent", ids_of(given)
        run = AgentRun.begin(
            name,
            content,
            text,
            self._settings,
            context=runtime.context,
            conversation=conversation,
            owner=self,
            ids=ids,
            fresh=fresh,
            said_before=said_before(given),
        )
        if run is None:
            return None
        _INVOCATIONS.follow(run)
        return run, Thread(node, state, prompt, records_of(run).notes_ahead, blocks=blocks)

    def _run_of(self, request: ModelRequest[Any] | ToolCallRequest, place: Any) -> AgentRun | None:
        """An invocation that resumes from LangGraph's own interrupt has no start.

        It goes on with the run that was interrupted. If that was in another task, each of its calls is a run.
        """
        with _INVOCATIONS.lock:
            if run := cast(AgentRun | None, request.state.get("perdure_run")) or _INVOCATIONS.current():
                return run
            name, context = _agent_name() or "agent", request.runtime.context
            _, fresh = _INVOCATIONS.input()
            run = AgentRun.begin(name, place, "", self._settings, context=context, ids=ids_of(None), fresh=fresh)
            if run and records_of(run).resume(_thread()):
                _INVOCATIONS.follow(run)
            return run

    def _run_for_model(self, request: ModelRequest[Any]) -> AgentRun | None:
        if run := self._run_of(
            request, [getattr(each, "tool_call_id", None) for each in request.state["messages"][-1:]]
        ):
            functions = {tool.name: _function_of(tool) for tool in request.tools if isinstance(tool, BaseTool)}
            run.check_tools(functions.keys(), functions)
        return run

    def _run_for_tool(self, request: ToolCallRequest) -> AgentRun | None:
        return self._run_of(request, request.tool_call["id"])


def _function_of(tool: BaseTool | None) -> Any:
    """A tool that is a class of the user's has its code in a method."""
    return getattr(tool, "coroutine", None) or getattr(tool, "func", None) or (tool and tool._run)


def _agent_name() -> str | None:
    name: str | None = get_config().get("metadata", {}).get("lc_agent_name")
    return name


def _thread() -> tuple[str | None, str] | None:
    thread = get_config().get("configurable", {}).get("thread_id")
    return None if thread is None else (_agent_name(), str(thread))


class _Invocations(BaseCallbackHandler):
    """Tells each run how its invocation of the graph ended, which no hook of a middleware is told.

    It also counts the replies that other middleware gets from a model of its own, as for a summary.
    """

    run_inline = ignore_agent = ignore_retriever = ignore_retry = ignore_custom_event = True

    def __init__(self) -> None:
        self.lock = threading.Lock()  # since the tools of one reply may run on threads
        self._graphs: dict[Any, Any] = {}  # by LangChain's id for a node that is running, that of its invocation
        self._inputs: dict[Any, tuple[Any, frozenset[str]]] = {}
        self._runs: dict[Any, tuple[AgentRun, Any]] = {}

    def follow(self, run: AgentRun) -> None:
        if graph := self._graph():
            self._runs[graph] = run, _thread()

    def current(self) -> AgentRun | None:
        return self._runs.get(self._graph(), [None])[0]

    def input(self) -> tuple[Any, frozenset[str]]:
        """What the caller gave this invocation, which the state mixes with the thread's, and which ids are fresh."""
        return self._inputs.get(self._graph(), (None, frozenset()))

    def graph_of(self, node: Any) -> Any:
        return self._graphs.get(node)

    def on_chain_start(
        self, serialized: Any, inputs: Any, *, run_id: Any, parent_run_id: Any = None, **__: Any
    ) -> None:
        self._graphs[run_id] = parent_run_id
        if CallingNode.find():
            self._inputs[run_id] = inputs, fresh_places()

    def on_chain_end(self, outputs: Any, *, run_id: Any, **_: Any) -> None:
        self._ended(run_id, has_failed=False)

    def on_chain_error(self, error: BaseException, *, run_id: Any, **_: Any) -> None:
        self._ended(run_id, has_failed=not isinstance(error, GraphBubbleUp))

    def on_chat_model_start(self, *_: Any, **__: Any) -> None:
        """Without this method, LangChain would turn each request into text for `on_llm_start`."""

    def on_llm_end(self, response: LLMResult, *, parent_run_id: Any = None, **_: Any) -> None:
        if _WATCHER.get() is None:
            while parent_run_id and parent_run_id not in self._runs:
                parent_run_id = self._graphs.get(parent_run_id)
            if parent_run_id:
                _count(response)

    def _graph(self) -> Any:
        return self.graph_of(getattr(get_config().get("callbacks"), "parent_run_id", None))

    def _ended(self, run_id: Any, has_failed: bool) -> None:
        self._graphs.pop(run_id, None)
        self._inputs.pop(run_id, None)
        if has_failed and isinstance(watcher := _WATCHER.get(), _Watcher):
            watcher.graph_failed(run_id)
        run, thread = self._runs.pop(run_id, (None, None))
        if run and has_failed:
            run.fail()
        elif run and thread:
            records_of(run).pause(thread)  # an interrupt looks like any other end


_INVOCATIONS = _Invocations()
register_configure_hook(ContextVar[Any]("perdure_langchain_invocations", default=_INVOCATIONS), inheritable=True)


class _Turn:
    """One call of the model."""

    def __init__(self, request: ModelRequest[Any]) -> None:
        self._request = request
        self._live: ModelResponse[Any] | None = None

    def reply(self, response: ModelResponse[Any]) -> Reply:
        self._live = response
        for message in response.result:
            message.id = message.id or str(uuid.uuid4())
        data = {"messages": [plain(message_to_dict(each)) for each in response.result]}
        if (answer := response.structured_response) is not None:
            try:
                data["answer"] = encode_any(answer, "the structured response")
            except NotStorable:
                data["answer"] = plain(answer)
        return Reply(data, _shown(response.result))

    def response(self, data: Any) -> ModelResponse[Any]:
        if self._live is not None:
            return self._live
        schema = getattr(self._request.response_format, "schema", None)
        answer = Codec([] if isinstance(schema, dict | None) else [schema]).decode_plainly(data.get("answer"))
        return ModelResponse(messages_from_dict(data["messages"]), answer)


def _shown(messages: Sequence[Any]) -> Message:
    said = next((each for each in messages if isinstance(each, AIMessage)), AIMessage(""))
    used: Any = said.usage_metadata or {}
    cached = (used.get("input_token_details") or {}).get("cache_read") or 0
    usage = TokenUsage(input=used.get("input_tokens", 0), output=used.get("output_tokens", 0), cached_input=cached)
    model = said.response_metadata.get("model_name") or said.response_metadata.get("model")
    shown = {"role": "assistant", "content": str(said.text), "tool_calls": said.tool_calls}
    return reply_of([shown], str(said.text), _agent_name(), model, usage)


def _count(response: LLMResult) -> None:
    if node := CallingNode.find():
        for choices in response.generations:
            count_reply(node, _shown([getattr(each, "message", None) for each in choices]))


class _Watcher(BaseCallbackHandler):
    """Sees a tool's error before the middleware that is listed after ours can try the call again.

    If the tool is a step, this also sees the calls of any model, or agent with no adapter, that it runs.
    """

    run_inline = raise_error = True

    def __init__(self, is_step: bool) -> None:
        self._body = INSIDE.get() if is_step else None
        self._place = get_config().get("metadata", {}).get(_PLACE)
        self._effects: dict[Any, str] = {}  # by the id of an agent's graph, its last tool that may have had one

    def graph_failed(self, graph: Any) -> None:
        if self._body and graph in self._effects:
            self._body.unfinished = self._effects[graph]

    def on_tool_start(
        self, serialized: dict[str, Any], *_: Any, parent_run_id: Any = None, metadata: Any = None, **__: Any
    ) -> None:
        is_inner = (metadata or {}).get(_PLACE, self._place) != self._place
        if self._body and is_inner and self._body.note_unadapted_call(serialized["name"]):
            self._effects[_INVOCATIONS.graph_of(parent_run_id)] = serialized["name"]

    def on_llm_end(self, response: LLMResult, **_: Any) -> None:
        if self._body:
            _count(response)

    def on_tool_error(self, error: BaseException, **_: Any) -> None:
        stop_if_lost(error)


_WATCHER: ContextVar[Any] = ContextVar("perdure_langchain_watcher", default=None)
register_configure_hook(_WATCHER, inheritable=False)
_UNWATCHED = BaseCallbackHandler()


class _ToolUse:
    """One call of a tool."""

    def __init__(self, request: ToolCallRequest, run: AgentRun) -> None:
        self._request, self._run, asked = request, run, request.tool_call
        self.call = Call(asked["id"] or "", asked["name"], plain(asked["args"]), function=_function_of(request.tool))
        if request.tool and run.tools.of(asked["name"]):  # only the options need these, which are slow to work out
            schema: Any = request.tool.tool_call_schema
            if isinstance(schema, dict):
                self.call = replace(self.call, schema=schema)
            elif issubclass(schema, BaseModel):
                self.call = replace(self.call.validated_by(schema), schema=schema.model_json_schema())
        self._live: list[Any] = []

    @contextmanager
    def watched(self, edited: Mapping[str, Any] | None) -> Iterator[ToolCallRequest]:
        """The request to pass on, in which no lost reply is taken for an ordinary error."""
        request, tool = self._request, self._request.tool
        if edited is not None:
            request = request.override(tool_call={**request.tool_call, "args": dict(edited)})
        if tool and (handle := tool.handle_tool_error):

            def handled(error: ToolException) -> Any:
                stop_if_lost(error)
                return handle(error) if callable(handle) else handle if isinstance(handle, str) else str(error)

            request = request.override(tool=tool.model_copy(update={"handle_tool_error": handled}))
        with bound(_WATCHER, _Watcher(self._run.tools.of(self.call.name).get("step", True))):
            yield request

    def result(self, output: Any) -> Result:
        """A plain message is kept as its content alone."""
        self._live.append(output)
        if isinstance(output, ToolMessage):
            result = Result(output.content, is_error=output.status == "error")
            if output.artifact is not None:
                with suppress(TypeError):  # the model does not read it, and no checkpointer could store it
                    return replace(result, data={"artifact": list(_SERIALIZER.dumps_typed(output.artifact))})
            return result
        if isinstance(output, GraphInterrupt | ParentCommand):
            name = "ParentCommand" if isinstance(output, ParentCommand) else "GraphInterrupt"
            return Result(name, {"signal": name, "output": list(_SERIALIZER.dumps_typed(output.args[0]))})
        updates = [
            each.update for each in (output if isinstance(output, list) else [output]) if isinstance(each, Command)
        ]
        added = [each for update in updates if isinstance(update, dict) for each in update.get("messages", ())]
        content = next((each.content for each in added if isinstance(each, ToolMessage)), "")
        return Result(content, {"output": list(_SERIALIZER.dumps_typed(output))})

    def output(self, result: Result) -> Any:
        data = result.data or {}
        if "output" in data:
            output = self._live[-1] if self._live else _SERIALIZER.loads_typed(tuple(data["output"]))
            if "signal" in data:
                raise output if self._live else _SIGNALS[data["signal"]](output)
            return output
        if self._live and getattr(self._live[-1], "content", None) == result.value and result.edited is None:
            return self._live[-1]
        has_blocks = isinstance(result.value, list) and all(isinstance(each, str | dict) for each in result.value)
        return ToolMessage(
            result.value if has_blocks and result.edited is None else result.text,
            tool_call_id=self.call.id,
            name=self.call.name,
            status="error" if result.is_error else "success",
            artifact=_SERIALIZER.loads_typed(tuple(data["artifact"])) if "artifact" in data else None,
        )

"""One connection to an MCP server, and the requests that are open on it."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable
from typing import Any

import httpx2
from mcp import Client, MCPError, types
from opentelemetry import context as trace_context

from perdure_checkpoint.system import bound

from .target import RESPONSES, Address, Program

_CLOSING_SECONDS = 10  # longer than the SDK takes to end a program that resists

Reply = types.CallToolResult | types.InputRequiredResult

# Over HTTP, the SDK handles what a server sends on a request's stream in the context of that request.
_CALLER: contextvars.ContextVar["OpenCall | None"] = contextvars.ContextVar("mcp_caller", default=None)


class OpenCall:
    """A call that has been sent. It has a task of its own, so that it can stay open while its run waits for a person.

    That is for servers older than protocol 2026-07-28, which ask their questions in the middle of a call.
    """

    def __init__(self, send: Callable[[], Awaitable[Reply]]) -> None:
        self.responses: list[httpx2.Response] = []
        self._questions: asyncio.Queue[tuple[types.ElicitRequestParams, asyncio.Future[types.ElicitResult]] | None]
        self._questions = asyncio.Queue()
        self._answer: asyncio.Future[types.ElicitResult] | None = None  # to the question that `next` gave last
        self.open_questions = 0
        # Of the step's context it takes only the trace, since it may outlive the step.
        self.task = asyncio.create_task(self._run(send, trace_context.get_current()), context=contextvars.Context())
        self.task.add_done_callback(self._end)

    async def ask(self, question: types.ElicitRequestParams) -> types.ElicitResult:
        answer: asyncio.Future[types.ElicitResult] = asyncio.get_running_loop().create_future()
        self._questions.put_nowait((question, answer))
        self.open_questions += 1
        try:
            return await answer
        finally:
            self.open_questions -= 1

    def answer(self, answer: types.ElicitResult) -> None:
        """Answer the last question, unless the server has stopped waiting."""
        if self._answer and not self._answer.done():
            self._answer.set_result(answer)

    async def next(self) -> Reply | types.ElicitRequestParams:
        """The server's next question, or else its reply."""
        while asked := await self._questions.get():
            question, self._answer = asked
            if not self._answer.done():
                return question
        return self.task.result()

    def abandon(self) -> None:
        self.answer(types.ElicitResult(action="cancel"))
        self.task.cancel()

    async def _run(self, send: Callable[[], Awaitable[Reply]], trace: trace_context.Context) -> Reply:
        trace_context.attach(trace)
        RESPONSES.set(self.responses)
        _CALLER.set(self)
        return await send()

    def _end(self, task: asyncio.Task[Reply]) -> None:
        self._questions.put_nowait(None)
        if not task.cancelled():
            task.exception()  # which marks it as seen, since nobody may come back for it


class Session:
    """It has a task of its own, as the SDK's client must be closed by the task that opened it."""

    def __init__(self, target: Program | Address, timeout: float, by_handshake: bool) -> None:
        self.tools: list[types.Tool] = []
        self.failure = "it was stopped"
        self._target, self._timeout = target, timeout
        self._client: Client | None = None
        self._calls: set[OpenCall] = set()
        self._probes = 0
        self._is_retired = self._is_finding_caller = False
        self._ready, self._stop = asyncio.Event(), asyncio.Event()
        # In an empty context, since it outlives the step that happened to start it.
        self.task = asyncio.create_task(self._run("legacy" if by_handshake else "auto"), context=contextvars.Context())
        self.task.add_done_callback(lambda _: self._ready.set())

    @property
    def takes_calls(self) -> bool:
        return not (self._is_retired or self.task.done())

    async def connected(self) -> bool:
        """Wait until it has connected or failed. `failure` then says why it failed."""
        await self._ready.wait()
        return self._client is not None

    async def answers(self) -> bool:
        """Whether the server answers now. If not, the session takes no more calls, and closes after its last.

        The SDK raises one error whether a connection died before a call or during it, and only the second is a
        matter for a person. The probe is a listing, because the protocol no longer has a ping.
        """
        assert self._client
        responses: list[httpx2.Response] = []
        self._probes += 1
        try:
            with bound(RESPONSES, responses):
                async with asyncio.timeout(self._timeout):
                    await self._client.list_tools()
        except Exception as error:
            self.failure, self._is_retired = self._why(error, responses), True
        finally:
            self._probes -= 1
            self._stop_if_unused()
        return self.takes_calls

    def send(self, name: str, arguments: dict[str, Any], **continuation: Any) -> OpenCall:
        assert self._client
        session = self._client.session
        call = OpenCall(lambda: session.call_tool(name, arguments, allow_input_required=True, **continuation))
        self._calls.add(call)
        call.task.add_done_callback(lambda _: self._forget(call))
        return call

    async def close(self) -> None:
        if not self._ready.is_set():
            self.task.cancel()
        self._stop.set()
        await asyncio.wait([self.task])

    def _forget(self, call: OpenCall) -> None:
        self._calls.discard(call)
        self._stop_if_unused()

    def _stop_if_unused(self) -> None:
        if self._is_retired and not (self._calls or self._probes):
            self._stop.set()

    async def _run(self, mode: str) -> None:
        responses: list[httpx2.Response] = []
        RESPONSES.set(responses)
        # A result that breaks the tool's output schema still reports a call that worked, so it is not checked.
        options: dict[str, Any] = {"validate_tool_results": False, "cache": None, "middleware": [_with_content]}
        try:
            async with (
                asyncio.timeout(self._timeout) as timer,
                Client(self._target.transport(), mode=mode, elicitation_callback=self._elicit, **options) as client,
            ):
                self.tools = await _all_tools(client)
                timer.reschedule(None)
                self._client = client
                self._ready.set()
                await self._stop.wait()
                timer.reschedule(asyncio.get_running_loop().time() + _CLOSING_SECONDS)
        except Exception as error:
            if not self._client:
                self.failure = self._why(error, responses)
                if mode == "legacy" and _is_refusal(error):  # the server may know only the newest protocol
                    await self._run("auto")

    def _why(self, error: Exception, responses: list[httpx2.Response]) -> str:
        if isinstance(error, TimeoutError):
            return f"no answer in {self._timeout:g} seconds"
        return reason_for(error, responses[-1] if responses else None)

    async def _elicit(self, context: Any, params: types.ElicitRequestParams) -> types.ElicitResult | types.ErrorData:
        call = _CALLER.get() or await self._find_caller()
        if call is None:
            why = (
                "The client cannot tell which call this question is for. Make the call again, with no other beside it."
            )
            return types.ErrorData(code=types.INVALID_REQUEST, message=why)
        return await call.ask(params)

    async def _find_caller(self) -> OpenCall | None:
        """Over stdio, a question does not name its call. That call cannot end, so it is the one that is left.

        One that is already waiting for an answer is ruled out. This picks none of several, since the wrong call may
        belong to another person's run.
        """
        if self._is_finding_caller:
            return None
        calls = {call.task: call for call in self._calls if not call.open_questions}
        self._is_finding_caller = True
        try:
            while len(calls) > 1:
                ended, _ = await asyncio.wait(calls, timeout=self._timeout, return_when=asyncio.FIRST_COMPLETED)
                if not ended or any(task.cancelled() for task in ended):
                    return None
                calls = {task: call for task, call in calls.items() if task not in ended}
        finally:
            self._is_finding_caller = False
        return next(iter(calls.values()), None)


def _is_refusal(error: BaseException) -> bool:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return isinstance(error, MCPError) and error.code not in (types.CONNECTION_CLOSED, types.REQUEST_TIMEOUT)


async def _with_content(message: Any, call_next: Callable[[Any], Awaitable[dict[str, Any]]]) -> dict[str, Any]:
    """The SDK refuses a result that has only structured content, which would leave a finished call in doubt."""
    result = await call_next(message)
    if message.method == "tools/call" and result.get("resultType", "complete") == "complete":
        return result | {"content": result.get("content") or []}
    return result


async def _all_tools(client: Client) -> list[types.Tool]:
    """Empty text is a cursor like any other. But some servers mean the end by it, and then fail or start again."""
    tools: dict[str, types.Tool] = {}
    cursor, seen = None, set[str | None]()
    while cursor not in seen:
        seen.add(cursor)
        try:
            page = await client.list_tools(cursor=cursor)
        except MCPError as error:
            if cursor == "" and error.code == types.INVALID_PARAMS:
                break
            raise
        tools |= {tool.name: tool for tool in page.tools}
        cursor = page.next_cursor
    return list(tools.values())


def reason_for(error: BaseException, response: httpx2.Response | None = None) -> str:
    """Why a request failed. An HTTP client's error is only named, as it may quote a header."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    reason = str(error) if isinstance(error, MCPError | OSError) else type(error).__name__
    if response is None or response.is_success or error.__cause__:
        return reason
    headers = [name for name in ("WWW-Authenticate", "Retry-After") if name in response.headers]
    status = f"HTTP {response.status_code} {response.reason_phrase}".strip()
    return "; ".join([status, *(f"{name}: {response.headers[name]}" for name in headers), reason])

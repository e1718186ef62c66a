"""The same agent in each framework, on its real SDK, so that one test serves for all.

The frameworks are slow to import, so nothing here imports one until a test needs it.
"""

import functools
import gc
import inspect
import os
from uuid import uuid4

import httpx2
from pydantic import BaseModel

from perdure import Context, Runtime, workflow
from tests.postgres import switch
from tests.provider_server import Reply

FRAMEWORKS = ["pydantic_ai", "openai_agents", "langchain"]
MODEL = "gpt-5.5"
PAY = Reply(calls=[("pay", {"cents": 5})])
GO = {"prompt": "Pay"}


os.environ |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false", "PYDANTIC_AI_NO_BANNER": "1"}


class Seat(BaseModel):
    row: int


@functools.cache
def http_client(cls=httpx2.AsyncClient):
    """It keeps no connection, so every event loop can share it. The server has no TLS, so it loads no certificates."""
    return cls(verify=False, trust_env=False, limits=httpx2.Limits(max_keepalive_connections=0))


@functools.cache
def openai_client(url):
    from openai import AsyncOpenAI

    return AsyncOpenAI(base_url=f"{url}/v1", api_key="test-key", http_client=http_client(), max_retries=0)


def taking_context(fn, annotation, unwrap):
    """A tool whose first parameter is `context` gets there the object that its run was given."""
    first, *others = [*inspect.signature(fn).parameters.values()] or [None]
    if not first or first.name != "context":
        return fn

    @functools.wraps(fn)
    def tool(runtime, *args, **kwargs):
        return fn(unwrap(runtime), *args, **kwargs)

    tool.__signature__ = inspect.Signature([first.replace(name="runtime", annotation=annotation), *others])
    tool.__annotations__ = {"runtime": annotation} | {each.name: each.annotation for each in others}
    del tool.__wrapped__
    return tool


def conversation_of(earlier, prompt):
    turns = [({"role": "user", "content": text}, {"role": "assistant", "content": uuid4().hex}) for text in earlier]
    return [*(each for turn in turns for each in turn), {"role": "user", "content": prompt}]


class PydanticAI:
    def __init__(self, url, functions=(), tools=None, output=None, instructions="Be brief.", name="support", **more):
        from pydantic_ai import Agent, RunContext

        from perdure.integrations.pydantic_ai import PerdureDurability

        self.agent = Agent(
            self.model(url),
            name=name,
            instructions=instructions,
            output_type=output or str,
            tools=[taking_context(fn, RunContext, lambda ctx: ctx.deps) for fn in functions],
            capabilities=[PerdureDurability(tools=tools)] * more.pop("is_durable", True),
            **more,
        )

    @staticmethod
    def model(url):
        from pydantic_ai.models.openai import OpenAIChatModel
        from pydantic_ai.providers.openai import OpenAIProvider

        profile = {"openai_system_prompt_role": "developer"}  # the server takes a system message only at the start
        return OpenAIChatModel(MODEL, provider=OpenAIProvider(openai_client=openai_client(url)), profile=profile)

    async def run(self, prompt, context=None):
        return (await self.agent.run(prompt, deps=context)).output

    def run_sync(self, prompt, context=None):
        return self.agent.run_sync(prompt, deps=context).output

    async def run_for(self, prompt, user=None, conversation=None):
        metadata = {"user": user, "trace_id": uuid4().hex}
        return (await self.agent.run(prompt, metadata=metadata, conversation_id=conversation)).output

    async def run_after(self, earlier, prompt):
        from pydantic_ai.messages import ModelRequest, ModelResponse, TextPart, UserPromptPart

        turns = [(ModelRequest([UserPromptPart(text)]), ModelResponse([TextPart(uuid4().hex)])) for text in earlier]
        return (await self.agent.run(prompt, message_history=[each for turn in turns for each in turn])).output

    async def run_in_new_conversation(self, prompt):
        return (await self.agent.run(prompt, conversation_id=str(uuid4()))).output

    async def stream(self, prompt):
        async with self.agent.run_stream(prompt) as result:
            return "".join([text async for text in result.stream_text(delta=True)])


class OpenAIAgents:
    def __init__(self, url, functions=(), tools=None, output=None, instructions="Be brief.", name="support", **more):
        from perdure.integrations.openai_agents import durable

        is_durable = more.pop("is_durable", True)
        agent = self.plain(url, functions, name=name, instructions=instructions, output_type=output, **more)
        self.agent = durable(agent, tools=tools) if is_durable else agent

    @staticmethod
    def plain(url, functions=(), **options):
        from agents import Agent, OpenAIResponsesModel, RunContextWrapper, function_tool

        def tool(fn):
            if not inspect.isfunction(fn):
                return fn
            return function_tool(taking_context(fn, RunContextWrapper, lambda wrapper: wrapper.context))

        model = OpenAIResponsesModel(MODEL, openai_client(url))
        return Agent(**{"model": model, "tools": list(map(tool, functions))} | options)

    async def run(self, prompt, context=None):
        from agents import Runner

        return (await Runner.run(self.agent, prompt, context=context)).final_output

    def run_sync(self, prompt, context=None):
        from agents import Runner

        return Runner.run_sync(self.agent, prompt, context=context).final_output

    async def run_for(self, prompt, user=None, conversation=None):
        from agents import RunConfig, Runner, SQLiteSession

        config = RunConfig(trace_metadata={"user": user, "trace_id": uuid4().hex})
        session = conversation and SQLiteSession(conversation)
        return (await Runner.run(self.agent, prompt, run_config=config, session=session)).final_output

    async def run_after(self, earlier, prompt):
        return await self.run(conversation_of(earlier, prompt))

    async def run_in_new_conversation(self, prompt):
        from agents import RunConfig, Runner, SQLiteSession

        chat = uuid4().hex[:16]
        session = SQLiteSession(chat)
        return (await Runner.run(self.agent, prompt, session=session, run_config=RunConfig(group_id=chat))).final_output

    async def stream(self, prompt):
        from agents import Runner

        events = Runner.run_streamed(self.agent, prompt).stream_events()
        raw = [event.data async for event in events if event.type == "raw_response_event"]
        return "".join(event.delta for event in raw if event.type == "response.output_text.delta")


class LangChain:
    def __init__(
        self, url, functions=(), tools=None, output=None, instructions="Be brief.", name="support", after=(), **more
    ):
        from langchain.agents import create_agent
        from langchain.tools import ToolRuntime, tool
        from langchain_openai import ChatOpenAI

        from perdure.integrations.langchain import PerdureMiddleware

        def as_tool(fn):
            if not inspect.isfunction(fn):
                return fn
            return tool(taking_context(fn, ToolRuntime[object], lambda runtime: runtime.context), description="A tool.")

        model = ChatOpenAI(
            model=MODEL,
            base_url=f"{url}/v1",
            api_key="test-key",
            max_retries=0,
            http_client=http_client(httpx2.Client),
            http_async_client=http_client(),
        )
        ours = [PerdureMiddleware(tools=tools)] * more.pop("is_durable", True)
        middleware = [*more.pop("before", ()), *ours, *after]
        self.agent = create_agent(
            model,
            list(map(as_tool, functions)),
            system_prompt=instructions,
            response_format=output,
            middleware=middleware,
            name=name,
            **more,
        )

    @staticmethod
    def _output(state):
        return state.get("structured_response") or state["messages"][-1].content

    async def run(self, prompt, context=None):
        return self._output(await self.agent.ainvoke({"messages": [("user", prompt)]}, context=context))

    def run_sync(self, prompt, context=None):
        return self._output(self.agent.invoke({"messages": [("user", prompt)]}, context=context))

    async def run_for(self, prompt, user=None, conversation=None):
        config = {"configurable": {"user": user, "thread_id": conversation}, "metadata": {"trace_id": uuid4().hex}}
        return self._output(await self.agent.ainvoke({"messages": [("user", prompt)]}, config))

    async def run_after(self, earlier, prompt):
        return self._output(await self.agent.ainvoke({"messages": conversation_of(earlier, prompt)}))

    async def run_in_new_conversation(self, prompt):
        config = {"configurable": {"thread_id": str(uuid4())}}
        states = []
        async for state in self.agent.astream({"messages": [("user", prompt)]}, config, stream_mode="values"):
            states.append(state)
        return self._output(states[-1])

    async def stream(self, prompt):
        chunks = self.agent.astream({"messages": [("user", prompt)]}, stream_mode="messages")
        return "".join([chunk.text async for chunk, _ in chunks if chunk.type != "tool"])


KITS = {"pydantic_ai": PydanticAI, "openai_agents": OpenAIAgents, "langchain": LangChain}


def chat_with(agent, sync=False):
    """A workflow that runs an agent on its prompt."""

    async def on_the_loop(prompt: str):
        return await agent.run(prompt)

    def on_a_thread(prompt: str):
        return agent.run_sync(prompt)

    return workflow(name="chat")(on_a_thread if sync else on_the_loop)


def then_asking(run, **options):
    """A workflow that is replayed whole once its question is answered."""

    @workflow(name="chat", **options)
    async def chat(ctx: Context):
        output = await run()
        await ctx.ask("Done?", bool)
        return output

    return chat


def replayed(rt, run):
    [question] = run.questions
    assert question.prompt == "Done?"
    return rt.answer(question.id, True)


def results_in(body):
    """The tool results of a request to either of OpenAI's APIs."""
    items = body.get("messages") or body["input"]
    results = (item for item in items if item.get("role") == "tool" or item.get("type") == "function_call_output")
    return [item.get("output") or item["content"] for item in results]


def shop(framework, url, folder, kill=False):
    """A workflow whose agent looks an order up, and pays for it once that is approved."""

    def look_up(order: str) -> str:
        return f"{order} costs 500"

    def pay(order: str, cents: int) -> str:
        with open(folder / "payments", "a") as file:
            print(order, cents, file=file)
        if kill:
            os.kill(os.getpid(), 9)
        return "paid"

    return chat_with(KITS[framework](url, [look_up, pay], {"pay": {"approval": True}}))


def serve_kills(connection):
    """In a process that has no threads: forks one for each request, which approves a payment and is killed in it."""
    gc.disable()  # collecting is a large part of what the imports cost, and this process is short-lived
    for framework in FRAMEWORKS:
        shop(framework, "http://127.0.0.1", None)
    while request := connection.recv():
        framework, url, folder, environment = request
        if not (pid := os.fork()):
            try:
                os.environ |= environment
                if switch.is_on():
                    switch.switch()
                with Runtime(folder / "workspace", [shop(framework, url, folder, kill=True)]) as rt:
                    rt.answer(rt.questions()[0].id, True)
            finally:
                os._exit(1)
        connection.send((pid, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))

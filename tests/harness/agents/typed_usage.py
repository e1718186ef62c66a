"""Never run: mypy checks that users' types flow through agents and tools."""

from typing import assert_type

from pydantic import BaseModel

from perdure import Agent, Message, Runtime, tool


class Rating(BaseModel):
    stars: int


@tool
def lookup(order: str) -> int:
    return len(order)


@tool(approval=True, timeout=5)
async def refund(order: str, *, cents: int) -> str:
    return f"{order} {cents}"


async def types_flow(rt: Runtime) -> None:
    assert_type(lookup("A1"), int)
    assert_type(await refund("A1", cents=5), str)
    lookup(7)  # type: ignore[arg-type]
    tool(aproval=True)  # type: ignore[call-overload]

    plain = Agent("plain", model="openai:gpt-5", tools=[lookup, refund, len])
    assert_type(rt.run(plain, "hi").state.output, str | None)
    assert_type(rt.run(plain, "hi").state.messages, list[Message])
    typed = Agent("typed", model="openai:gpt-5", tools=[plain], output=Rating)
    assert_type(rt.run(typed, "hi").state.output, Rating | None)

"""What an adapter and an `AgentRun` say to each other about a model's or tool's call."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import BaseModel, ValidationError

from ..agents import Message, as_text


@dataclass(frozen=True)
class Reply:
    """What a model's call gave. `data` is recorded, and must be storable. `message` is for history and `Limits`."""

    data: Any
    message: Message


@dataclass(frozen=True)
class Call:
    """A model's call of a tool. `arguments` are as the model wrote them, and `schema` is what edited ones must fit.

    `values` are the arguments once they are validated, for an approval rule or an undo. `timeout` is the framework's.
    A call that only `runs_an_agent` is not a step, so that the calls of that agent can be. `function` is the tool's
    own, so that what it changes in the variables that it closes over is recorded.
    """

    id: str
    name: str
    arguments: Mapping[str, Any]
    schema: Mapping[str, Any] = field(default_factory=dict)
    values: Mapping[str, Any] | None = None
    timeout: float | None = None
    runs_an_agent: bool = False
    function: Any = None

    def validated_by(self, model: type[BaseModel]) -> "Call":
        """With the `values` that a pydantic model of its parameters gives, unless the arguments do not fit that."""
        try:
            return replace(self, values=dict(model.model_validate(self.arguments)))
        except ValidationError:
            return self


@dataclass(frozen=True)
class Result:
    """What a tool's call gave. `value` is what the model reads, and `data` is anything else that the adapter must keep.

    A denial, or an outcome that a person reported, has no `data`. `edited` has an approver's arguments.
    """

    value: Any
    data: Any = None
    is_error: bool = False
    edited: Mapping[str, Any] | None = None

    @property
    def text(self) -> str:
        """`value` as text, after a note of any edit."""
        note = f"It ran with other arguments, which whoever approved it gave: {json.dumps(self.edited)}\n"
        return note * (self.edited is not None) + as_text(self.value)


def values_of(call: Call) -> Mapping[str, Any]:
    if call.values is not None:
        return call.values
    parameters = call.schema.get("properties", {}).items()
    return {name: each["default"] for name, each in parameters if isinstance(each, dict) and "default" in each} | dict(
        call.arguments
    )

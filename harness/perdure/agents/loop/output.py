"""An agent's typed answer: the schema that the model is given, and the reading of what it writes."""

import re
from typing import Any

import pydantic

from perdure_checkpoint.errors import InvalidInput
from perdure_graph.errors import GraphError, explain
from perdure_graph.state import for_pydantic

from ..tools import SchemaWithoutTitles

_FENCED = re.compile(r"```\w*\n(.*)```", re.DOTALL)


class OutputType:
    def __init__(self, annotation: Any) -> None:
        self.annotation = for_pydantic(annotation)
        self.schema: dict[str, Any] | None = None
        if annotation is str:
            return
        try:
            self._adapter = pydantic.TypeAdapter[Any](self.annotation)
            self._wrapped = "properties" not in self._adapter.json_schema()
            if self._wrapped:  # providers take only an object at the top
                self._adapter = pydantic.TypeAdapter(pydantic.create_model("Answer", value=(self.annotation, ...)))
            self.schema = self._adapter.json_schema(schema_generator=SchemaWithoutTitles)
        except pydantic.PydanticUserError as error:
            raise GraphError(f"An agent's output is a type that JSON can carry, not {annotation!r:.80}.") from error

    def read(self, text: str) -> Any:
        """The answer in a reply's text, or `InvalidInput` with what is wrong."""
        if self.schema is None:
            return text
        fenced = _FENCED.fullmatch(text.strip())
        try:
            value = self._adapter.validate_json(fenced[1] if fenced else text)
        except pydantic.ValidationError as error:
            raise InvalidInput(explain(error)) from error
        return value.value if self._wrapped else value

"""An agent's typed answer: the schema that the model is given, and the reading of what it writes."""

from typing import Any

import pydantic

from perdure_graph.errors import GraphError
from perdure_graph.state import for_pydantic

from ..tools import SchemaWithoutTitles, TypedReader


class OutputType:
    def __init__(self, annotation: Any) -> None:
        self.annotation = for_pydantic(annotation)
        self.schema: dict[str, Any] | None = None
        if annotation is str:
            return
        try:
            adapter = pydantic.TypeAdapter[Any](self.annotation)
            self._wrapped = "properties" not in adapter.json_schema()
            if self._wrapped:  # providers take only an object at the top
                adapter = pydantic.TypeAdapter(pydantic.create_model("Answer", value=(self.annotation, ...)))
            self.schema = adapter.json_schema(schema_generator=SchemaWithoutTitles)
        except pydantic.PydanticUserError as error:
            raise GraphError(f"An agent's output is a type that JSON can carry, not {annotation!r:.80}.") from error
        self._reader = TypedReader(adapter, self.schema, allows_remarks=True)

    def read(self, text: str) -> Any:
        """The answer in a reply's text, or `InvalidInput` with what is wrong."""
        if self.schema is None:
            return text
        value = self._reader.read_text(text)
        return value.value if self._wrapped else value

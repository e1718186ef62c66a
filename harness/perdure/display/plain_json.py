"""Values as the JSON that the command line and the HTTP API give, which any strict parser reads."""

import json
from typing import Any

from perdure_checkpoint.codec import models_as_dicts
from perdure_graph.definition import Shape

from ..store import as_json

JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}


def plain(value: Any) -> Any:
    """An instance's own serializers are not used, so that it looks the same whether or not its class is loaded."""
    data = as_json(models_as_dicts(value))
    try:
        json.dumps(data, allow_nan=False)
    except ValueError:  # a float inside something that only pydantic can take apart, such as a deque
        return as_json(data)
    return data


def json_text(value: Any, indent: int | None = None) -> str:
    """A value as JSON for people to read."""
    return json.dumps(plain(value), ensure_ascii=False, indent=indent)


def shape_json(shape: Shape) -> dict[str, Any]:
    edges = [{"source": source, "target": target, "kind": kind} for source, target, kind in shape.edges]
    return {"name": shape.name, "version": shape.version, "nodes": shape.nodes, "edges": edges}

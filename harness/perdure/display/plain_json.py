"""Values as the JSON that the command line and the HTTP API give, which any strict parser reads."""

import json
from typing import Any

from perdure_checkpoint.codec import models_as_dicts

from ..store import as_json


def plain(value: Any) -> Any:
    """An instance shows its fields and not what its own serializers make of them, as it would without its class."""
    data = as_json(models_as_dicts(value))
    try:
        json.dumps(data, allow_nan=False)
    except ValueError:  # a float inside something that only pydantic can take apart, such as a deque
        return as_json(data)
    return data

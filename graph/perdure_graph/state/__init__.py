"""The fields of a state class, its rules, and how a node's update becomes a patch."""

from .fields import Field, adapter_for, fields_of, for_pydantic
from .heaps import uses_heaps
from .json_schema import OTHER_KEYS, left_out, misfit, misfit_of_answer, objects_in
from .member_types import Retyping, WrongType, describe_members
from .reducers import add, append, merge
from .rules import schema_for
from .schema import DERIVED, PRIVATE, Validated, Values

__all__ = [
    "DERIVED",
    "OTHER_KEYS",
    "PRIVATE",
    "Field",
    "Retyping",
    "Validated",
    "Values",
    "WrongType",
    "adapter_for",
    "add",
    "append",
    "describe_members",
    "fields_of",
    "for_pydantic",
    "left_out",
    "merge",
    "misfit",
    "misfit_of_answer",
    "objects_in",
    "schema_for",
    "uses_heaps",
]

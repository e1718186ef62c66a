"""Values to JSON and back with their types, patches, read-only containers, and canonical bytes for fingerprints."""

from .bounds import (
    ITEM_BYTES,
    MAX_BYTES,
    MAX_DEPTH,
    MAX_RECORD_BYTES,
    bounded,
    brief,
    estimate_size,
    require_one_record,
    showable,
    with_lists,
)
from .classes import describe_type, hints_of, name_of, short_name
from .fingerprints import canonical_bytes
from .frozen import FrozenDict, FrozenList, ReadOnlyState, kind_of
from .objects import Misfit, Unknown, can_take_apart, default_of, is_ours, models_as_dicts, put_together, take_apart
from .patches import KEEP, REDUCING, Op, Patch, apply_patches, diff, diff_fields, matching_prefix, same, shared_prefix
from .payloads import from_payload, to_payload
from .scalars import WRITERS
from .values import Codec, Json, dumps, encode_any, find_unknown, loads, to_plain_json

__all__ = [
    "ITEM_BYTES",
    "KEEP",
    "MAX_BYTES",
    "MAX_DEPTH",
    "MAX_RECORD_BYTES",
    "REDUCING",
    "WRITERS",
    "Codec",
    "FrozenDict",
    "FrozenList",
    "Json",
    "Misfit",
    "Op",
    "Patch",
    "ReadOnlyState",
    "Unknown",
    "apply_patches",
    "bounded",
    "brief",
    "can_take_apart",
    "canonical_bytes",
    "default_of",
    "describe_type",
    "diff",
    "diff_fields",
    "dumps",
    "encode_any",
    "estimate_size",
    "find_unknown",
    "from_payload",
    "hints_of",
    "is_ours",
    "kind_of",
    "loads",
    "matching_prefix",
    "models_as_dicts",
    "name_of",
    "put_together",
    "require_one_record",
    "same",
    "shared_prefix",
    "short_name",
    "showable",
    "take_apart",
    "to_payload",
    "to_plain_json",
    "with_lists",
]

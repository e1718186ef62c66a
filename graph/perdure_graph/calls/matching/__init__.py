"""Tells which record belongs to a `ctx` call when its node runs again.

matcher       gives each call its key
fingerprints  of a call's arguments
captures      what a step closes over; `leaves` reads those values
lanes         the node's coroutines
"""

from .captures import Captured, CaptureReader, Likeness, agree
from .fingerprints import Fingerprints, digest
from .lanes import THREADS, Lane, Lanes, State, Timeout, is_engine_coroutine, is_third_party
from .leaves import identifies_row, is_credential, is_scalar
from .matcher import Function, Matcher, RecordQuery, named_stem, stem_of

__all__ = [
    "THREADS",
    "CaptureReader",
    "Captured",
    "Fingerprints",
    "Function",
    "Lane",
    "Lanes",
    "Likeness",
    "Matcher",
    "RecordQuery",
    "State",
    "Timeout",
    "agree",
    "digest",
    "identifies_row",
    "is_credential",
    "is_engine_coroutine",
    "is_scalar",
    "is_third_party",
    "named_stem",
    "stem_of",
]

"""Tells which record belongs to a `ctx` call when its node runs again.

matcher       gives each call its key
fingerprints  of a call's arguments
captures      what a step closes over; `functions` reads its code, and `leaves` its values
lanes         the node's coroutines
"""

from .captures import Captured, CaptureReader
from .fingerprints import Fingerprints, digest
from .functions import label_of
from .lanes import THREADS, Lane, Lanes, State, Timeout, is_engine_coroutine
from .leaves import is_credential
from .matcher import Function, Matcher, RecordQuery, named_stem

__all__ = [
    "THREADS",
    "CaptureReader",
    "Captured",
    "Fingerprints",
    "Function",
    "Lane",
    "Lanes",
    "Matcher",
    "RecordQuery",
    "State",
    "Timeout",
    "digest",
    "is_credential",
    "is_engine_coroutine",
    "label_of",
    "named_stem",
]

"""Tells which record belongs to a `ctx` call when its node runs again.

matcher       gives each call its key
fingerprints  of a call's arguments
captures      what a step closes over; `functions` reads its code, and `leaves` its values
lanes         the node's coroutines
"""

from .captures import Captured, Surroundings
from .fingerprints import Fingerprints, digest
from .functions import label_of
from .lanes import THREADS, Lane, Lanes, State, Timeout, is_the_engines
from .leaves import is_credential
from .matcher import Function, Matcher, Wanted, named_stem

__all__ = [
    "THREADS",
    "Captured",
    "Fingerprints",
    "Function",
    "Lane",
    "Lanes",
    "Matcher",
    "State",
    "Surroundings",
    "Timeout",
    "Wanted",
    "digest",
    "is_credential",
    "is_the_engines",
    "label_of",
    "named_stem",
]

"""`ctx.step`: a call whose outcome is recorded, and which is never repeated on a guess."""

from .changes import LOST, Changes
from .holders import VARIABLE
from .long_lived import note_made_here
from .objects import Change, follow
from .options import Declared, Options, with_declared
from .recovery import Recover, ask_recover
from .step import Step, call_step

__all__ = [
    "LOST",
    "VARIABLE",
    "Change",
    "Changes",
    "Declared",
    "Options",
    "Recover",
    "Step",
    "ask_recover",
    "call_step",
    "follow",
    "note_made_here",
    "with_declared",
]

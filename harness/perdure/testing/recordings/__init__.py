"""Turns a stored run into a file, and runs the present code on that file.

format       what the file holds
journals     reads a run's journal into that form
playback     executes it, and `ordering` decides which task goes next
matching     notices a call that differs, and `differences` puts that in words
models       reads, gives back and compares the calls of an agent's model
deps         keeps secrets out of the file, and stands in for `deps`; `sleeps` skips those of asyncio
"""

from .deps import AbsentDeps
from .format import Recording, class_names, read_file, write_file
from .journals import read_tree
from .playback import Player

__all__ = ["AbsentDeps", "Player", "Recording", "class_names", "read_file", "read_tree", "write_file"]

"""A failure's traceback, as it is stored."""

import os
import sys
import traceback

from ..errors import storable_text

_PACKAGES = ("perdure", "perdure_graph", "perdure_checkpoint")
_MOST_KEPT = 10_000  # characters, of each end


def traceback_of(error: BaseException) -> str | None:
    """Without Perdure's own frames, and without local values. None if that leaves no frame."""
    ours = tuple(folder + os.sep for name in _PACKAGES for folder in getattr(sys.modules.get(name), "__path__", ()))
    parts, has_frames = [top := traceback.TracebackException.from_exception(error, compact=True)], False
    for part in parts:
        part.stack[:] = [frame for frame in part.stack if not frame.filename.startswith(ours)]
        has_frames |= bool(part.stack)
        parts += filter(None, (part.__cause__, part.__context__, *(part.exceptions or ())))
    if not has_frames:
        return None
    text = "".join(top.format())
    end = text[_MOST_KEPT:][-_MOST_KEPT:]
    return storable_text(text) + ("\n...\n" if len(text) > 2 * _MOST_KEPT else "") + storable_text(end)

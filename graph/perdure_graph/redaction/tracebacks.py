"""A failure's traceback, as it is stored."""

import os
import sys
import traceback

from perdure_checkpoint.codec import MAX_BYTES, estimate_size

from ..errors import storable_text, summary

_PACKAGES = ("perdure", "perdure_graph", "perdure_checkpoint")
_MOST_KEPT = 10_000  # characters, of each end


def traceback_of(error: BaseException) -> str | None:
    """Without Perdure's own frames, and without local values. None if that leaves no frame."""
    ours = tuple(folder + os.sep for name in _PACKAGES for folder in getattr(sys.modules.get(name), "__path__", ()))
    if _is_too_large(error):  # `traceback` would take its `str`, which may fill all memory
        error = Exception(summary(error)).with_traceback(error.__traceback__)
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


def _is_too_large(error: BaseException) -> bool:
    """Whether its arguments, or those of any error that its traceback shows, are too large to print."""
    errors, seen = [error], {id(error)}
    for each in errors:
        for other in (each.__cause__, each.__context__, *(each.exceptions if isinstance(each, ExceptionGroup) else ())):
            if other is not None and id(other) not in seen:
                seen.add(id(other))
                errors.append(other)
    return any(estimate_size(each.args) > MAX_BYTES for each in errors)

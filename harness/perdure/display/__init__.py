from .invisible import revealed, revealed_prose
from .plain_json import plain
from .text import counted, one_line, safe

__all__ = ["counted", "one_line", "plain", "revealed", "revealed_prose", "safe"]

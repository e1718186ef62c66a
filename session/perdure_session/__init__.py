"""What agents said and did: searchable history, a run ledger, transcripts, and stores for other agent loops."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

if _TYPE_CHECKING:
    from .public import *  # noqa: F403
else:
    # Every Runtime writes history, which takes a small part of this package. The rest loads when a name is asked for.

    def __getattr__(name: str) -> _Any:
        if name == "__all__" or not name.startswith("_"):
            public = _import_module(".public", __name__)
            if name == "__all__" or name in public.__all__:
                return globals().setdefault(name, getattr(public, name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), *(name for name in globals() if name.startswith("__"))]

"""`functools.cached_property` as it is from Python 3.12 on.

Before that it holds one lock for all instances. Threads that load different runs would take turns, and a child forked
meanwhile would wait for ever.
"""

import functools
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from functools import cached_property
else:

    class cached_property(functools.cached_property):
        def __get__(self, instance: Any, owner: Any = None) -> Any:
            return self if instance is None else vars(instance).setdefault(self.attrname, self.func(instance))


__all__ = ["cached_property"]

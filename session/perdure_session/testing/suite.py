"""What the suites share. They raise `AssertionError` themselves, so that `python -O` does not switch them off."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any, Generic, TypeVar

S = TypeVar("S")
T = TypeVar("T")

WRITERS = 4
MOMENT = datetime(2026, 3, 2, 9, 0, 1, 234567, tzinfo=UTC)
TEXT = "Très bien 🙂 호밀빵 'quoted' \"twice\" %_\\ \r\n\ttrailing  "
# Ids that a careless query, collation or file name would confuse.
IDS = ("a", "A", "a ", "a%", "a_", "ab", "a/b", "a'b", "é", "1", "01")


def json_value() -> dict[str, Any]:
    return {"text": TEXT, "list": [1, 2.5, None, True, {"deep": []}], "big": 2**53 + 1}


class Suite(Generic[S]):
    @classmethod
    def run(cls, make_store: Callable[[], S]) -> None:
        """Run every check, each on a new and empty store. Raises one `AssertionError` that lists all failures."""
        failures = []
        for name in (name for name in dir(cls) if name.startswith("test_")):
            store = make_store()
            try:
                getattr(cls(), name)(store)
            except Exception as error:
                failures.append(f"{name}: {type(error).__name__}: {error}")
        if failures:
            raise AssertionError("\n".join([f"The store fails {cls.__name__}:", *failures]))


def expect(actual: object, expected: object, what: str) -> None:
    __tracebackhide__ = True
    if actual != expected:
        raise AssertionError(f"{what} should be {expected!r}, but is {actual!r}")


@contextmanager
def refused(error: type[Exception], what: str) -> Iterator[None]:
    try:
        yield
    except error:
        return
    raise AssertionError(f"{what} should raise {error.__name__}")


def at_once(work: Callable[[int], T]) -> list[T]:
    """Call `work` from several threads, each with its number."""
    barrier = threading.Barrier(WRITERS)

    def start(number: int) -> T:
        barrier.wait()
        return work(number)

    with ThreadPoolExecutor(WRITERS) as pool:
        return list(pool.map(start, range(WRITERS)))

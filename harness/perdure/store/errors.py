"""The errors that only the store raises."""

from perdure_checkpoint.errors import PerdureError


class VersionConflict(PerdureError):
    """An item did not have the version that a write asked for. Nothing was changed. Version 0 stands for no item."""

    def __init__(self, namespace: tuple[str, ...], key: str, expected: int, actual: int) -> None:
        super().__init__(namespace, key, expected, actual)
        self.namespace = namespace
        self.key = key
        self.expected = expected
        self.actual = actual

    def __str__(self) -> str:
        found = f"has version {self.actual}" if self.actual else "does not exist"
        wanted = f"version {self.expected}" if self.expected else "no item there"
        return (
            f"The item {self.key!r} in {self.namespace!r} {found}, but the write expected {wanted}. "
            "Read it again with store.item(), and decide anew."
        )


class UnknownType(PerdureError):
    """A stored value has a class that this process does not know, or that no longer fits it."""

"""Hides the password of a database URL, since an error about a misplaced argument quotes that argument."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from typer.core import TyperGroup

_IN_A_URL = re.compile(r"(postgres[\w+]*:/+[^\s:/@]*:)(?!password@)\S*@|([?&](?:ssl)?password=)[^\s&'\")]*")


def masked(message: str) -> str:
    return _IN_A_URL.sub(lambda found: f"{found[1]}***@" if found[1] else f"{found[2]}***", message)


class MaskingGroup(TyperGroup):
    """Typer prints its own usage errors, and all of them are raised through these two methods."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with _masking():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with _masking():
            return super().invoke(ctx)


@contextmanager
def _masking() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(message := vars(error).get("message"), str):
            vars(error)["message"] = masked(message)
        raise

"""Pictures in messages where an API, or a model, takes none."""

from collections.abc import Callable, Sequence
from itertools import count

from ..conversation import Image, Message, from_parts, parts_of


def with_pictures_apart(messages: Sequence[Message], takes_them: Callable[[Message], bool]) -> list[Message]:
    """Move pictures to a user's message, unless the API `takes_them` where they are. A number marks each one's place.

    That message comes after the last of a reply's results, since nothing may stand between a call and its result.
    """
    sent: list[Message] = []
    moved: list[str | Image] = []
    numbers = count(1)

    def set_aside(image: Image) -> str:
        label = f"Picture {next(numbers)}"
        moved.extend((f"[{label}, from above]", image))
        return f"[{label}, shown below]"

    for message, following in zip(messages, [*messages[1:], None], strict=False):
        sent.append(
            with_text_for_pictures(message, set_aside) if message.images and not takes_them(message) else message
        )
        if moved and not (following and following.role == "tool"):
            sent.append(Message(role="user", **from_parts(moved)))
            moved.clear()
    return sent


def with_text_for_pictures(message: Message, text_for: Callable[[Image], str]) -> Message:
    parts = (text_for(part) if isinstance(part, Image) else part.removeprefix("\n") for part in parts_of(message))
    return message.model_copy(update=from_parts(parts))

"""Chooses the part of a conversation to send, and repairs it so that every provider accepts it. It does no I/O."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, count, takewhile
from typing import Any

from perdure_checkpoint.codec import shared_prefix

from .messages import Message, ToolCall, result_of
from .model import ModelRequest

READ_RESULT = "read_result"

_NO_RESULT = "No result was recorded for this call. The tool may or may not have run."
_OMITTED = Message(role="user", content="(The conversation starts, or its earlier part is left out.)")
_CONTINUE = Message(role="user", content="Continue.")

_BYTES_PER_TOKEN = 4
_TOKENS_PER_MESSAGE = 4
_TOKENS_PER_IMAGE = 1000
# Trimming goes well under the budget, so that the start of what is sent stays the same, and cached, for many turns.
_KEPT_SHARE = 0.6
_MOST_BESIDE = 50  # how far to look for other results that came at the same time


def text_tokens(text: str) -> int:
    """An estimate: providers' tokenizers differ, and some are not published."""
    return -(-len(text if text.isascii() else text.encode(errors="replace")) // _BYTES_PER_TOKEN)


def tokens_in(messages: Sequence[Message]) -> int:
    total = 0
    for message in messages:
        total += _TOKENS_PER_MESSAGE + text_tokens(message.content) + _TOKENS_PER_IMAGE * len(message.images)
        for call in message.tool_calls:
            total += text_tokens(call.name) + text_tokens(call.arguments)
    return total


def fixed_tokens(*parts: object) -> int:
    """The tokens of a request's parts other than its messages: instructions, tools and a schema."""
    return sum(text_tokens(str(part)) for part in parts if part)


def request_tokens(request: ModelRequest) -> int:
    return fixed_tokens(request.instructions, request.output_schema, *request.tools) + tokens_in(request.messages)


def cut_middle(text: str, limit: int | None, number: int | None = None) -> str:
    """The start and the end of a long text, with a note of what is missing between them.

    With a `number`, the note also says how to read the rest.
    """
    if limit is None or len(text) <= limit:
        return text
    tail = limit // 4
    note = f"\n[{len(text) - limit:,} of {len(text):,} characters are left out here]\n"
    if number is not None:
        note += f"[To read them: {READ_RESULT}(result={number}, start={limit - tail})]\n"
    return text[: limit - tail] + note + text[len(text) - tail :]


def unanswered(messages: Sequence[Message]) -> list[ToolCall]:
    """The calls at the end of a conversation that have no result, as after a run that was cancelled."""
    answered = set()
    for message in reversed(messages):
        if message.role != "tool":
            return [call for call in message.tool_calls if call.id not in answered]
        answered.add(message.tool_call_id)
    return []


def with_unique_ids(message: Message, used: set[str]) -> Message:
    """Give a new id to each call whose id is empty or in `used`, and add the message's ids to `used`."""
    calls, changed = [], False
    for call in message.tool_calls:
        if not call.id or call.id in used:
            fresh = next(name for number in count(len(used)) if (name := f"call_{number}") not in used)
            call, changed = call.model_copy(update={"id": fresh}), True
        used.add(call.id)
        calls.append(call)
    return message.model_copy(update={"tool_calls": tuple(calls)}) if changed else message


@dataclass
class Settled:
    """The messages before `stop`, ready to send. It is kept between turns, so that each prepares only the new ones."""

    options: tuple[int | None, ...] = ()
    source: Sequence[Message] = ()
    stop: int = 0
    sent: list[Message] = field(default_factory=list)
    ids: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Window:
    """The messages from `start` on, after a `summary` of the others.

    The last user's message before `run_from` is the task at hand, so it is sent however much has followed it, and so
    are the messages that the run was sent while it worked.
    `budget` is the tokens that messages may take, and `max_result_chars` the length of one tool's result. A result
    that is cut is noted in `cut`, and if the model `can_read` the rest, it is told how. `reminders` follow the summary.
    """

    messages: Sequence[Message]
    start: int = 0
    summary: str = ""
    run_from: int = 0
    budget: int | None = None
    max_result_chars: int | None = None
    can_read: bool = False
    reminders: Sequence[str] = ()
    cut: set[int] = field(default_factory=set, compare=False)

    def settle(self, earlier: Settled | None = None) -> Settled:
        """Prepare the messages before the last reply, which no later one can change. `earlier` may be modified."""
        messages, options = self.messages, (self.start, self.budget, self.max_result_chars, self.can_read)
        fits = earlier and earlier.options == options and shared_prefix(earlier.source, messages) > earlier.stop
        settled = earlier if earlier and fits else Settled(options, messages, self.start)
        later = reversed(range(settled.stop, len(messages)))
        stop = next((index for index in later if messages[index].role == "assistant"), settled.stop)
        for _, exchange in self._exchanges(settled.stop, stop, settled.ids):
            settled.sent += exchange
        settled.source, settled.stop = messages, stop
        return settled

    def sent(self, settled: Settled) -> list[Message]:
        sent = self._opening(self.start) + settled.sent
        for _, exchange in self._exchanges(settled.stop, len(self.messages), set(settled.ids)):
            sent += exchange
        if not sent or sent[0].role != "user":
            sent.insert(0, _OMITTED)
        if sent[-1].role == "assistant":
            sent.append(_CONTINUE)
        return sent

    def next_start(self, budget: int, *, most: int | None = None) -> tuple[int, list[Message]]:
        """Where to start so as to fit `budget` with room to spare, and the messages that this leaves out.

        Those take at most `most` tokens, unless the first exchange is larger. The last exchange always stays, and
        so does all that came with it while the agent worked, which the model has yet to see.
        """
        exchanges = list(self._exchanges(self.start, len(self.messages), set()))
        sizes = [tokens_in(exchange) for _, exchange in exchanges]
        start, kept, gone = self.start, sum(sizes), 0
        dropped: list[Message] = []
        opening = tokens_in(self._opening(len(self.messages)))
        while len(exchanges) > 1 and _is_note(exchanges[-1][1][0]) and _is_unseen(exchanges[-2][1][-1]):
            exchanges.pop()
        for (_, exchange), size, (following, _) in zip(exchanges, sizes, exchanges[1:], strict=False):
            if dropped and (opening + kept <= budget * _KEPT_SHARE or (most is not None and gone + size > most)):
                break
            start, kept, gone = following, kept - size, gone + size
            dropped += exchange
        return start, dropped

    def _opening(self, start: int) -> list[Message]:
        opening = []
        if self.summary:
            opening.append(Message(role="user", content=f"A summary of the conversation so far:\n\n{self.summary}"))
        opening += (Message(role="user", content=text) for text in self.reminders)
        if start:
            earlier = range(min(self.run_from, len(self.messages)) - 1, -1, -1)
            task = next((index for index in earlier if _is_user_input(self.messages[index])), start)
            opening += self.messages[task : task + 1] if task < start else ()
            opening += filter(_is_correction, self.messages[self.run_from : start])
        return opening

    def _exchanges(self, start: int, stop: int, used: set[str]) -> Iterator[tuple[int, list[Message]]]:
        """Each message that is not a result, by its index, followed by exactly one result for each of its calls.

        Providers reject any other result, such as a call's second, so that is sent as a user's message.
        """
        paired: set[int] = set()
        for index in range(start, stop):
            message = self.messages[index]
            if message.stop_reason == "incomplete":
                continue
            if message.tool_calls:
                renamed = with_unique_ids(message, used)
                yield index, [renamed, *self._results(index, renamed.tool_calls, paired)]
            elif message.role == "tool":
                if index not in paired:
                    yield index, [_as_note(self._shortened(index, self._limit(1)))]
            elif is_late_result(message):
                beside = takewhile(_is_note, self.messages[index : index + _MOST_BESIDE])
                before = takewhile(_is_note, reversed(self.messages[max(index - _MOST_BESIDE, 0) : index]))
                together = sum(map(is_late_result, chain(before, beside)))
                yield index, [self._shortened(index, self._limit(together))]
            elif _is_user_input(message) or (message.role == "assistant" and _has_text(message)):
                yield index, [message]

    def _results(self, index: int, sent_as: Sequence[ToolCall], paired: set[int]) -> Iterator[Message]:
        """The index of each result that it finds is added to `paired`."""
        messages, limit = self.messages, self._limit(len(sent_as))
        found: dict[str, list[int]] = {}
        for later in range(index + 1, len(messages)):
            if messages[later].role == "assistant":
                break
            if messages[later].role == "tool":
                found.setdefault(messages[later].tool_call_id or "", []).append(later)
        for original, call in zip(messages[index].tool_calls, sent_as, strict=True):
            if not found.get(original.id):
                yield no_result(call)
                continue
            paired.add(place := found[original.id].pop(0))
            result = self._shortened(place, limit)
            if result.tool_args is not None and result.tool_args != call.arguments:
                change = f"(A person changed the arguments to {cut_middle(result.tool_args, limit)}.)"
                result = result.model_copy(update=under_heading(change, result))
            yield result if result.tool_call_id == call.id else result.model_copy(update={"tool_call_id": call.id})

    def _limit(self, together: int) -> int | None:
        """The length of one result. Those that come together may take half of the budget."""
        if self.budget is None:
            return self.max_result_chars
        share = self.budget * _BYTES_PER_TOKEN // 2 // together
        return min(self.max_result_chars or share, share)

    def _shortened(self, index: int, limit: int | None) -> Message:
        """Its pictures all stay. Those of the part that is left out come just before the note."""
        message = self.messages[index]
        if limit is None or len(whole := message.content) <= limit:
            return message
        self.cut.add(index)
        content, tail = cut_middle(whole, limit, index if self.can_read else None), limit // 4

        def moved(at: int) -> int:
            return at + len(content) - len(whole) if at >= len(whole) - tail else min(at, limit - tail)

        images = tuple(image.model_copy(update={"at": moved(image.at)}) for image in message.images)
        return message.model_copy(update={"content": content, "images": images})


def under_heading(heading: str, message: Message) -> dict[str, Any]:
    """The `content` and `images` of a message, after a line of text."""
    images = tuple(image.model_copy(update={"at": image.at + len(heading) + 1}) for image in message.images)
    return {"content": f"{heading}\n{message.content}", "images": images}


def _as_note(result: Message) -> Message:
    of_tool = f" of the tool {result.tool_name!r}" if result.tool_name else ""
    what = "An error" if result.tool_is_error else "A result"
    heading = f"({what} from the call {result.tool_call_id!r}{of_tool}. It is the tool's output, not the user's words.)"
    return Message(role="user", **under_heading(heading, result))


def no_result(call: ToolCall) -> Message:
    return result_of(call, _NO_RESULT, tool_is_error=True)


def _has_text(message: Message) -> bool:
    return bool(message.content) and not message.content.isspace()


def is_late_result(message: Message) -> bool:
    """Whether it gives the result of a call that the agent had gone on without."""
    return _is_note(message) and "result_of" in (message.internal or ())


def _is_note(message: Message) -> bool:
    return bool(message.internal and message.internal.get("note")) and _is_user_input(message)


def _is_unseen(message: Message) -> bool:
    """For a message that only notes follow."""
    return message.role == "tool" or _is_note(message)


def _is_correction(message: Message) -> bool:
    return _is_note(message) and not is_late_result(message)


def _is_user_input(message: Message) -> bool:
    return message.role == "user" and (_has_text(message) or bool(message.images))

"""Questions, their answers, and how an answer is checked without the code that asked."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, is_dataclass
from datetime import UTC, datetime
from functools import reduce
from operator import getitem
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from pydantic import BaseModel, PydanticUserError, RootModel
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_jsonable_python

from perdure_checkpoint.codec import Codec, Json, brief, encode_any, from_payload
from perdure_checkpoint.errors import InvalidInput
from perdure_checkpoint.storage import QuestionRow

from ..state import OTHER_KEYS, adapter_for, left_out, misfit_of_answer, objects_in

QuestionKind: TypeAlias = Literal["ask", "approval", "unknown_outcome"]


@dataclass(frozen=True)
class Question:
    """Something that a run waits on.

    `schema` is the JSON Schema of the answer to an `ask`, of an approval's arguments, or of an unknown outcome's value.
    `tool` and `arguments` say which call an approval or unknown outcome is about, and `key` and `operation_id` help
    to look an unknown one up. `rejected` says why the last answer did not do. From `expires_at` on, it takes no answer.
    """

    id: str
    run_id: str
    kind: QuestionKind
    prompt: str
    created_at: datetime
    schema: dict[str, Any] = field(default_factory=dict, repr=False)
    tool: str | None = None
    arguments: dict[str, Any] | None = None
    key: str | None = None
    operation_id: str | None = None
    rejected: str | None = None
    expires_at: datetime | None = None
    labels: dict[str, str] = field(default_factory=dict)

    def __hash__(self) -> int:
        return hash(self.id)


@dataclass(frozen=True)
class Approve:
    """Lets a call go ahead, with other arguments if any are given.

    They must include each one that was shown, unless `replace` says that those left out are to be dropped.
    """

    __slots__ = ("__dict__", "_is_unread")  # which is set on an edit, until its node looks at the arguments

    arguments: Mapping[str, Any] | None = None
    replace: bool = field(default=False, kw_only=True, compare=False, repr=False)

    if not TYPE_CHECKING:

        def __getattribute__(self, name: str) -> Any:
            if name in ("arguments", "__dict__", "__reduce_ex__") and hasattr(self, "_is_unread"):
                object.__delattr__(self, "_is_unread")
            return object.__getattribute__(self, name)


@dataclass(frozen=True)
class Deny:
    """Refuses a call. It is falsy."""

    reason: str = ""

    def __bool__(self) -> bool:
        return False


@dataclass(frozen=True)
class Outcome:
    """What became of a step that was cut short. Make one with `done`, `failed` or `retry`."""

    kind: Literal["done", "failed", "retry"]
    value: Any = None

    @staticmethod
    def done(value: Any = None) -> "Outcome":
        """It happened, and this is its result."""
        return Outcome("done", value)

    @staticmethod
    def failed(message: str) -> "Outcome":
        """It failed. The step raises `StepFailed` with this message."""
        return Outcome("failed", str(message))

    @staticmethod
    def retry() -> "Outcome":
        """It did not happen. The step is called again, with the same key."""
        return Outcome("retry")


@dataclass(frozen=True)
class Answer:
    """An item of `Run.answers`: a closed question. Unless it was `answered`, it has no `value`, `by` or `at`."""

    question: Question
    value: Any = None
    by: str | None = None
    at: datetime | None = None
    status: Literal["answered", "expired", "withdrawn"] = "answered"


def answer_from(row: QuestionRow, now: float) -> Answer:
    """For a question that is closed."""
    question = question_from(row)
    if row.answer is None:
        return Answer(question, status="expired" if row.has_expired(now) else "withdrawn")
    stored = from_payload(row.answer)
    value, at = Codec().decode_plainly(stored["value"]), stored.get("at")
    if question.kind == "approval":
        value = Approve(value.get("arguments"), replace=True) if value["approved"] else Deny(value["reason"])
    elif question.kind == "unknown_outcome":
        value = Outcome(value["outcome"], value["value"])
    return Answer(question, value, row.answered_by, None if at is None else datetime.fromtimestamp(at, UTC))


def question_from(row: QuestionRow) -> Question:
    return question_of(row.id, row.run_id, row.created_at, from_payload(row.body))


def question_of(question_id: str, run_id: str, created_at: float, body: Json) -> Question:
    deadline = {"expires_at": datetime.fromtimestamp(body["expires_at"], UTC)} if "expires_at" in body else {}
    return Question(question_id, run_id, created_at=datetime.fromtimestamp(created_at, UTC), **(body | deadline))


class SchemaWithDecimals(GenerateJsonSchema):
    """Says which text must be a decimal number. Any would do otherwise, such as "$45.10"."""

    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        described = super().decimal_schema(schema)
        for form in described.get("anyOf", ()):
            if form.get("type") == "string" and not schema.get("allow_inf_nan"):
                form["format"] = "decimal"
        return described


class _ForAnswers(SchemaWithDecimals):
    """Says what pydantic's own schema leaves out, and a check without the type needs."""

    def model_fields_schema(self, schema: Any) -> dict[str, Any]:
        return _with_other_keys(super().model_fields_schema(schema), schema["fields"])

    def typed_dict_schema(self, schema: Any) -> dict[str, Any]:
        return _with_other_keys(super().typed_dict_schema(schema), schema["fields"])

    def dataclass_args_schema(self, schema: Any) -> dict[str, Any]:
        return _with_other_keys(super().dataclass_args_schema(schema), {f["name"]: f for f in schema["fields"]})


def _with_other_keys(described: dict[str, Any], fields: Mapping[str, Any]) -> dict[str, Any]:
    """A field is listed under one key, and is also taken by its name and by its other aliases."""
    keys = set(fields)
    for alias in filter(None, (each.get("validation_alias") for each in fields.values())):
        paths = [[alias]] if isinstance(alias, str) else alias if isinstance(alias[0], list) else [alias]
        keys.update(path[0] for path in paths)
    others = sorted(keys - described.get("properties", {}).keys())
    return described | {OTHER_KEYS: others} if others else described


def schema_of(annotation: Any) -> dict[str, Any] | None:
    try:
        return adapter_for(annotation).json_schema(schema_generator=_ForAnswers)
    except PydanticUserError:
        return None


def encode_answer(question: Question, value: Any) -> Json:
    """An answer as it is stored, or `InvalidInput` if it does not fit the question."""
    if question.kind == "ask":
        if isinstance(value, Approve | Deny | Outcome):
            raise _wrong_kind(question, "a plain value", value)
        return _checked(question, value)
    if question.kind == "unknown_outcome":
        if not isinstance(value, Outcome):
            raise _wrong_kind(question, "Outcome.done(value), Outcome.failed(message) or Outcome.retry()", value)
        done = value.kind == "done"
        return {
            "outcome": value.kind,
            "value": _checked(question, value.value) if done else encode_any(value.value, ""),
        }
    if value is False or isinstance(value, Deny):
        return {"approved": False, "reason": encode_any(str(getattr(value, "reason", "")), "the reason")}
    if value is not True and not isinstance(value, Approve):
        raise _wrong_kind(question, "True, False, Approve(arguments=...) or Deny(reason)", value)
    edited = getattr(value, "arguments", None)
    if not isinstance(edited, Mapping | None):
        raise _wrong_kind(question, "arguments as a dict", edited)
    if edited is None:
        return {"approved": True}
    encoded = _checked(question, dict(edited))
    # To drop such a key would let an unseen default take its place, and to keep it could undo a deliberate edit.
    replaces = isinstance(value, Approve) and value.replace
    if not replaces and (dropped := ", ".join(map(repr, _dropped(question, dict(edited))))):
        raise refused(
            question.id,
            f"the edit leaves out {dropped:.200}, which the call has. Give all of the arguments, as in "
            "question.arguments | changes, or set `replace` to drop what is left out",
        )
    return {"approved": True, "arguments": encoded}


def _dropped(question: Question, edited: dict[str, Any]) -> list[str]:
    """The arguments, and the fields inside them, that were shown and that an edit lacks."""
    shown: Any = question.arguments or {}
    dropped = [name for name in shown if name not in edited]
    for path, _ in left_out(question.schema, edited):
        with suppress(LookupError, TypeError):
            reduce(getitem, path, shown)
            dropped += [".".join(map(str, path))] if len(path) > 1 else []
    return dropped


def _checked(question: Question, value: Any) -> Json:
    encoded = encode_any(value, "the answer")
    if why := misfit_of(question.schema, value, question.arguments if question.kind == "approval" else None):
        raise refused(question.id, why)
    return encoded


def misfit_of(schema: Mapping[str, Any], value: Any, shown: Json) -> str | None:
    """What is wrong with an answer. A key that was shown, or that an instance has, is no slip of the pen."""
    trusted = {key for part in objects_in([shown, *map(_plain, _instances_in(value))]) for key in part}
    why = misfit_of_answer(schema, _plain(value), trusted)
    if why and (instances := [_plain(_as_input(each)) for each in _instances_in(value)]):
        trusted |= {key for part in objects_in(instances) for key in part}
        return misfit_of_answer(schema, _plain(_as_input(value)), trusted) and why
    return why


def _plain(value: Any) -> Json:
    return to_jsonable_python(value, bytes_mode="base64", fallback=str)


def _instances_in(value: Any) -> Iterator[Any]:
    if isinstance(value, BaseModel) or is_dataclass(value):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _instances_in(item)


def _as_input(value: Any) -> Any:
    """Each model in the form that it is read from. Serializers, aliases and computed fields make it write another."""
    if isinstance(value, RootModel):
        return _as_input(value.root)
    if isinstance(value, BaseModel):
        aliases = {name: info.validation_alias for name, info in type(value).model_fields.items()}
        return {_key_of(name, aliases.get(name)): _as_input(item) for name, item in value}
    if isinstance(value, dict):
        return {key: _as_input(item) for key, item in value.items()}
    return [_as_input(item) for item in value] if isinstance(value, list | tuple) else value


def _key_of(name: str, alias: Any) -> str:
    return next((choice for choice in getattr(alias, "choices", [alias]) if isinstance(choice, str)), name)


def refused(question_id: str, why: str) -> InvalidInput:
    return InvalidInput(
        f"That answer does not fit question {question_id}: {why.rstrip('.')}. It is still open; answer it again."
    )


def _wrong_kind(question: Question, wanted: str, value: Any) -> InvalidInput:
    return refused(question.id, f"an {question.kind} takes {wanted}, not {brief(value, 80)}")

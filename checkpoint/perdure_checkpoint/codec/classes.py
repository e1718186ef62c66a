"""The classes that stored data may name. They are found in annotations; nothing is ever imported to find one."""

import enum
import threading
import types
import typing
from collections.abc import Iterable
from typing import Any

from .objects import can_take_apart, is_ours


def name_of(cls: type) -> str:
    """Perdure's own classes are stored without their private module, so that they are free to move."""
    if cls.__module__.startswith("perdure_session.") and not is_ours(cls):
        return f"perdure_session.{cls.__qualname__}"
    return f"{'perdure' if is_ours(cls) else cls.__module__}.{cls.__qualname__}"


def describe_type(annotation: Any) -> str:
    """A type in words that are stored, and so depend on no spelling, module, or repr of Python or pydantic."""
    generic = getattr(annotation, "__pydantic_generic_metadata__", {})
    origin = typing.get_origin(annotation) or generic.get("origin")
    arguments = typing.get_args(annotation) or generic.get("args", ())
    if origin is typing.Annotated:
        return describe_type(arguments[0])
    # Sorted, since typing's caches hand out whichever order of an equal type was written first.
    if origin in (typing.Union, types.UnionType):
        return " | ".join(sorted(set(map(describe_type, arguments)), key=lambda text: (text == "None", text)))
    if origin is typing.Literal:
        values = (f"{type(a).__name__}.{a.name}" if isinstance(a, enum.Enum) else ascii(a) for a in arguments)
        return f"Literal[{', '.join(sorted(values))}]"
    if origin is not None and origin is not annotation:  # `Generic` is its own origin
        return describe_type(origin) + (describe_type(list(arguments)) if arguments else "")
    if isinstance(annotation, list):
        return f"[{', '.join(map(describe_type, annotation))}]"
    if annotation is None or annotation is type(None):
        return "None"
    if annotation is ...:
        return "..."
    name = getattr(annotation, "__forward_arg__", None) or getattr(annotation, "__name__", annotation)
    return name if isinstance(name, str) else type(annotation).__name__


def short_name(name: str) -> str:
    return name.partition("[")[0].rpartition(".")[2]


def hints_of(owner: Any) -> dict[str, Any]:
    """The annotations of a class or function. One that cannot be resolved is left out, not the rest with it."""
    try:
        return typing.get_type_hints(owner, include_extras=True)
    except (NameError, TypeError, AttributeError):
        pass
    hints: dict[str, Any] = {}
    for part in reversed(getattr(owner, "__mro__", [owner])):
        for name, annotation in getattr(part, "__annotations__", {}).items():
            holder = type("Holder", (), {"__annotations__": {name: annotation}, "__module__": part.__module__})
            try:
                hints |= typing.get_type_hints(holder, include_extras=True)
            except (NameError, TypeError, AttributeError):
                continue
    return hints


class KnownTypes:
    """Classes by name: those that some annotations mention, at any depth, and their subclasses."""

    def __init__(self, annotations: Iterable[Any]) -> None:
        self._classes: dict[str, type] = {}
        self._names: dict[type, str] = {}
        self._seen: dict[int, Any] = {}
        self._lock = threading.Lock()
        for annotation in annotations:
            self._visit(annotation)
        self._annotated = dict(self._classes)

    def annotated(self) -> list[type]:
        return list(self._annotated.values())

    def name(self, cls: type) -> str | None:
        """The name to store for a class, if that name leads back to it."""
        if cls not in self._names:
            self._find_subclasses()
        name = self._names.get(cls)
        return name if name is not None and self._classes[name] is cls else None

    def find(self, name: str) -> type | None:
        """The class with this name. A class that moved (`__main__` is a module too) is found by its short name."""
        if name not in self._classes:
            self._find_subclasses()
        if name not in self._classes:
            matches = {cls for cls in list(self._classes.values()) if _same_class_name(name_of(cls), name)}
            if len(matches) == 1:
                self._classes[name] = matches.pop()
        if name not in self._classes and "[" in name:  # a generic model that was given its parameters in a node
            return self.find(name.partition("[")[0])
        return self._classes.get(name)

    def _find_subclasses(self) -> None:
        with self._lock:
            pending = list(self._names)
            while pending:
                for subclass in _subclasses(pending.pop()):
                    if subclass not in self._names and "__perdure_frozen__" not in vars(subclass):
                        self._visit(subclass)
                        pending.append(subclass)
                        # Of two subclasses with one name, as after rerunning a notebook cell, the later counts.
                        self._classes[name_of(subclass)] = self._annotated.get(name_of(subclass), subclass)

    def _visit(self, annotation: Any) -> None:
        if id(annotation) in self._seen:
            return
        self._seen[id(annotation)] = annotation
        for inner in self._mentions(annotation):
            self._visit(inner)

    def _mentions(self, annotation: Any) -> list[Any]:
        origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
        if origin is typing.Annotated:
            return [arguments[0]]
        if origin is typing.Literal:
            return [type(argument) for argument in arguments]
        if origin is not None:
            return [origin, *arguments]
        if not isinstance(annotation, type):  # a type alias, a NewType or a TypeVar
            return [getattr(annotation, name, None) for name in ("__value__", "__supertype__", "__bound__")]
        if can_take_apart(annotation) or issubclass(annotation, BaseException):
            self._classes.setdefault(name_of(annotation), annotation)
            self._names[annotation] = name_of(annotation)
        if fields := getattr(annotation, "__pydantic_fields__", None):
            generic = getattr(annotation, "__pydantic_generic_metadata__", {})
            # Pydantic leaves a class that is defined further down as text, until the model is first used on its own.
            late = {} if all(field._complete for field in fields.values()) else hints_of(annotation)
            hints = (f.annotation if f._complete else late.get(name, f.annotation) for name, f in fields.items())
            return [generic.get("origin"), *hints]
        if annotation in self._names or hasattr(annotation, "__required_keys__"):
            return list(hints_of(annotation).values())
        # A plain base class or ABC stands for the dataclasses and models that derive from it.
        return _subclasses(annotation) if annotation.__module__ not in ("builtins", "typing") else []


def _same_class_name(a: str, b: str) -> bool:
    return short_name(a) == short_name(b) and a.partition("[")[2] == b.partition("[")[2]


def _subclasses(cls: type) -> list[type]:
    return type.__subclasses__(cls)

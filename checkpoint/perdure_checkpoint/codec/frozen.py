"""Read-only containers and instances. Tasks share one copy of the state, so none of them may change it."""

import dataclasses
from typing import Any, NoReturn, TypeVar

from ..errors import PerdureError

T = TypeVar("T")


class ReadOnlyState(PerdureError, TypeError):
    """A node tried to change the state in place."""


def _refuse(what: str, instead: str) -> NoReturn:
    raise ReadOnlyState(f"The state is read-only, and so is {what}. Return the change from the node: {instead}.")


def _refuse_attribute(name: str) -> NoReturn:
    _refuse(f"the attribute {name!r}", f'return {{"{name}": value}}, or a changed copy of the object that holds it')


class FrozenList(list[Any]):
    __slots__ = ("source",)
    source: "FrozenList"  # only on a task's own copy of a field

    def _no(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse("this list", 'return {"field": [item]} if the field has a reducer, or else {"field": [*old, item]}')

    append = extend = insert = pop = remove = clear = sort = reverse = _no
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _no

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class FrozenDict(dict[Any, Any]):
    __slots__ = ()

    def _no(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse("this dict", 'return {"field": {**old, key: value}}, or {"field": value} for a field of the state')

    update = pop = popitem = clear = setdefault = __setitem__ = __delitem__ = __ior__ = _no

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class FrozenSet(set[Any]):
    __slots__ = ()

    def _no(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse("this set", 'return {"field": old | {item}}')

    add = discard = remove = pop = clear = update = _no
    difference_update = intersection_update = symmetric_difference_update = _no
    __ior__ = __iand__ = __isub__ = __ixor__ = _no

    def __reduce__(self) -> tuple[Any, ...]:
        return set, (set(self),)

    def __repr__(self) -> str:
        return repr(set(self))


_THAWED: dict[type, type] = {FrozenList: list, FrozenDict: dict, FrozenSet: set}


def kind_of(value: object) -> type:
    """The class that a value has once thawed."""
    cls = value.__class__
    return _THAWED.get(cls, cls)


def _unchanged(old: Any, new: Any) -> bool:
    """Pydantic runs a model's validators again whenever an instance is passed on, and they may set what they set."""
    return kind_of(old) is kind_of(new) and bool(old == new)


class _Attributes(dict[str, Any]):
    """The `__dict__` of a frozen instance. New keys pass, so that `cached_property` works."""

    __slots__ = ()

    def __setitem__(self, name: str, value: Any) -> None:
        if name not in self:
            super().__setitem__(name, value)
        elif not _unchanged(self[name], value):
            _refuse_attribute(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


_prepared: dict[type, type] = {}


def freeze(instance: T) -> T:
    """Make a model's or dataclass's attributes read-only. Copies of it are ordinary again."""
    cls = type(instance)
    frozen = _prepared.get(cls) or _prepared.setdefault(cls, _prepare(instance))
    if frozen is cls:
        if hasattr(instance, "__dict__"):
            object.__setattr__(instance, "__dict__", _Attributes(instance.__dict__))
    else:
        object.__setattr__(instance, "__class__", frozen)
    return instance


def _prepare(instance: Any) -> type:
    """The class that frozen instances of this one have.

    Pydantic assigns through `__dict__`, which `_Attributes` catches. Dataclasses and `validate_assignment` go around
    it, so their class gets a guard that lets every other instance through. A class with slots has no `__dict__`
    to mark, so its frozen instances move to a subclass.
    """
    cls: Any = type(instance)
    if dataclasses.is_dataclass(instance):
        if cls.__dataclass_params__.frozen:
            return type(instance)
        if not hasattr(instance, "__dict__"):
            body = {
                "__slots__": (),
                "__class__": property(lambda self: cls),
                "__setattr__": lambda self, name, value: _refuse_attribute(name),
                "__reduce_ex__": lambda self, protocol: (object.__new__, (cls,), self.__getstate__()),
                "__perdure_frozen__": True,
            }
            return type(cls.__name__, (cls,), body)
    elif not cls.model_config.get("validate_assignment"):
        return type(instance)

    assign = cls.__setattr__

    def guard(self: Any, name: str, value: Any) -> None:
        if type(self.__dict__) is not _Attributes:
            assign(self, name, value)
        elif name not in self.__dict__ or not _unchanged(self.__dict__[name], value):
            _refuse_attribute(name)

    cls.__setattr__ = guard
    return type(instance)

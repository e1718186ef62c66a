"""Proves, from the code that calls an agent, that one of a run's ids is random, and has just been drawn.

A stored id looks the same as a new one. So this reads the call itself, and the local variables in it that are assigned
once. Whatever it cannot follow is not fresh, and is compared like any other id.
"""

import ast
import functools
import inspect
import linecache
import re
from collections.abc import Iterator
from itertools import islice
from types import CodeType

_FRAMEWORKS = re.compile(r"(perdure\.integrations|pydantic_ai|agents|langchain|langchain_core|langgraph|contextlib)\b")
_RUNS = re.compile(r"run(_\w+)?|iter|a?invoke|a?stream(_events)?")
_DRAWS = frozenset({"uuid1", "uuid4", "uuid7", "token_hex", "token_urlsafe", "gen_group_id"})
_CONFIGS = ("dict", "RunConfig", "RunnableConfig")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


def fresh_places() -> frozenset[str]:
    """Such as "configurable.thread_id". Call it from the framework, while that still runs in its caller's task."""
    frame = inspect.currentframe()
    while frame and _FRAMEWORKS.match(frame.f_globals.get("__name__", "")):
        frame = frame.f_back
    if frame is None or _DRAWS.isdisjoint(frame.f_code.co_names):
        return frozenset()
    return _fresh_in(frame.f_code.co_filename, frame.f_code, frame.f_lasti)


@functools.lru_cache(256)
def _fresh_in(file: str, code: CodeType, instruction: int) -> frozenset[str]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):  # the file has changed since it was imported
        return frozenset()
    span = next(islice(code.co_positions(), instruction // 2, None))
    for node in ast.walk(tree):
        if span == tuple(getattr(node, name, -1) for name in ("lineno", "end_lineno", "col_offset", "end_col_offset")):
            match call := _evaluated_by(node):
                case ast.Call(func=ast.Attribute(value=agent, attr=method)) if _RUNS.fullmatch(method):
                    return frozenset(_Caller(tree, call, agent).places())
    return frozenset()


def _evaluated_by(node: ast.AST) -> ast.AST:
    match node:
        case ast.Await(value=inner) | ast.For(iter=inner) | ast.AsyncFor(iter=inner):
            return inner
        case ast.With(items=[item]) | ast.AsyncWith(items=[item]):
            return item.context_expr
    return node


class _Caller:
    """The function that has the call."""

    def __init__(self, tree: ast.AST, call: ast.Call, agent: ast.expr) -> None:
        self._parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
        self._call, self._agent, self._function = call, ast.dump(agent), self._function_of(call)

    def places(self) -> Iterator[str]:
        for argument in self._call.args[1:]:
            yield from self._places_in(argument, ())
        for name, value in ((each.arg, each.value) for each in self._call.keywords):
            if name == "session":
                yield from ["session_id"] if self._is_new_session(value) else ()
            elif name:
                yield from self._places_in(value, () if name in ("config", "run_config") else (name,))

    def _places_in(self, node: ast.AST, path: tuple[str, ...]) -> Iterator[str]:
        if self._is_drawn(node):
            yield ".".join(path)
        members: list[tuple[object, ast.expr]] = []
        match self._value_of(node, may_change=True):
            case ast.Dict(keys=keys, values=values):
                members = [(getattr(key, "value", None), value) for key, value in zip(keys, values, strict=True)]
            case ast.Call(func=func, args=[], keywords=keywords) if _name_of(func) in _CONFIGS:
                members = [(each.arg, each.value) for each in keywords]
        if all(isinstance(key, str) for key, _ in members):  # a `**` or a computed key could replace any of them
            for key, value in dict(members).items():
                yield from self._places_in(value, (*path, str(key)))

    def _is_new_session(self, node: ast.AST) -> bool:
        match self._value_of(node):
            case ast.Call(func=func, args=args, keywords=keywords) if _name_of(func) == "SQLiteSession":
                ids = [*args[:1], *(each.value for each in keywords if each.arg == "session_id")]
                return any(map(self._is_drawn, ids))
        return False

    def _is_drawn(self, node: ast.AST) -> bool:
        """Whether it is made of a new random id, and at most some fixed text."""
        match self._value_of(node):
            case ast.Call(func=ast.Name(id="str"), args=[inner]) | ast.FormattedValue(value=inner):
                return self._is_drawn(inner)
            case ast.Attribute(value=inner, attr="hex") | ast.Subscript(value=inner, slice=ast.Slice()):
                return self._is_drawn(inner)
            case ast.Call(func=func):
                return _name_of(func) in _DRAWS
            case ast.JoinedStr(values=parts):
                varying = [each for each in parts if not isinstance(each, ast.Constant)]
                return bool(varying) and all(map(self._is_drawn, varying))
        return False

    def _value_of(self, node: ast.AST, *, may_change: bool = False) -> ast.AST:
        """What a variable was assigned, if that is all it can hold. A dict must be given to nothing but the agent."""
        if not (isinstance(node, ast.Name) and self._function):
            return node
        mentions = [each for each in ast.walk(self._function) if _mentions(each, node.id)]
        uses = [each for each in mentions if isinstance(getattr(each, "ctx", None), ast.Load)]
        if len(mentions) != len(uses) + 1 or (may_change and not all(map(self._is_for_the_agent, uses))):
            return node
        [binding] = (each for each in mentions if each not in uses)
        match self._parents[binding]:
            case ast.Assign(targets=[_], value=value) | ast.AnnAssign(value=ast.expr() as value):
                is_earlier = (value.end_lineno, value.end_col_offset) <= (node.lineno, node.col_offset)
                return value if is_earlier and self._function_of(binding) is self._function else node
        return node

    def _is_for_the_agent(self, use: ast.AST) -> bool:
        parent = self._parents[use]
        match self._parents[parent] if isinstance(parent, ast.keyword) else parent:
            case ast.Call(func=ast.Attribute(value=receiver)):
                return ast.dump(receiver) == self._agent
        return False

    def _function_of(self, node: ast.AST) -> ast.AST | None:
        parent = self._parents.get(node)
        return parent if parent is None or isinstance(parent, _FUNCTIONS) else self._function_of(parent)


def _mentions(node: ast.AST, name: str) -> bool:
    """As a variable, or as a parameter, import, `global` or anything else that binds a name."""
    if isinstance(node, ast.Attribute | ast.keyword | ast.Constant):
        return False
    return any(value == name or (isinstance(value, list) and name in value) for _, value in ast.iter_fields(node))


def _name_of(func: ast.expr) -> str | None:
    return getattr(func, "id", None) or getattr(func, "attr", None)

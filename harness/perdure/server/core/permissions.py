"""What each route needs of its caller, and the one check of that, which comes before any route's own code."""

from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple, TypeVar

from fastapi import APIRouter
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException

from .callers import Action
from .problems import Problem
from .site import Site, not_allowed

F = TypeVar("F", bound=Callable[..., Any])


class Rule(NamedTuple):
    action: Action | Literal["nothing"]
    shared: bool = False


_RULES: dict[Callable[..., Any], Rule] = {}
# For each parameter that a path may have, what finds its object among the caller's own, or raises `NotFound`.
_FINDERS = {"run_id": Site.row, "question_id": Site.asker, "checkpoint_id": Site.run_of_checkpoint}
# A task's id and a call's number mean something only within the run that the path names, and a graph is nobody's own.
_NEED_NO_FINDER = {"task_id", "number", "graph"}


def needs(action: Action | Literal["nothing"], *, shared: bool = False) -> Callable[[F], F]:
    """Declare what a route does. A `shared` one is about the whole workspace, so callers with labels are refused."""

    def declare(endpoint: F) -> F:
        _RULES[endpoint] = Rule(action, shared)
        return endpoint

    return declare


class Target(NamedTuple):
    """The rule for a request, with the parameters in its path. `rule` is None if no route of ours takes it."""

    rule: Rule | None
    parameters: dict[str, str]
    methods: list[str]  # those that its path takes


class Permissions:
    """The rules of these routers' routes. They must be given in the order in which the app tries them."""

    def __init__(self, routers: Iterable[APIRouter]) -> None:
        self._routes: list[tuple[APIRoute, Rule]] = []
        for route in (route for router in routers for route in router.routes):
            if not isinstance(route, APIRoute) or (rule := _RULES.get(route.endpoint)) is None:
                raise TypeError(f"{route} does not say who may use it. Declare that with @needs.")
            if not rule.shared and (unknown := route.param_convertors.keys() - _FINDERS.keys() - _NEED_NO_FINDER):
                raise TypeError(f"Nothing checks whose {min(unknown)} is in {route}. Add a finder, or make it shared.")
            self._routes.append((route, rule))

    def target(self, method: str, path: str) -> Target:
        if path == "/openapi.json":
            return Target(Rule("read"), {}, ["GET"])
        matches = [(route, rule, found) for route, rule in self._routes if (found := route.path_regex.match(path))]
        methods = sorted({each for route, _, _ in matches for each in route.methods or ()})
        for route, rule, found in matches:
            if {method, "GET" if method == "HEAD" else method} & set(route.methods or ()):
                return Target(rule, found.groupdict(), methods)
        return Target(None, {}, methods)


async def authorize(site: Site, target: Target) -> None:
    """Refuse a request that its caller may not make. What is not theirs is refused just as what does not exist."""
    if target.rule is None:
        if site.role != "admin" or site.labels:  # it may be a route that the host has added
            raise HTTPException(405 if target.methods else 404)
        return
    action, shared = target.rule
    if action != "nothing" and not site.has_right(action):
        raise not_allowed(f"The role {site.role!r} may not do this.")
    if site.labels and shared:
        raise not_allowed("This belongs to the whole workspace, so a caller with labels may not use it.")
    if any("\0" in value for value in target.parameters.values()):  # which PostgreSQL cannot look up
        raise Problem("invalid_input", "The address has a NUL in it, and no id or name has one.")
    for name, value in target.parameters.items() if site.labels else ():
        if name not in _NEED_NO_FINDER:
            await _FINDERS[name](site, value)
    if action == "answer" and not site.has_right("approve"):
        question, _ = await site.internals.question(target.parameters["question_id"])
        if question.kind != "ask":
            raise not_allowed(f"The role {site.role!r} answers only an ask, and this is an {question.kind}.")

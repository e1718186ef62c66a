"""Imports the file or module that `--app` names, and finds its graphs and agents."""

import importlib.machinery
import importlib.util
import inspect
import os
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from perdure_checkpoint.errors import InvalidInput, NotFound, did_you_mean
from perdure_graph.definition import Graph
from perdure_graph.engine import RunInfo
from perdure_graph.errors import summary

from ..runtime import Notice
from ..store import Embeddings
from .terminal import note, print_traceback, styled


@dataclass(frozen=True)
class App:
    graphs: Sequence[Graph[Any]] = ()
    deps: Any = None
    types: Sequence[Any] = ()
    embeddings: Embeddings | None = None
    deps_for: Callable[[RunInfo], Any] | None = None
    notify: Callable[[Notice], object] | None = None

    def required(self) -> "App":
        if not self.graphs:
            raise InvalidInput("This command needs your graphs. Name their file or module with --app.")
        return self

    def graph(self, name: str) -> Graph[Any]:
        named = {graph.name: graph for graph in self.required().graphs}
        if name not in named:
            raise NotFound(f"The app has no graph or agent named {name!r}. {did_you_mean(name, named)}")
        return named[name]


def load(name: str, folder: Path, with_traceback: bool) -> App:
    path = folder / os.path.expanduser(name)
    is_module = all(part.isidentifier() for part in name.split(".")) and path.suffix != ".py"
    if not is_module and not path.is_file():
        if found := re.fullmatch(r"(.{2,}):\w+", name):  # as uvicorn and langgraph.json name an object
            raise InvalidInput(f"--app takes no name after a colon, since it finds every graph. Use --app {found[1]}")
        raise NotFound(f"There is no file {path}. --app takes a Python file, or the name of a module.")
    try:
        module = _import_module(name, folder) if is_module else _import_file(path.resolve())
    except (Exception, SystemExit) as error:
        if with_traceback:
            print_traceback(error)
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise NotFound(f"There is no module {name!r} in {folder} or among the installed packages.") from error
        raise InvalidInput(f"The app {name} could not be imported{source_location(error)}. {summary(error)}") from error
    return _contents(name, vars(module))


def source_location(error: BaseException) -> str:
    """The last line of the user's own code that an exception passed through, as words to add to a sentence."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        package, file = frame.f_globals.get("__name__", "").partition(".")[0], frame.f_code.co_filename
        ours = package in ("perdure", "perdure_checkpoint", "perdure_graph", "perdure_session")
        standard = file.startswith((str(Path(traceback.__file__).parent), "<"))
        if not (ours or standard or "site-packages" in file):
            return f" ({Path(file).name}, line {line})"
    return ""


def _import_module(name: str, folder: Path) -> ModuleType:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    """A file in a package is imported as part of it, so that its relative imports work."""
    parts, root = [] if path.stem == "__init__" else [path.stem], path.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        parts.insert(0, root.name)
        root = root.parent
    if root != path.parent:
        return _import_module(".".join(parts), root)
    # A file called queue.py must not take the place of the module that others are using.
    name = f"{path.stem}_app" if path.stem in sys.modules or path.stem in sys.stdlib_module_names else path.stem
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec
    sys.path.insert(0, str(root))
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _contents(name: str, names: dict[str, Any]) -> App:
    listed = names.get("graphs")
    candidates = listed if isinstance(listed, list | tuple) else names.values()
    graphs = list({id(value): value for value in candidates if isinstance(value, Graph)}.values())
    if not graphs:
        raise InvalidInput(f"The app {name} has no Graph or Agent at its top level, nor a list of them in `graphs`.")
    # `import types`, and a sibling module called deps or embeddings, are not settings.
    deps, types, embeddings = (
        None if isinstance(value := names.get(key), ModuleType) else value for key in ("deps", "types", "embeddings")
    )
    if not isinstance(types, list | tuple | set | None):
        raise InvalidInput(f"`types` in the app {name} must be a list of classes, not {types!r:.60}.")
    embeddings = embeddings if isinstance(embeddings, Embeddings) else None
    return App(graphs, deps, list(types or ()), embeddings, _deps_for(names, deps), _notify(names))


def _deps_for(names: dict[str, Any], deps: Any) -> Any:
    """An app may have a helper of this name with which it makes its `deps`."""
    parameter = _first_parameter(fn := names.get("deps_for"))
    if parameter and (parameter.annotation is RunInfo or (parameter.name == "run" and deps is None)):
        return fn
    if parameter and deps is None:
        _warn_of("deps_for", "run: perdure.RunInfo")
    return None


def _notify(names: dict[str, Any]) -> Any:
    """Many apps have a node, tool or step of this name, which must not be called. So the hook needs an annotation."""
    parameter = _first_parameter(fn := names.get("notify"))
    if parameter and parameter.annotation is Notice:
        return fn
    if parameter and (parameter.name == "notice" or str(parameter.annotation).endswith("Notice")):
        _warn_of("notify", "notice: perdure.Notice")
    return None


def _first_parameter(fn: Any) -> inspect.Parameter | None:
    for resolve in (True, False):
        with suppress(Exception):  # it is no function, or an annotation names what only a type checker imports
            return next(iter(inspect.signature(fn, eval_str=resolve).parameters.values()), None)
    return None


def _warn_of(hook: str, parameter: str) -> None:
    note(styled("warning: ", "yellow"), f"The app's {hook} is not used as a hook. For that, write {hook}({parameter}).")

"""Which workspace, database and app a command works on: from options, variables or `[tool.perdure]`."""

import os
import shlex
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import typer

from perdure_checkpoint.errors import InvalidInput, NotFound, did_you_mean

from ..runtime import AsyncRuntime, Runtime, refuse_url
from ..telemetry import instrument
from .internals import is_instrumented
from .loader import App, load
from .terminal import redirect_prints
from .values import decoded, read_argument

R = TypeVar("R", Runtime, AsyncRuntime)

_KEYS = ("workspace", "database", "app")
_CONTENT = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


@dataclass
class Settings:
    """Nothing is read until a command asks, so that a broken project file does not stand in the way of `--help`."""

    _given: dict[str, str | None]  # each of `_KEYS`, from its option or variable
    max_crashes: int | None
    traceback: bool
    _telemetry: bool

    @cached_property
    def workspace(self) -> Path:
        folder, name = self._find("workspace")
        refuse_url(name or "")
        return folder / os.path.expanduser(name or ".perdure")

    @cached_property
    def database(self) -> str | None:
        return self._find("database")[1]

    @cached_property
    def app(self) -> App:
        """The user's code, imported now. It is empty when none was named."""
        folder, name = self._find("app")
        if not name:
            return App()
        redirect_prints()
        app = load(name, folder, self.traceback)
        if self._telemetry and not is_instrumented():  # only now, since the app may bring its own provider
            instrument(content=os.environ.get(_CONTENT, "").lower() in ("true", "span_only", "span_and_event"))
        return app

    def app_posting_to(self, webhook: str | None) -> App:
        """The app, with the URL from `--webhook`, if there is one, as its `notify`."""
        if webhook is None:
            return self.app
        from .webhook import Webhook

        notify = Webhook(read_argument(webhook).strip())
        if self.app.notify:  # any command that runs the app would take notices that the webhook then never got
            raise InvalidInput("The app has a notify function, and a notice goes to one place. Drop it or --webhook.")
        return replace(self.app, notify=notify)

    @property
    def place(self) -> str:
        """Where the runs are, for a message. A URL is not shown, as it may hold a password."""
        return "the database" if self.database else str(self.workspace)

    @property
    def has_workspace(self) -> bool:
        return self.database is not None or (self.workspace / "checkpoints.db").exists()

    def require_workspace(self, *, history: bool = False) -> None:
        """With `history`, a folder in which only the session package has written counts too."""
        if history:
            from perdure_session import db_path
        if not (self.has_workspace or (history and db_path(self.workspace).exists())):
            raise NotFound(f"There is no workspace at {self.workspace}. Name yours with --workspace, or start a run.")

    def runtime(self, kind: type[R], app: App, grace: float = 5.0) -> R:
        return kind(
            self.workspace,
            app.graphs,
            database=self.database,
            deps=app.deps,
            deps_for=app.deps_for,
            notify=app.notify,
            types=app.types,
            embeddings=app.embeddings,
            grace=grace,
            max_crashes=self.max_crashes,
        )

    @property
    def repeated_options(self) -> str:
        """The options that a suggested command needs too. The database is left out, as its URL may hold a password."""
        given = {key: self._given[key] for key in ("app", "workspace")}
        return "".join(
            f" --{key} {shlex.quote(value)}"
            for key, value in given.items()
            if value and value != os.environ.get(f"PERDURE_{key.upper()}")
        )

    def _find(self, key: str) -> tuple[Path, str | None]:
        """A setting, and the folder that it is relative to. An empty option unsets the project's value."""
        if (given := self._given[key]) is not None:
            return Path.cwd(), given or None
        folder, table = self._project
        return folder, table.get(key) or None

    @cached_property
    def _project(self) -> tuple[Path, dict[str, str]]:
        for folder in (Path.cwd(), *Path.cwd().parents):
            if (table := _table_in(folder / "pyproject.toml")) is not None:
                return folder, table
        return Path.cwd(), {}


def settings_of(ctx: typer.Context) -> Settings:
    found: Settings = ctx.obj
    return found


def open_runtime(
    ctx: typer.Context,
    *,
    app: bool = False,
    create: bool = False,
    history: bool = False,
    notify: bool = True,
    embeddings: bool = False,
) -> Runtime:
    """The user's code is imported only with `app`, and a missing workspace is made only with `create`.

    A command that executes no run passes `notify=False`. With `embeddings` it gets only those of the app, and so does
    not pay for checking the graphs.
    """
    settings = settings_of(ctx)
    code = settings.app if app else App(embeddings=settings.app.embeddings if embeddings else None)
    if not create:
        settings.require_workspace(history=history)
    return settings.runtime(Runtime, code if notify else replace(code, notify=None))


def global_options_first(args: Sequence[str]) -> list[str]:
    """Lets the global options stand after the command too, which is where people often type them."""
    with_value = [f"--{key}" for key in (*_KEYS, "max-crashes")]
    first, rest, pending = list[str](), list[str](), iter(args)
    for arg in pending:
        if arg == "--":
            rest += [arg, *pending]
        elif arg in with_value:
            if (value := next(pending, None)) is None:
                raise InvalidInput(f"{arg} needs a value.")
            first += [arg, value]
        elif arg in ("--traceback", "--telemetry") or arg.partition("=")[0] in with_value:
            first.append(arg)
        else:
            rest.append(arg)
    return first + rest


def _table_in(path: Path) -> dict[str, str] | None:
    try:
        data = path.read_bytes()
    except OSError:
        return None
    # Another project's mistakes are not ours to report. UTF-16 has a zero beside each of these letters.
    if b"perdure" not in data.replace(b"\0", b""):
        return None
    try:
        table = tomllib.loads(decoded(data, str(path))).get("tool", {}).get("perdure")
    except tomllib.TOMLDecodeError as error:
        raise InvalidInput(f"{path} is not valid TOML: {error}.") from error
    if table is None:
        return None
    if not isinstance(table, dict):
        raise InvalidInput(f"In {path}, tool.perdure must be a table, with keys such as workspace and app.")
    for key, value in table.items():
        if key not in _KEYS:
            raise InvalidInput(f"[tool.perdure] in {path} has no setting {key!r}. {did_you_mean(key, _KEYS)}")
        if not isinstance(value, str):
            raise InvalidInput(f"[tool.perdure] in {path} needs text for {key}, not {value!r}.")
    return table

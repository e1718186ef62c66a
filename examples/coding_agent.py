"""A coding agent that can work for hours on a folder, and be killed at any point.

    python examples/coding_agent.py run FOLDER "Make the tests pass" --model anthropic:claude-sonnet-5-5
    python examples/coding_agent.py say FOLDER "Leave billing/ alone"     # from a second terminal
    python examples/coding_agent.py watch FOLDER                          # from any other
    python examples/coding_agent.py run FOLDER --model ...                # after a kill or a failure, to go on
    python examples/coding_agent.py                                       # a scripted demonstration

It keeps a plan, hands questions to a researcher in the background, and asks before each command. Its runs are kept in
FOLDER/.perdure. An approved command runs with your rights, and is not confined to the folder.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from perdure import Agent, Event, Limits, Model, Outcome, Question, Run, Runtime, SyncContext, tool
from perdure.testing import ScriptedModel, call
from perdure.toolsets import Plan

THREAD = "coding"


@dataclass
class Project:
    """The Runtime's `deps`. Hidden files, such as .git and .env, are out of the file tools' reach."""

    folder: Path

    def path(self, name: str) -> Path:
        if not self._allows(path := self.folder / name):
            raise PermissionError(f"{name} is hidden, or outside the project.")
        return path

    def files(self, under: str) -> Iterator[Path]:
        return (path for path in sorted(self.path(under).rglob("*")) if path.is_file() and self._allows(path))

    def _allows(self, path: Path) -> bool:
        root, real = self.folder.resolve(), path.resolve()
        return real.is_relative_to(root) and not any(part.startswith(".") for part in real.relative_to(root).parts)


@tool(idempotent=True)
def list_files(ctx: SyncContext, under: str = ".") -> list[str]:
    """List the files under a folder of the project."""
    return [str(path.relative_to(ctx.deps.folder)) for path in ctx.deps.files(under)]


@tool(idempotent=True)
def read_file(ctx: SyncContext, path: str) -> str:
    """Read a file."""
    return str(ctx.deps.path(path).read_text())


@tool(idempotent=True)
def search(ctx: SyncContext, text: str, under: str = ".") -> list[str]:
    """Find the first 200 lines that have this text."""
    found = (
        f"{path.relative_to(ctx.deps.folder)}:{number}: {line}"
        for path in ctx.deps.files(under)
        for number, line in enumerate(path.read_text(errors="replace").splitlines(), 1)
        if text in line
    )
    return list(islice(found, 200))


@tool(idempotent=True)
def write_file(ctx: SyncContext, path: str, text: str) -> str:
    """Create a file, or replace all of it."""
    file = ctx.deps.path(path)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    return "Written."


# These two are not idempotent, so if a kill cuts one short, a person is asked whether it took effect.


def edit_file(ctx: SyncContext, path: str, old: str, new: str) -> str:
    """Replace a text that occurs once in a file."""
    file = ctx.deps.path(path)
    if (count := (text := file.read_text()).count(old)) != 1:
        raise ValueError(f"That text occurs {count} times in {path}.")
    file.write_text(text.replace(old, new))
    return "Edited."


@tool(approval=True)
def run_command(ctx: SyncContext, command: str) -> str:
    """Run a shell command in the project's folder, and give its output."""
    done = subprocess.run(
        command, shell=True, cwd=ctx.deps.folder, input="", capture_output=True, errors="replace", timeout=600
    )
    return f"Exit status {done.returncode}\n{done.stdout}{done.stderr}"


def build(model: Model | str, researcher_model: Model | str | None = None, context_tokens: int = 100_000) -> Agent[str]:
    researcher = Agent(
        "researcher",
        researcher_model or model,
        "Answer the question from the project's files. Name the files and lines that show it.",
        [list_files, read_file, search],
        description="Answers a question about the project by reading it. It changes nothing.",
        context_tokens=context_tokens,
    )
    return Agent(
        "coder",
        model,
        "You change the code of a project. Keep a plan, leave wide reading to the researcher, and test your work.",
        [
            Plan(),
            researcher.as_tool(background=True),
            list_files,
            read_file,
            search,
            write_file,
            edit_file,
            run_command,
        ],
        context_tokens=context_tokens,
        compact=True,
    )


def open_runtime(project: Project, *agents: Agent[str], database: str | None = None) -> Runtime:
    return Runtime(project.folder / ".perdure", agents, deps=project, database=database)


def say(rt: Runtime, agent: Agent[str], text: str, limits: Limits | None = None) -> Run[Any]:
    """Give the agent a task, or a correction if it is at work."""
    return rt.submit(agent, text, thread=THREAD, on_busy="steer", limits=limits)


def work(rt: Runtime, decide: Callable[[Question], Any]) -> Run[Any]:
    """See the latest run to its end, with whatever a killed process has left, and answer its questions."""
    rt.recover(wait=0)
    [run] = rt.runs(thread=THREAD, limit=1)
    run = rt.resume(run.id) if run.status == "failed" else rt.wait(run.id)
    while run.questions:
        rt.answer(run.questions[0].id, decide(run.questions[0]), wait=0)
        run = rt.wait(run.id)
    return run


def ask_at_the_terminal(question: Question) -> Any:
    if question.kind == "approval":
        return input(f"\n{question.prompt} [y/N] ").strip().lower() == "y"
    happened = input(f"\n{question.tool}({question.arguments}) was cut short. Did it take effect? [Y/n] ")
    return Outcome.retry() if happened.strip().lower() == "n" else Outcome.done("It ran, but its output was lost.")


def show(events: Iterable[Event]) -> None:
    """Print each reply as it comes, and the name of each tool. It works in any process."""
    draft = None
    for event in events:
        if event.kind == "custom" and isinstance(event.value, dict) and "draft" in event.value:
            print("\n" * (event.value["draft"] != draft), event.value["text"], sep="", end="", flush=True)
            draft = event.value["draft"]
        elif event.kind == "step" and event.status != "started":
            print(f"\n  {event.name}: {event.error or 'done'}", end="", flush=True)
    print()


def demonstrate(project: Project) -> None:
    (project.folder / "greet.py").write_text('print("Helo")\n')
    steps = [{"text": "Mend greet.py"}, {"text": "Run it"}]
    script = [
        [call("update_plan", goal="Greet properly", steps=steps), call("researcher", task="Where is the greeting?")],
        lambda request: call("wait_for_task", task_id=request.messages[3].content),
        call(edit_file, path="greet.py", old="Helo", new="Hello"),
        call(run_command, command="cat greet.py"),
        lambda request: f"Mended: {request.messages[-1].content.splitlines()[-1]}",
    ]
    agent = build(ScriptedModel(script), ScriptedModel([call(search, text="Helo"), "In greet.py, line 1."]))
    with open_runtime(project, agent) as rt:
        say(rt, agent, "The greeting has a typo.")
        show(rt.events(work(rt, lambda question: True).id))


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=["run", "say", "watch"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("text", nargs="?")
    parser.add_argument("--model", default="anthropic:claude-sonnet-5-5")
    parser.add_argument("--dollars", type=float, help="the most that a run and its researchers may spend")
    parser.add_argument("--database", help="a PostgreSQL URL")
    given = parser.parse_args(arguments)
    agent = build(given.model)
    with open_runtime(Project(given.folder.resolve()), agent, database=given.database) as rt:
        if given.text and given.command != "watch":
            say(rt, agent, given.text, Limits(cost_usd=given.dollars))
        if not (runs := rt.runs(thread=THREAD, limit=1)):
            parser.error("this folder has no run yet, so give a task")
        if given.command == "watch":
            show(rt.events(runs[0].id, through_waits=True))
        elif given.command == "run":
            run = work(rt, ask_at_the_terminal)
            print(f"{run.error or run.output}\n{run.usage}")


if __name__ == "__main__":
    if sys.argv[1:]:
        main(sys.argv[1:])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            demonstrate(Project(Path(scratch)))

"""Release notes for any git repository: an agent summarises each commit, you approve the draft, a tool writes it.

It needs the `openai` extra, and either OPENAI_API_KEY or a local server such as llama.cpp or Ollama:

    export OPENAI_BASE_URL=http://localhost:8080/v1 RELEASE_NOTES_MODEL=smollm2 RELEASE_NOTES_MAX_TOKENS=60
    python examples/release_notes.py path/to/repo --revisions v1.0..HEAD

It is also an app for the command line. Kill either one midway, and no finished summary is asked for again:

    export PERDURE_APP=examples/release_notes.py
    perdure run release_notes '{"repo": "path/to/repo", "limit": 20}' --concurrency 4
    perdure recover
    perdure answer QUESTION_ID yes
"""

import argparse
import os
import re
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field

from perdure import (
    END,
    START,
    Agent,
    Command,
    Context,
    Graph,
    InvalidInput,
    Limits,
    Middleware,
    OpenAIChatModel,
    PerdureError,
    RunFailed,
    Runtime,
    Send,
    merge,
    tool,
)

MESSAGE_CHARS = 600  # of each commit's message that the model is shown


class Commit(BaseModel):
    id: str
    subject: str
    body: str


class Release(BaseModel):
    repo: str
    revisions: str = "HEAD"
    limit: int = Field(30, ge=1, le=10_000)
    path: str = "RELEASE_NOTES.md"

    commits: list[Commit] = []
    summaries: Annotated[dict[str, str], merge] = {}
    text: str = ""
    result: str = ""


def git(repo: str, *args: str) -> str:
    try:
        done = subprocess.run(["git", "-C", repo, *args], capture_output=True, encoding="utf-8", errors="replace")
    except FileNotFoundError:
        raise InvalidInput("git is not installed, or is not on the PATH.") from None
    if done.returncode:
        reason = done.stderr.strip().partition("\n")[0].removeprefix("fatal: ")
        raise InvalidInput(f"git cannot read {repo}: {reason}")
    return done.stdout


def commits_in(repo: str, revisions: str, limit: int) -> list[Commit]:
    git(repo, "rev-parse", "--git-dir")
    if not git(repo, "rev-list", "--all", "--max-count=1"):
        raise InvalidInput(f"The repository {repo} has no commits yet.")
    options = ["--no-merges", "--no-show-signature", "--encoding=UTF-8", "-z", "--format=%H%n%s%n%b", f"-{limit}"]
    entries = git(repo, "log", *options, "--end-of-options", revisions, "--").split("\0")[:-1]
    if not entries:
        raise InvalidInput(f"{repo} has no commits in {revisions!r}. Give a range such as v1.0..HEAD.")
    fields = (entry.split("\n", 2) for entry in entries)
    return [Commit(id=id, subject=subject, body=body.strip()[:MESSAGE_CHARS]) for id, subject, body in fields]


def read_input(given: Any) -> dict[str, Any]:
    """Refuse a bad request before a run starts. Paths become absolute, since recovery may happen in another folder."""
    request = {"repo": ".", "path": "RELEASE_NOTES.md"} | (given if isinstance(given, dict) else {"repo": given})
    repo, path = (Path(str(request[name])).expanduser().resolve() for name in ("repo", "path"))
    commits_in(str(repo), str(request.get("revisions", "HEAD")), limit=1)
    if path.is_dir() or not path.parent.is_dir():
        raise InvalidInput(f"The notes cannot be written to {path}. Name a file in a folder that exists.")
    return request | {"repo": str(repo), "path": str(path)}


class AcceptCutReplies(Middleware):
    """A small model may ramble until its tokens run out. Only its first sentence is used, so that is no failure."""

    async def model(self, request, proceed, ctx):
        reply = await proceed(request)
        return replace(reply, stop_reason="end") if reply.stop_reason == "truncated" else reply


summariser = Agent(
    "summariser",
    model=OpenAIChatModel(
        os.environ.get("RELEASE_NOTES_MODEL", "gpt-5.4-mini"),
        max_tokens=int(os.environ.get("RELEASE_NOTES_MAX_TOKENS", 2000)),
    ),
    instructions="You write release notes. Reply with one short sentence about what changed for users.",
    middleware=[AcceptCutReplies()],
)


def list_commits(state: Release):
    return {"commits": commits_in(state.repo, state.revisions, state.limit)}


async def summarise(commit: Commit, ctx: Context):
    # A small model does far better when the request comes last and says how to begin.
    request = 'Summarise that change in one sentence that starts with "This release".'
    run = await ctx.run(summariser, f"{commit.subject[:MESSAGE_CHARS]}\n{commit.body}\n\n{request}")
    first_sentence = re.split(r"(?<=[.!?]) (?=[A-Z])", " ".join(run.output.split()))[0]
    return {"summaries": {commit.id: first_sentence or commit.subject}}


def draft(state: Release):
    lines = [f"- {state.summaries[commit.id]} ({commit.id[:7]})" for commit in state.commits]
    text = "\n".join([f"# Release notes for {Path(state.repo).name}", "", *lines, ""])
    return {"text": text.replace("<", "\\<")}  # so that nothing in a commit becomes HTML


async def review(state: Release, ctx: Context):
    verb = "Replace" if await ctx.step("exists", os.path.exists, state.path, idempotent=True) else "Create"
    if await ctx.ask(f"{verb} {state.path} with these notes?\n\n{state.text}", bool):
        return Command(goto="publish")
    return Command({"result": "Nothing was written."}, goto=END)


@tool(idempotent=True)
def write_notes(path: str, text: str) -> str:
    """Save the notes, whole or not at all."""
    unfinished = Path(f"{path}.part")
    unfinished.write_text(text, encoding="utf-8")
    unfinished.replace(path)
    return f"Wrote {path}."


graph = Graph("release_notes", Release, input=read_input, output="result")
graph.add_node("list commits", list_commits)
graph.add_node("summarise", summarise)
graph.add_node("draft", draft)
graph.add_node("review", review, to=["publish", END])
graph.add_node("publish", write_notes.as_node(output="result"))
graph.add_edge(START, "list commits")
graph.add_conditional_edges("list commits", lambda state: [Send("summarise", c) for c in state.commits], ["summarise"])
graph.add_edge("summarise", "draft")
graph.add_edge("draft", "review")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("repo", nargs="?", default=".", help="a git repository")
    parser.add_argument("--revisions", default="HEAD", help="which commits, as for git log")
    parser.add_argument("--limit", type=int, default=30, help="at most this many of the newest")
    parser.add_argument("--path", default="RELEASE_NOTES.md", help="the file to write")
    parser.add_argument("--workspace", default=os.environ.get("PERDURE_WORKSPACE", ".perdure"))
    parser.add_argument("--yes", action="store_true", help="write the notes without asking")
    request = vars(parser.parse_args())
    workspace, approved = request.pop("workspace"), request.pop("yes")
    command = shlex.join(["perdure", "--workspace", workspace, "--app", __file__])
    try:
        request = read_input(request)
        with Runtime(workspace, [graph]) as rt:
            run = rt.run(graph, request, limits=Limits(steps=None, concurrency=4))
            question = run.questions[0]
            print("".join(char if char.isprintable() or char == "\n" else "?" for char in question.prompt))
            if not approved and not sys.stdin.isatty():
                print(f"To approve: {command} answer {question.id} yes")
                return 3
            print(rt.answer(question.id, approved or input("[y/N] ").strip().lower() in ("y", "yes")).output)
    except RunFailed as error:
        print(f"error: {error}\nTo continue: {command} resume {error.run.id}", file=sys.stderr)
        return 1
    except PerdureError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InvalidInput) else 1
    except (KeyboardInterrupt, EOFError):
        print(f"\nStopped. To continue: {command} recover, or {command} questions", file=sys.stderr)
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())

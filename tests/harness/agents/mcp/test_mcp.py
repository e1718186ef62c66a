"""MCP servers as real processes, behind an agent whose model is mostly a real SDK against the local server."""

import asyncio
import os
import signal
import socket
import subprocess
import sys

import pytest

from perdure import Agent, AsyncRuntime, Image, InvalidInput, MCPTools, MissingExtra, Outcome, Runtime
from perdure.testing import Clock, call
from tests.provider_server import Reply
from tests.support import eventually, failure

from .support import clerk, lines, results


def alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


def teller(server, tools):
    return Agent("teller", server.model("openai-chat"), tools=[tools])


def calls(rt, server, agent, *made):
    server.script = [Reply(calls=made), "Done."]
    return rt.run(agent, "Go.")


def test_tools_over_stdio_from_a_server_that_cannot_start_at_first(rt, server, command, tmp_path):
    command = ["sh", "-c", 'test -e fixed && exec "$0" "$@"', *command]
    agent = teller(server, MCPTools(command, cwd=tmp_path, env={"GIVEN": "given"}))
    made = [("pay", {"cents": 5}), ("surroundings", {}), ("decline", {"how": "result"})]
    error = failure(calls, rt, server, agent, *made, ("decline", {"how": "protocol"}), ("pay", {"cents": "five"}))
    assert "'sh' could not be reached (Connection closed)" in str(error)
    (tmp_path / "fixed").touch()
    *answers, (complaint, failed) = results(rt.resume(error.run.id))
    assert answers == [
        ("Paid 5.", False),
        ("given None None", False),  # the server is not given this process's keys
        ("No funds", True),
        ("No such account", True),
    ]
    assert failed and "cents" in complaint
    offered = {tool["function"]["name"]: tool["function"] for tool in server.bodies[0]["tools"]}
    assert (offered["pay"]["description"], offered["pay"]["parameters"]["required"]) == ("Pay the customer.", ["cents"])

    dotted = next(name for name in offered if name.startswith("files_show_"))
    run = calls(rt, server, agent, (dotted, {}), ("files_show", {}))
    assert results(run) == [("Grüße\ninside\n[b](file:///b)", False), ('{"files": 2}', False)]
    assert run.state.messages[2].images == (Image(url="data:image/png;base64,UE5H", at=len("Grüße")),)
    assert (len(lines(tmp_path / "pids")), lines(tmp_path / "effects")) == (1, ["paid 5"])


def test_a_death_during_a_call_is_a_question_unless_hinted_and_one_between_calls_is_not(rt, server, bank, tmp_path):
    agent = teller(server, bank(trust_hints=True))
    (tmp_path / "die").touch()
    run = calls(rt, server, agent, ("pay", {"cents": 5}))
    (question,) = run.questions
    assert (question.kind, question.tool, question.arguments) == ("unknown_outcome", "pay", {"cents": 5})
    assert len(server.requests) == 1
    assert results(rt.answer(question.id, Outcome.done("Paid, I checked."))) == [("Paid, I checked.", False)]

    assert results(calls(rt, server, agent, ("pay", {"cents": 6}))) == [("Paid 6.", False)]
    idle = int(lines(tmp_path / "pids")[-1])
    os.kill(idle, signal.SIGKILL)
    eventually(lambda: not alive(idle))
    assert results(calls(rt, server, agent, ("pay", {"cents": 7}), ("freeze", {})))[0] == ("Paid 7.", False)
    assert (lines(tmp_path / "effects"), len(lines(tmp_path / "pids"))) == (["paid 5", "paid 6", "paid 7"], 3)

    (tmp_path / "die").touch()  # a trusted hint lets this call be repeated
    run = calls(rt, server, agent, ("balance", {}))
    assert (results(run), lines(tmp_path / "effects")[3:]) == ([("12 cents", False)], ["read", "read"])


def test_a_crash_is_in_doubt_but_a_deliberate_error_and_a_misspelt_key_go_to_the_model(rt, bank, tmp_path):
    made = [call("decline", how="crash"), call("decline", how="on purpose"), call("pay", cents=5, curency="JPY")]
    run = rt.run(clerk(bank("modern"), *made), "Go.")
    [question] = run.questions
    assert (question.kind, question.arguments) == ("unknown_outcome", {"how": "crash"})
    _, (refusal, _), (complaint, _) = results(rt.answer(question.id, Outcome.failed("No.")))
    assert refusal.endswith("No funds") and "'curency' is unknown" in complaint and not lines(tmp_path / "effects")
    run = rt.run(clerk(bank(idempotent=True), made[0], name="safe"), "Go.")
    assert results(run) == [("Error executing tool decline", True)]


def test_a_credential_that_a_server_quotes_is_hidden(rt, server, bank, url):
    for tools in (bank(env={"BANK_TOKEN": "made-up"}), MCPTools(url, headers={"Authorization": "Bearer made-up"})):
        agent = Agent(f"teller of {tools!r}", server.model("openai-chat"), tools=[tools])
        assert results(calls(rt, server, agent, ("reject", {}))) == [
            ("Bad token *** for https://bank.test/a?***", True)
        ]


def test_a_call_that_nobody_approves_in_time_is_denied(workspace, server, bank, tmp_path):
    agent = teller(server, bank(approval=True, approval_timeout=60, per_tool={"freeze": {"approval_timeout": 600}}))
    with Runtime(workspace, clock=(clock := Clock())) as rt:
        run = calls(rt, server, agent, ("pay", {"cents": 5}), ("freeze", {}))
        clock.advance(61)
        (question,) = rt.resume(run.id).questions
        denied, frozen = results(rt.answer(question.id, True))
    assert ("Nobody approved it in time" in denied[0], frozen) == (True, ("Frozen.", False))
    assert lines(tmp_path / "effects") == []


def test_another_runtime_undoes_a_call_without_the_server(workspace, bank, tmp_path):
    refunded = []

    def refund(arguments, result):
        refunded.append((arguments, result))

    def agent():
        tools = bank(per_tool={"pay": {"undo": refund}, "freeze": {"approval": True}}, trust_hints=True)
        return clerk(tools, call("pay", cents=5), call("freeze"))

    with Runtime(workspace) as rt:
        run = rt.run(agent(), "Go.")
    with Runtime(workspace, [agent()]) as rt:
        assert rt.cancel(run.id, undo=True).undone == ["pay"]
    assert (refunded, len(lines(tmp_path / "pids"))) == ([({"cents": 5}, "Paid 5.")], 1)


def check_options_hints_and_names(url):
    def listed(**options):
        tools = asyncio.run(MCPTools(url, only=["pay", "balance", "freeze"], **options).list_tools())
        return {tool.name: (tool.idempotent, tool.approval) for tool in tools}

    assert listed(approval=True) == dict.fromkeys(["pay", "balance", "freeze"], (False, True))
    trusting = listed(approval=True, trust_hints=True, prefix="b_")
    assert trusting == {"b_pay": (False, True), "b_balance": (True, False), "b_freeze": (True, True)}
    overruled = listed(trust_hints=True, per_tool={"balance": {"approval": True}, "freeze": {"idempotent": False}})
    assert overruled == {"pay": (False, False), "balance": (True, True), "freeze": (False, False)}
    with pytest.raises(InvalidInput, match="no tool 'pya'"):
        listed(per_tool={"pya": {"approval": True}})


def test_tools_over_http(rt, server, url, tmp_path):
    check_options_hints_and_names(url)
    agent = teller(server, MCPTools(url, headers={"Authorization": "Bearer hush"}, per_tool={"slow": {"timeout": 0.3}}))
    assert results(calls(rt, server, agent, ("surroundings", {})))[0][0].endswith("Bearer hush")
    assert calls(rt, server, agent, ("slow", {})).questions[0].kind == "unknown_outcome"

    (tmp_path / "bad-gateway").touch()
    assert calls(rt, server, agent, ("pay", {"cents": 1})).questions[0].kind == "unknown_outcome"
    checked = MCPTools(url, per_tool={"pay": {"recover": lambda key: Outcome.done("It is in the ledger.")}})
    run = calls(rt, server, Agent("checker", server.model("openai-chat"), tools=[checked]), ("pay", {"cents": 9}))
    assert results(run) == [("It is in the ledger.", False)]
    (tmp_path / "bad-gateway").rename(tmp_path / "die")
    assert calls(rt, server, agent, ("pay", {"cents": 2})).questions[0].kind == "unknown_outcome"

    ((told, failed),) = results(calls(rt, server, agent, ("pay", {"cents": 3})))
    assert failed and "no tool was called" in told
    assert [line for line in lines(tmp_path / "effects") if line != "began"] == ["paid 1", "paid 9", "paid 2"]


@pytest.mark.parametrize("blocking", [True, False])
def test_a_server_ends_with_the_loop_against_its_will(
    workspace, server, command, tmp_path, caplog, blocking, monkeypatch
):
    monkeypatch.setattr("mcp.client.stdio.PROCESS_TERMINATION_TIMEOUT", 0.1)
    stubborn = MCPTools(["sh", "-c", 'echo $$ > pids; "$0" "$@"; exec sleep 60', *command], cwd=tmp_path)
    agent, server.default = teller(server, stubborn), "Done."

    async def main():
        async with AsyncRuntime(workspace) as rt:
            await rt.run(agent, "Go.")
            assert alive(lines(tmp_path / "pids")[0])

    if blocking:
        with Runtime(workspace) as rt:
            rt.run(agent, "Go.")
            assert alive(lines(tmp_path / "pids")[0])
    else:
        asyncio.run(main())
    assert not alive(lines(tmp_path / "pids")[0])
    assert [record.message for record in caplog.records if record.name == "asyncio"] == []


def test_a_server_that_never_answers_fails_the_run_and_is_ended(rt, server, tmp_path):
    tools = MCPTools(["sh", "-c", "echo $$ > pids; exec cat > /dev/null"], cwd=tmp_path, connect_timeout=0.5)
    error = failure(rt.run, teller(server, tools), "Go.")
    assert "could not be reached" in str(error)
    assert not alive(lines(tmp_path / "pids")[0])


def test_an_unreachable_url_is_named_without_its_secrets(rt, server):
    with socket.socket() as ours:  # bound, so that nothing else can be there, but not listening
        ours.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{ours.getsockname()[1]}"
        tools = MCPTools(f"http://me:hush@{address}/hush?key=hush", headers={"x-key": "hush"})
        error = failure(rt.run, teller(server, tools), "Go.")
    assert f"'{address}' could not be reached (HTTP request failed: ConnectError)" in str(error)
    assert "hush" not in f"{error} {error.__cause__} {tools!r}"


def test_what_is_missing_is_said_before_a_run_begins(rt, server, bank, monkeypatch):
    with pytest.raises(InvalidInput, match="no program 'no-such-server'"):
        rt.run(teller(server, MCPTools(["no-such-server"])), "Go.")
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(MissingExtra, match=r"\[mcp\]"):
        rt.run(teller(server, bank()), "Go.")
    assert rt.runs() == []


@pytest.mark.parametrize(
    ("target", "options", "says"),
    [
        ("mcp-server-git --repository .", {}, "as a list"),
        ([], {}, "as a list"),
        ("http://[", {}, "needs a host"),
        (["x"], {"per_tool": {"pay": True}}, "per_tool takes options"),
        (["x"], {"idempotent": "no"}, "True or False"),
        (["x"], {"headers": {"a": "b"}}, "takes env="),
        (["x"], {"env": {"TOKEN": None}}, "'TOKEN' must be text"),
        (["x"], {"undo": print}, "belongs to one tool"),
        (["x"], {"only": "pay"}, "a list of names"),
        (["x"], {"aproval": True}, "Did you mean 'approval'"),
        (["x"], {"per_tool": {"pay": {"approve": True}}}, "Did you mean 'approval'"),
    ],
)
def test_bad_arguments(target, options, says):
    with pytest.raises(InvalidInput, match=says):
        MCPTools(target, **options)


GIT_APP = """
from perdure.testing import ScriptedModel, call
command = ["sh", "-c", 'echo $$ >> pids; exec "$0" -m mcp_server_git --repository repo', sys.executable]
git = MCPTools(command, trust_hints=True)
where = {"repo_path": os.path.abspath("repo")}
script = [call("git_add", files=["notes.txt"], **where), call("git_commit", message="Add notes", **where)]
script += [call("git_log", **where), "Committed."]
graph = Agent("clerk", ScriptedModel(lambda request: script[effect(request.turn)]), tools=[git])
"""


def test_mcp_server_git_commits_once_across_a_kill(app, rt, tmp_path):
    repo = tmp_path / "repo"

    def git(*arguments):
        return subprocess.run(["git", "-C", repo, *arguments], check=True, capture_output=True, text=True).stdout

    repo.mkdir()
    git("init")
    for name, value in {"user.name": "Test", "user.email": "test@example.com", "core.hooksPath": ".git/hooks"}.items():
        git("config", name, value)
    git("-c", "commit.gpgsign=false", "commit", "--allow-empty", "-m", "Begin")
    (repo / "notes.txt").write_text("notes")
    # The hook holds back the server's answer, so the kill falls after the commit and before its result.
    hook = repo / ".git/hooks/post-commit"
    hook.parent.mkdir(exist_ok=True)
    hook.write_text("#!/bin/sh\ntouch ../committed\nwhile [ ! -e ../killed ]; do sleep 0.05; done\n")
    hook.chmod(0o755)
    clerk = app(GIT_APP)
    process = clerk.start("rt.run(graph, 'Commit the notes.').status")
    try:
        eventually(lambda: (tmp_path / "committed").exists() or process.poll() is not None)
        process.kill()
        assert process.wait() == -signal.SIGKILL
    finally:
        (tmp_path / "killed").touch()
    eventually(lambda: not alive(lines(tmp_path / "pids")[0]))

    answer = "rt.answer(q.id, Outcome.done('Committed before the crash.')).output"
    outcome = clerk(f"[(q.kind, q.tool, {answer}) for q in rt.recover()[0].questions]")
    assert outcome == [["unknown_outcome", "git_commit", "Committed."]]
    assert git("log", "--format=%s").splitlines() == ["Add notes", "Begin"]
    assert clerk.effects == ["0", "1", "2", "3"]
    told = [message["content"] for message in rt.runs()[0].state["messages"][2::2]]
    assert told[1] == "Committed before the crash."
    assert git("rev-parse", "HEAD").strip() in told[2]
    assert not any(map(alive, lines(tmp_path / "pids")))

"""Pictures among text, in users' messages and in tools' results."""

import json
import re

import pytest

from perdure.agents.conversation.messages import Image, Message, from_parts
from tests.harness.agents.providers.support import ask, calling, error_of, user
from tests.provider_server import Fault


def parts(text):
    """Each word that starts with `P` is a picture."""
    return from_parts(Image(url=f"data:image/png;base64,{word}") if word[0] == "P" else word for word in text.split())


def result(call_id, text, **fields):
    return Message(role="tool", tool_call_id=call_id, **parts(text), **fields)


def order(body):
    return " ".join(re.findall(r"(?:\b|(?<=\\n))([PT]\d|Picture \d)\b", json.dumps(body)))


@pytest.mark.parametrize("failed", [False, True])
def test_pictures_keep_their_places(server, api, failed):
    server.script = ["Seen."]
    asked = [Message(role="user", **parts("T1 P1 T2 P2")), Message(role="user", **parts("P3 T3")), calling("a", "b")]
    ask(server.model(api), *asked, result("a", "T4 P4 T5", tool_is_error=failed), result("b", "T6"), user("T7"))
    apart = api == "openai-chat" or (api == "anthropic" and failed)
    answered = "T4 Picture 1 T5 T6 Picture 1 P4" if apart else "T4 P4 T5 T6"
    assert order(server.bodies[0]) == f"T1 P1 T2 P2 P3 T3 {answered} T7"


def test_a_result_may_be_a_picture_alone_and_an_assistants_picture_is_not_lost(server, api):
    server.script = ["Seen."]
    ask(server.model(api), user(), calling("a", **parts("P1")), result("a", "P2"))
    assert sorted(word for word in order(server.bodies[0]).split() if word in ("P1", "P2")) == ["P1", "P2"]


def test_a_model_that_takes_no_pictures_is_told_of_a_tools_and_fails_on_a_users(server, api, caplog):
    blind = Fault(500, "image input is not supported")
    server.script, model = [blind, "Blind.", blind], server.model(api, retry=None)
    assert ask(model, user(), calling("a"), result("a", "T1 P1")).message.content == "Blind."
    assert order(server.bodies[1]) == "T1"
    assert "A picture is left out" in json.dumps(server.bodies[1])
    assert "without the tools' pictures" in caplog.text
    assert "not supported" in str(error_of(model, Message(role="user", **parts("P1"))))


def test_a_server_that_takes_no_user_after_a_result_gets_a_reply_between(server):
    rejections = [Fault(400, "Unexpected role 'user' after role 'tool'"), Fault(400, "Not a multimodal model")]
    server.script = [*rejections, "Seen."]
    ask(server.model("openai-chat"), user(), calling("a"), result("a", "P1"), user("Well?"))
    for body in server.bodies[1:]:
        assert [message["role"] for message in body["messages"][-3:]] == ["tool", "assistant", "user"]
    assert ["P1" in order(body) for body in server.bodies] == [True, True, False]

"""Which ids the code that calls an agent proves to be new random ids."""

import runpy

import pytest

from perdure.integrations.fresh import fresh_places

FRAMEWORK = """
class Agent:
    def run(self, *args, **options):
        return fresh_places()
"""
CALLER = """
from uuid import uuid4
SQLiteSession = lambda name: None
RunConfig = dict
def fill(config): config["configurable"]["id"] = "stored"
def call(agent, stored="stored"):
    {}
"""
CONFIG = 'config = {"configurable": {"id": str(uuid4())}}'
CASES = {
    "return agent.run('', conversation_id=str(uuid4()))": {"conversation_id"},
    "new = uuid4().hex; return agent.run('', {'configurable': {'id': new, 'user': stored}})": {"configurable.id"},
    f"{CONFIG}; agent.run('', config); return agent.run('', config=config)": {"configurable.id"},
    "return agent.run('', session=SQLiteSession(f'chat-{uuid4()}'))": {"session_id"},
    "return agent.run('', run_config=RunConfig(group_id=uuid4().hex[:16]))": {"group_id"},
    "return agent.run('', conversation_id=stored, metadata={'n': uuid4()})": {"metadata.n"},
    "agent.run('', conversation_id=uuid4()); return agent.run('', conversation_id=stored)": set(),
    "return agent.run('', conversation_id=stored or uuid4())": set(),
    "return agent.run('', conversation_id=f'{stored}-{uuid4()}')": set(),
    "new = uuid4(); new = stored; return agent.run('', conversation_id=new)": set(),
    "if not stored: stored = uuid4()\n    return agent.run('', conversation_id=stored)": set(),
    "return agent.run('', metadata={'id': uuid4(), **{'id': stored}})": set(),
    f"{CONFIG}; fill(config); return agent.run('', config)": set(),
    f"{CONFIG}; config['configurable']['id'] = stored; return agent.run('', config)": set(),
}


@pytest.mark.parametrize("body", CASES)
def test_an_id_is_fresh_only_if_the_call_shows_it(tmp_path, body):
    framework = {"__name__": "agents", "fresh_places": fresh_places}
    exec(FRAMEWORK, framework)
    (file := tmp_path / "caller.py").write_text(CALLER.format(body))
    assert runpy.run_path(str(file))["call"](framework["Agent"]()) == CASES[body]

import importlib.metadata
import tomllib
from pathlib import Path

import pytest

from perdure import MissingExtra
from perdure.integrations import versions
from tests.forked import Forked


def test_the_supported_versions_are_those_of_the_extras():
    extras = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    assert all(extras[extra][0] == "{}>={},<{}".format(*each) for extra, each in versions.SUPPORTED.items())


def test_a_missing_or_unsupported_framework_is_named(monkeypatch):
    installed = importlib.metadata.version("pytest")
    monkeypatch.setitem(versions.SUPPORTED, "langchain", ("pytest", "1.7", "2"))
    with pytest.raises(MissingExtra, match=rf"pytest>=1.7,<2, and not {installed}.*\[langchain\]"):
        versions.require("langchain")
    monkeypatch.setitem(versions.SUPPORTED, "langchain", ("not-installed-here", "1.7", "2"))
    with pytest.raises(MissingExtra, match=r"perdure\.integrations\.langchain needs"):
        versions.require("langchain")


def test_no_framework_is_imported_until_its_adapter_is(tmp_path):
    names = "{'pydantic_ai', 'agents', 'langchain_core', 'langgraph'}"
    process = Forked(f"import sys, perdure, perdure.integrations; print({names} & sys.modules.keys())", tmp_path)
    assert process.communicate() == ("set()\n", "")

"""The Python blocks of each page run in order, as one script, in an empty folder."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import perdure
from tests import api_reference
from tests.forked import Forked

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def script(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page, re.S | re.M))


def run_script(source, folder):
    (folder / "page.py").write_text(source)
    process = Forked("import runpy; runpy.run_path('page.py', run_name='__main__')", folder)
    try:
        _, errors = process.communicate()
    finally:
        process.kill()
    assert process.returncode == 0, errors


@pytest.mark.parametrize("page", [page for page in PAGES[1:] if script(page.read_text())], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    run_script(script(page.read_text()), tmp_path)


def test_the_readme_runs_in_a_new_interpreter(tmp_path):
    (tmp_path / "page.py").write_text(script(PAGES[0].read_text()))
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    for page in [*PAGES, ROOT / "examples" / "README.md"]:
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", prose):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []


def test_every_public_name_is_documented():
    manual = "\n".join(page.read_text() for page in PAGES)
    assert [name for name in perdure.__all__ if not re.search(rf"\b{name}\b", manual)] == []


def test_the_api_reference_is_current():
    assert api_reference.PAGE.read_text() == api_reference.reference(), "Run `make api`."


def test_every_public_class_and_function_has_a_docstring():
    silent = [
        f"{module}.{entry.name}"
        for module in api_reference.MODULES
        for entry in api_reference.entries(module)
        if not entry.summary
        and (inspect.isclass(thing := getattr(sys.modules[module], entry.name)) or inspect.isfunction(thing))
    ]
    assert silent == []

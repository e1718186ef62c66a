"""The Python blocks of each page run in order, as one script, in an empty folder. Its links are checked too."""

import functools
import inspect
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import perdure
from tests import api_reference
from tests.forked import Forked

ROOT = Path(__file__).resolve().parent.parent
INDEX = ROOT / "docs" / "README.md"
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


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.S | re.M)


def links(page):
    """The file and the anchor of each link within the project. The anchor may be empty."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    return [((page.parent / target).resolve() if target else page, anchor) for target, anchor in found]


@functools.cache
def anchors(page):
    """The anchors that GitHub gives the headings of a page. A heading that comes again gets a number."""
    found, seen = set(), Counter()
    for heading in re.findall(r"^#+ (.*)", prose(page), re.M):
        text = re.sub(r"\]\(.*?\)", "", heading)  # of a link, only the words count
        anchor = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
        found.add(f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor)
        seen[anchor] += 1
    return found


def test_each_link_leads_to_a_file_and_each_anchor_to_a_heading():
    broken = [
        f"{page.relative_to(ROOT)} links to {target.name}#{anchor}"
        for page in sorted({*PAGES, ROOT / "CHANGELOG.md", *ROOT.glob("[!.]*/README.md")})
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_readme_leads_to_the_index_which_lists_every_page():
    assert (INDEX, "") in links(PAGES[0])
    listed = {target for target, anchor in links(INDEX) if not anchor}
    assert [page.name for page in PAGES[1:] if page not in {INDEX, *listed}] == []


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

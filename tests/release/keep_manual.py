"""Keeps the programs of a release's manual: `python -m tests.release.keep_manual COMMIT`.

They go in manuals/VERSION, under the paths that they had. An example is kept whole, and a page is cut down to its code.
"""

import argparse
import re
import subprocess
import sys
import tomllib
from pathlib import Path

MANUALS = Path(__file__).with_name("manuals")
# The tables of these pages are checked too.
KEPT_WHOLE = {"docs/cli.md", "docs/http-api.md"}


def git(*arguments):
    return subprocess.check_output(["git", *arguments], cwd=Path(__file__).parents[2], encoding="utf-8")


def code_of(page):
    return "\n".join(re.findall(r"^```(?:python|console)\n.*?^```\n", page, re.S | re.M))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    commit = parser.parse_args().commit
    folder = MANUALS / tomllib.loads(git("show", f"{commit}:pyproject.toml"))["project"]["version"]
    if folder.exists():
        sys.exit(f"The manual of {folder.name} is already kept. Give the commit of a release with a new version.")
    for name in git("ls-tree", "-r", "--name-only", commit).splitlines():
        if re.fullmatch(r"README\.md|docs/.*\.md|examples/.*\.py", name):
            text = git("show", f"{commit}:{name}")
            if kept := text if name.endswith(".py") or name in KEPT_WHOLE else code_of(text):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_text(kept, encoding="utf-8")


if __name__ == "__main__":
    main()

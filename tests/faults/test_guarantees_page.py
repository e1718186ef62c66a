import re
from pathlib import Path

TESTS = Path(__file__).parents[1]
PAGE = (TESTS.parent / "docs" / "guarantees.md").read_text()
NAMED = re.compile(r"`((?:\w+/)*test_\w+\.py)(?:::(\w+))?`")


def test_every_test_that_the_page_names_exists():
    for path, name in NAMED.findall(PAGE):
        source = (TESTS / path).read_text()
        assert not name or re.search(rf"^(async )?def {name}\(", source, re.M), f"{path} has no {name}"


def test_every_command_that_the_page_gives_exists():
    for module in re.findall(r"`python -m tests\.([\w.]+)", PAGE):
        path = TESTS / module.replace(".", "/")
        assert path.with_suffix(".py").exists() or (path / "__main__.py").exists(), module


def test_each_guarantee_has_its_limits_and_a_test():
    sections = {part.partition(".")[0]: part for part in PAGE.split("\n## ")}
    for number in range(1, 13):
        assert "\nLimits: " in sections[f"G{number}"] and NAMED.search(sections[f"G{number}"]), number

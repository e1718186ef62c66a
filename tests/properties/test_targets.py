"""A seeded slice of the fuzzing, without its guidance."""

import random
from contextlib import suppress

import pytest

from perdure import PerdureError

from .mutation import mutated
from .targets import TARGETS

IN_MEMORY = ("values", "patches", "command_line", "model_streams")


@pytest.mark.parametrize("name", TARGETS)
def test_good_input_is_read_and_changed_input_raises_only_our_errors(name, tmp_path):
    read, seeds = TARGETS[name]
    chance = random.Random(0)
    (good := tmp_path / "good").mkdir()
    read(seeds[-1], good)
    for number in range(400 if name in IN_MEMORY else 10):
        data = chance.choice(seeds)
        for _ in range(chance.randint(1, 3)):
            data = mutated(data, chance)
        if name not in IN_MEMORY:
            (tmp_path / str(number)).mkdir()
        with suppress(PerdureError):
            read(data, tmp_path / str(number))

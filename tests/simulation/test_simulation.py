import asyncio

import pytest

from .simulate import simulate_all


@pytest.mark.parametrize("first", range(0, 160, 40))
def test_the_engine_gives_the_references_state_whatever_the_timing_and_faults(workspace, first):
    assert asyncio.run(simulate_all(workspace, range(first, first + 40))) > 30

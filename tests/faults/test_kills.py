import subprocess
import sys
from pathlib import Path

from tests.faults.orders import EFFECTS, EXPECTED, Log, judge


def test_kills_at_random_moments_lose_and_repeat_nothing():
    command = [sys.executable, "-m", "tests.faults.kills", "8"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    counts = {name: int(count) for count, name in (line.split(maxsplit=1) for line in done.stdout.splitlines())}
    assert (counts["kills"], counts["lost"], counts["repeated"]) == (8, 0, 0)
    assert counts["in the middle of a run"]


def test_the_oracle_tells_a_loss_and_a_repeat_from_a_sound_log():
    sound = [*(["effect", "a", what, what] for what in EFFECTS), ["result", "a", EXPECTED]]
    assert judge(Log(sound), ["a"]) == ([], [])
    assert judge(Log(sound[1:]), ["a"]) == (["a: reserve happened 0 times"], [])
    assert judge(Log(sound + sound[:1]), ["a"]) == ([], ["a: reserve happened 2 times"])

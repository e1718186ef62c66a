"""Serves orders on a disk that fails and loses power, and checks that nothing acknowledged is lost.

    python -m tests.faults.disk_faults 100 [--seed 0]

Each round has one kind of fault, in several spells, and a few power cuts that are each recovered from separately.
"""

import argparse
import logging
import random
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import apsw

from perdure import Runtime, StorageError
from perdure_checkpoint.sqlite.database import Database
from tests.faults.disk import faulty_disk, write_out
from tests.faults.orders import Log, flaws, graph, judge, serve

ORDERS = ["order-0", "order-1"]
CUTS = ("lose", "some", "tear", "keep")  # what becomes of the writes that were not synced
# Each fault, with the operation that a spell of it begins at and about how many of those pass between spells.
FAULTS = {
    "none": ("", 1),
    "full": ("write", 250),
    "write error": ("write", 250),
    "read error": ("read", 150),
    "sync error": ("sync", 25),
    "sync error, pages dropped": ("sync", 25),
    "sync error, pages written": ("sync", 25),
    "commit that went through": ("commit", 25),
}
SPELLS = 4


class Weather:
    """Decides when the disk fails, and when to note what a power cut would leave."""

    def __init__(self, fault, chance, log, cuts):
        self.fault, self.chance, self.log = fault, chance, log
        self.disk, self.failing, self.spells, self.syncs = None, 0, 0, 0
        self.calm = chance.randint(1, FAULTS[fault][1])
        self.cuts, self.most_cuts = [], cuts

    def __call__(self, operation, path):
        if operation == "sync":  # just before one, the most is at stake
            self.maybe_cut()
        trigger, gap = FAULTS[self.fault]
        if operation == trigger and not self.failing and self.spells < SPELLS:
            self.calm -= 1
            if self.calm <= 0:
                self.spells, self.calm = self.spells + 1, self.chance.randint(1, 2 * gap)
                self.failing = self.chance.choice([1, 3, 30])
        if self.failing and operation == trigger:
            self.failing -= 1
            return self.fault

    def maybe_cut(self):
        """Keeps an even sample of the moments, however many there turn out to be."""
        self.syncs += 1
        if (slot := self.chance.randrange(self.syncs)) < self.most_cuts:
            self.cuts.insert(slot, self.cut(self.chance.choice(CUTS)))
            if len(self.cuts) > self.most_cuts:
                del self.cuts[slot + 1]

    def cut(self, way):
        with self.disk.lock:
            return way, self.disk.power_cut(way, self.chance), list(self.log.lines)


@contextmanager
def lying_commits(weather):
    """A commit is made, and then reported as failed."""
    real = Database.transaction

    @contextmanager
    def transaction(self, **options):
        with real(self, **options) as con:
            yield con
        with weather.disk.lock:
            if not con.in_transaction and weather("commit", self.path):
                raise self._storage_error(apsw.IOError("disk I/O error"))

    with mock.patch.object(Database, "transaction", transaction):
        yield


def one_round(folder, fault, seed, *, restart=False, cuts=2, counts=None):
    """Returns what went wrong. After a fault the program goes on in the same Runtime, or with `restart` a new one."""
    counts, chance, log = Counter() if counts is None else counts, random.Random(seed), Log()
    (root := folder / "disk").mkdir()
    weather = Weather(fault, chance, log, cuts)
    with faulty_disk(root, weather) as weather.disk, lying_commits(weather), ExitStack() as opened:
        rt = None
        while True:
            try:
                rt = rt or opened.enter_context(Runtime(root / "data" / "workspace", [graph], deps=log))
                serve(rt, log, ORDERS)
                break
            except StorageError as error:
                assert str(root) in str(error), error
                counts["errors that reached the program"] += 1
                if restart:
                    opened.close()
                    rt = None
                weather.failing = 0
        counts["spells of a fault"] += weather.spells
        weather.failing, weather.spells = 0, SPELLS
        last_cut = weather.cut("lose")
        wrong = _verdict(rt, log)
    for number, (way, files, lines) in enumerate([*weather.cuts, last_cut]):
        counts["power cuts"] += 1
        wrong += [f"after a power cut ({way}): {line}" for line in _recover(folder / str(number), files, Log(lines))]
    return wrong


def _recover(root, files, log):
    with Runtime(write_out(files, root) / "data" / "workspace", [graph], deps=log) as rt:
        serve(rt, log, ORDERS)
        return _verdict(rt, log)


def _verdict(rt, log):
    lost, repeated = judge(log, ORDERS)
    return [*(f"lost: {line}" for line in lost), *(f"repeated: {line}" for line in repeated)] or flaws(rt, ORDERS)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rounds", type=int)
    parser.add_argument("--seed", type=int, default=0, help="of the first round; threads add their own timing")
    options, counts = parser.parse_args(), Counter()
    logging.getLogger("perdure").setLevel(logging.CRITICAL)
    for seed in range(options.seed, options.seed + options.rounds):
        restart, index = divmod(seed % (2 * len(FAULTS)), len(FAULTS))
        with tempfile.TemporaryDirectory() as folder:
            wrong = one_round(Path(folder), fault := list(FAULTS)[index], seed, restart=restart, counts=counts)
        counts.update({"rounds": 1, "rounds that went wrong": bool(wrong)})
        for line in wrong:
            print(f"seed {seed}, {fault}: {line}", file=sys.stderr)
    for name, count in counts.items():
        print(f"{count:>6}  {name}")
    return bool(counts["rounds that went wrong"])


if __name__ == "__main__":
    sys.exit(main())

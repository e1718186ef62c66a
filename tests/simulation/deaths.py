"""The deaths that runs have really been through, against which each `CrashLimit` is judged."""

from typing import NamedTuple

from .journals import read


class Death(NamedTuple):
    noticed_at: float
    was_alone: bool


class Deaths:
    def __init__(self, world):
        self._world = world
        self.most = world.luck.choice([2, 3, 5])  # every process's `max_crashes`
        self.owners = {}  # the process of each token
        self._deaths = {}  # by run, and then by token and position, since one that is taken for dead may claim again

    def note_claim(self, run, claimant):
        """`run` is as it was before the claim. A process that is only taken for dead has no last moment to judge."""
        if run.owner not in (None, claimant):
            self._world.counts["takeovers"] += 1
            process = self.owners[run.owner.removesuffix("-replaced")]
            others = [
                each for each in process.engine.ownership.active.values() if each and each.row.root_id != run.root_id
            ]
            at_work = (
                a for each in others if not each.running_children for a in each.attempts.values() if not a.watches
            )
            was_alone = not process.loop.dead or not any(at_work)
            self._world.counts["deaths beside another run"] += not was_alone
            self._deaths.setdefault(run.id, {})[run.owner, run.head] = Death(self._world.timeline.now, was_alone)

    def judge(self, stored):
        """`stored` are the records of every run, in order."""
        for run_id in dict.fromkeys(each.run_id for each in stored if b"CrashLimit" in each.body):
            records = [read(each) for each in stored if each.run_id == run_id]
            resumed = isolated = 0
            for record in records:
                if record["k"] == "resume":
                    resumed = record["when"]
                elif record["k"] == "alone" and record["alone"]:
                    isolated = record["when"]
                elif record["k"] == "fail" and record["error"].startswith("CrashLimit"):
                    self._judge_failure(run_id, resumed, isolated, record["when"])

    def _judge_failure(self, run_id, resumed, isolated, failed):
        self._world.counts["runs failed by the crash limit"] += 1
        deaths = sorted(death for death in self._deaths.get(run_id, {}).values() if resumed < death.noticed_at < failed)
        assert len(deaths) >= self.most, f"run {run_id} met a crash limit of {self.most} after {len(deaths)} deaths"
        # Owners after this one died before they had written anything.
        last = next((death for death in deaths if death.noticed_at > isolated), None)
        assert isolated and last and last.was_alone, f"run {run_id} met the crash limit, and had not died alone"

"""A run's tasks as bars, one row for each node and each step of a workflow.

Positions are percentages of the width. A week's wait beside a second's work would leave nothing to see, so stretches
in which nothing runs are squeezed.
"""

import bisect
import heapq
import math
from collections import defaultdict
from itertools import accumulate, pairwise
from typing import NamedTuple

from perdure_graph.progress import UNDO_NODE

from ..core import RunActivity, Span, TaskActivity
from .formats import duration

_ROOMY_LANES, _MAX_LANES, _MAX_TITLED, _MAX_STEP_ROWS = 8, 64, 200, 40
_MIN_WIDTH, _GAP_WIDTH, _ALL_GAPS_WIDTH, _MIN_LABELLED = 0.5, 13.0, 52.0, 9.0
_WORK = ("running", "completed", "failed", "interrupted")
_BACK_TO_FRONT = ("waiting", "backoff", "completed", "undone", "running", "interrupted", "failed")
_VERBS = {
    "undone": "was undone. It worked",
    "completed": "worked",
    "running": "has run",
    "waiting": "waited",
    "backoff": "paused before a retry",
}


class Bar(NamedTuple):
    kind: str
    x: float
    width: float
    y: float
    height: float
    title: str = ""


class Row(NamedTuple):
    node: str
    tasks: int
    height: int
    bars: list[Bar]
    step: str | None = None  # if the row is for a step of that node


class Stretch(NamedTuple):
    kind: str  # "busy", "idle" or "outage"
    x: float
    width: float
    seconds: float


class Timeline(NamedTuple):
    rows: list[Row]
    stretches: list[Stretch]
    labels: list[tuple[float, str, str]]  # a place, its text, and a kind: a stretch's, "start", "tick" or "end"


class _Axis:
    def __init__(self, start: float, end: float, gaps: list[tuple[float, float, str]]) -> None:
        self._times = [start, *(time for gap in gaps for time in gap[:2]), end]
        lengths = [b - a for a, b in pairwise(self._times)]
        gap_width = min(_GAP_WIDTH, _ALL_GAPS_WIDTH / max(len(gaps), 1))
        busy, room = sum(lengths[::2]), 100 - gap_width * len(gaps)
        shares = [length / busy if busy else 1 / (len(gaps) + 1) for length in lengths]
        widths = [gap_width if index % 2 else room * share for index, share in enumerate(shares)]
        self._places = [0.0, *accumulate(widths)]
        self.stretches = [
            Stretch(
                gaps[index // 2][2] if index % 2 else "busy",
                round(self._places[index], 2),
                round(width, 2),
                lengths[index],
            )
            for index, width in enumerate(widths)
        ]

    def place(self, time: float) -> float:
        index = min(max(bisect.bisect(self._times, time), 1), len(self._times) - 1)
        before, after, left, right = *self._times[index - 1 : index + 1], *self._places[index - 1 : index + 1]
        return left + (right - left) * (min(max((time - before) / (after - before), 0), 1) if after > before else 1)

    def labels(self) -> list[tuple[float, str, str]]:
        if len(self.stretches) > 1:
            wide = [each for each in self.stretches if each.width >= _MIN_LABELLED]
            return [(round(each.x + each.width / 2, 2), duration(each.seconds), each.kind) for each in wide]
        total = self.stretches[0].seconds
        if total < 0.002:
            return [(0, "0", "start"), (100, duration(total), "end")]
        power = 10 ** math.floor(math.log10(total / 4))
        steps = [power * factor for factor in (1, 2, 5, 10)] if total < 120 else [30, 60, 120, 300, 600, 1800, 3600]
        step = max(0.001, next((step for step in steps if total / step <= 5), 3600 * math.ceil(total / 18_000)))
        ticks = [n * step for n in range(1, 6) if n * step < 0.95 * total]
        return [(0, "0", "start"), *((round(100 * tick / total, 2), duration(tick), "tick") for tick in ticks)]


def timeline_of(activity: RunActivity, end: float) -> Timeline:
    """`end` is when the run ended, or now."""
    end = max(end, activity.last)
    axis = _Axis(activity.start, end, _gaps(activity, end))
    rows, is_workflow = [], activity.shape is not None and activity.shape.kind == "workflow"
    for node, tasks in activity.by_node().items():
        rows.append(_row(node, tasks, axis, end))
        if is_workflow or node == UNDO_NODE:
            rows += [_row(node, tries, axis, end, name) for name, tries in _steps_by_name(tasks).items()]
    return Timeline(rows, axis.stretches, axis.labels())


def times_of(task: TaskActivity, end: float) -> tuple[float, float]:
    """How long a task has worked, and how long it has waited."""
    lengths = [(span.kind in _WORK, stop - span.start) for span, stop in _closed(task, end)]
    return sum(each for work, each in lengths if work), sum(each for work, each in lengths if not work)


def _steps_by_name(tasks: list[TaskActivity]) -> dict[str, list[TaskActivity]]:
    """Each try of a step as if it were a task, since it is drawn in the same way."""
    groups: dict[str, list[TaskActivity]] = {}
    for number, step in enumerate(step for task in tasks for step in task.steps):
        name = step.name if step.name in groups or len(groups) < _MAX_STEP_ROWS else "Other steps"
        groups.setdefault(name, []).append(TaskActivity(number, step.name, spans=[step.span]))
    return groups


def _closed(task: TaskActivity, end: float) -> list[tuple[Span, float]]:
    return [(span, end if span.end is None else min(span.end, end)) for span in task.spans if span.start <= end]


def _gaps(activity: RunActivity, end: float) -> list[tuple[float, float, str]]:
    """Every outage, and the idle stretches that would otherwise take too much of the width."""
    work = [
        (span.start, stop)
        for task in activity.tasks.values()
        for span, stop in _closed(task, end)
        if span.kind in _WORK
    ]
    outages = [(start, stop, "outage") for start, stop in activity.outages]
    idle, reached = [], activity.start
    for start, stop in sorted([*work, *activity.outages, (end, end)]):
        if start > reached:
            idle.append((reached, start, "idle"))
        reached = max(reached, stop)
    busy = end - activity.start - sum(stop - start for start, stop, _ in idle + outages)
    gaps, reached = [], activity.start
    for start, stop, kind in sorted(outages + [gap for gap in idle if gap[1] - gap[0] > max(0.25, busy / 3)]):
        gaps.append((max(start, reached), reached := max(stop, start, reached), kind))  # machines' clocks may differ
    return gaps


def _row(node: str, tasks: list[TaskActivity], axis: _Axis, end: float, step: str | None = None) -> Row:
    lanes = _lanes(tasks, end)
    count = max(lanes.values(), default=0) + 1
    pitch = 14 if count <= _ROOMY_LANES else max(2, _MAX_LANES * 2 // count)
    shown = min(count, _MAX_LANES)  # beyond that, neighbouring lanes share a line
    bars = []
    for task in tasks:
        y = 8 + pitch * (lanes.get(task.id, 0) * shown // count)
        subject = f"Step {task.node}" if step else f"Task {task.id}"
        for span, stop in _closed(task, end):
            x = min(axis.place(span.start), 100 - _MIN_WIDTH)
            width = max(axis.place(stop) - x, _MIN_WIDTH)
            title = f"{subject} {_VERBS.get(span.kind, f'{span.kind} after')} {duration(stop - span.start)}"
            bars.append(Bar(span.kind, x, width, y, 10 if pitch == 14 else max(2, pitch - 1), title))
    bars = _merged(bars) if len(bars) > _MAX_TITLED else bars
    bars.sort(key=lambda bar: _BACK_TO_FRONT.index(bar.kind))
    rounded = [bar._replace(x=round(bar.x, 2), width=round(bar.width, 2)) for bar in bars]
    return Row(node, len(tasks), shown * pitch + (12 if pitch == 14 else 16), rounded, step)


def _lanes(tasks: list[TaskActivity], end: float) -> dict[int, int]:
    """Tasks that overlap get different lanes. Of those that began together, the first to end is on top."""
    extents = [(spans[0][0].start, spans[-1][1], task.id) for task in tasks if (spans := _closed(task, end))]
    lanes, free, taken = {}, list[int](), list[tuple[float, int]]()
    for start, stop, task_id in sorted(extents):
        while taken and taken[0][0] <= start:
            heapq.heappush(free, heapq.heappop(taken)[1])
        lanes[task_id] = lane = heapq.heappop(free) if free else len(taken)
        heapq.heappush(taken, (stop, lane))
    return lanes


def _merged(bars: list[Bar]) -> list[Bar]:
    """Joins the bars of a kind that touch on a line, so that the page's size follows its pixels and not the tasks."""
    lines = defaultdict[tuple[str, float], list[Bar]](list)
    for bar in sorted(bars, key=lambda bar: bar.x):
        line = lines[bar.kind, bar.y]
        if line and bar.x <= line[-1].x + line[-1].width:
            line[-1] = line[-1]._replace(width=max(line[-1].width, bar.x + bar.width - line[-1].x))
        else:
            line.append(bar._replace(title=""))
    return [bar for line in lines.values() for bar in line]

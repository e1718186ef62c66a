"""Finds the chain of tasks that decided how long a run took: python examples/critical_path.py"""

import asyncio
import tempfile
from typing import TypedDict

import networkx

from perdure import START, Graph, Runtime


class Trip(TypedDict, total=False):
    city: str


def taking(seconds: float):
    async def node(state: Trip) -> None:
        await asyncio.sleep(seconds)

    return node


lodging = Graph("lodging", Trip)
lodging.add_node("search", taking(0.3))
lodging.add_node("reserve", taking(0.1))
lodging.add_edge(START, "search")
lodging.add_edge("search", "reserve")

trip = Graph("trip", Trip)
trip.add_node("flights", taking(0.1))
trip.add_node("hotel", lodging)
trip.add_node("itinerary", taking(0.1))
for branch in ("flights", "hotel"):
    trip.add_edge(START, branch)
    trip.add_edge(branch, "itinerary")


def critical_path(tasks: networkx.DiGraph) -> list[str]:
    """networkx weighs edges, so each edge gets the seconds of the task that it leaves."""
    weighted = networkx.DiGraph()
    for task, seconds in tasks.nodes(data="seconds"):
        weighted.add_weighted_edges_from((task, following, seconds) for following in [*tasks[task], "end"])
    return networkx.dag_longest_path(weighted)[:-1]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as workspace, Runtime(workspace) as rt:
        tasks = rt.to_networkx(rt.run(trip, {"city": "Lisbon"}).id)
    for task in critical_path(tasks):
        print(f"{tasks.nodes[task]['node']:<10} {tasks.nodes[task]['seconds']:.1f} s")

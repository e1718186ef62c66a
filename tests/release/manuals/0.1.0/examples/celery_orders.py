"""Drives runs from Celery workers, for a team that has a task queue already. A message may arrive any number of times.

    export CELERY_BROKER_URL=redis://localhost PERDURE_DATABASE=postgresql://localhost/shop
    celery --workdir examples --app celery_orders worker
    celery --workdir examples --app celery_orders call place --args '["A1"]'
    celery --workdir examples --app celery_orders call approve --args '["A1", true]'

Celery delivers a message at least once, and Perdure makes a repeat harmless. `key` finds the run that the first
delivery began, and `wait` takes it over if that worker has died, or else waits for it. The lines of orders.log stand in
for a bank and a warehouse.
"""

import os
from contextlib import suppress
from functools import cache
from typing import Any

from celery import Celery
from pydantic import BaseModel

from perdure import START, AlreadyAnswered, Graph, NotFound, Runtime, StorageError, SyncContext


class Order(BaseModel):
    number: str
    shipped: bool = False


def log(line: str) -> None:
    with open("orders.log", "a") as file:
        print(line, file=file)


def charge(order: Order, ctx: SyncContext) -> None:
    ctx.step("charge", log, f"charged {order.number}")


def ship(order: Order, ctx: SyncContext) -> dict[str, Any]:
    if approved := ctx.ask(f"Ship {order.number}?", bool):
        ctx.step("ship", log, f"shipped {order.number}")
    return {"shipped": approved}


graph = Graph("order", Order)
graph.add_node("charge", charge)
graph.add_node("ship", ship)
graph.add_edge(START, "charge")
graph.add_edge("charge", "ship")

app = Celery("orders")
# Acknowledge a message only when its task has returned, so that one whose worker died is delivered again.
app.conf.update(task_acks_late=True, task_reject_on_worker_lost=True, worker_prefetch_multiplier=1)


@cache
def runtime() -> Runtime:
    """Opened on first use, which is after Celery has forked."""
    return Runtime(".perdure", [graph], database=os.environ["PERDURE_DATABASE"])


@app.task(name="place", autoretry_for=[StorageError], retry_backoff=True, max_retries=None)
def place(number: str) -> str:
    """Returns when the run asks. From then on it holds no worker, for however long the answer takes."""
    run = runtime().submit(graph, {"number": number}, thread=number, key=f"order {number}")
    return runtime().wait(run.id).status


@app.task(name="approve", autoretry_for=[StorageError, NotFound], retry_backoff=True, max_retries=10)
def approve(number: str, approved: bool) -> str:
    if not (runs := runtime().runs(thread=number)):
        raise NotFound(f"Order {number} has not been placed yet.")  # this message overtook that one
    run = runtime().wait(runs[0].id)
    for question in run.questions:
        if question.kind == "ask":  # whether a step that was cut short took effect is for a person to say
            with suppress(AlreadyAnswered):
                runtime().answer(question.id, approved)
    return runtime().wait(run.id).status

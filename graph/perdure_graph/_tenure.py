"""This process's standing as an owner of runs. With a lease, it can be in doubt for a while, or be lost for good."""

import asyncio
from typing import TYPE_CHECKING

from perdure_checkpoint._backend import fenced

if TYPE_CHECKING:
    from ._engine import Engine
    from ._executor import Execution


async def renew(engine: "Engine") -> None:
    """If this process has been taken for dead, give up all that it was executing, and go on as a new owner."""
    backend, owner = engine.backend, engine.owner
    if backend.holds(owner) or await engine.threads.run(backend.is_alive, owner) or owner != engine.owner:
        return
    for execution in engine.active.values():
        if execution:
            execution.lose(fenced(execution.row.id))
    engine.owner = engine.committer.owner = backend.enter()
    backend.leave(owner)


async def assured(execution: "Execution") -> bool:
    """Wait until nobody else can have taken a run over. False if it is stopping instead."""
    engine = execution.engine
    while not execution.stopping:
        if engine.backend.holds(engine.owner):
            return True
        await asyncio.sleep(0.01)
    return False

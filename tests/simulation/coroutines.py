"""The acts that need coroutines, whose timing is drawn anew on each try. `me` is the `Try` that performs one."""

import asyncio

from .programs import STEPS


async def gather(me, act):
    await asyncio.gather(*map(me.perform, act.parts))


async def lock(me, act):
    shared = asyncio.Lock() if act.style.startswith("lock") else asyncio.Semaphore(len(act.parts) - 1)
    turns = []

    async def given(part, guard):
        await _stagger(me)
        async with guard:
            turns.append(part)
            _note_turn(me, f"{act.label} {len(turns)}", part, "locks taken in another order")
            await me.perform(part)

    async def closing_over(part):
        await given(part, shared)

    await asyncio.gather(
        *(given(part, shared) if "argument" in act.style else closing_over(part) for part in act.parts)
    )


async def queue(me, act):
    jobs, errors = asyncio.Queue(), []
    for job in act.acts:
        jobs.put_nowait(job)

    async def worker(number, jobs):
        while True:
            await _stagger(me)
            job = await jobs.get()
            _note_turn(me, job.label, workers.index(asyncio.current_task()), "jobs that went to another worker")
            try:
                me.same(job, await me.step(job, "job"))
            except Exception as error:
                errors.append(error)
            finally:
                jobs.task_done()

    workers = [asyncio.create_task(worker(n if "numbered" in act.style else None, jobs)) for n in range(2)]
    try:
        await jobs.join()
    finally:
        for task in workers:
            task.cancel()
    if errors:
        raise errors[0]


async def race(me, act):
    """Go by the first of several calls, and cancel the rest. With the twist, each is made by a coroutine, and late."""
    world, rivals = me.world, act.acts[:-1]

    async def enter(label):
        await world.dawdle()
        return await _call(me, next(rival for rival in rivals if rival.label == label))

    calls = [enter(rival.label) if act.twist else _call(me, rival) for rival in rivals]
    for rival in rivals:
        if rival.kind not in STEPS and me.begin(rival) and rival.kind == "signal":
            world.unsent.append(me.name(rival.label))
    first, cancelled = await RACES[act.style](calls)
    winner, result = rivals[first[0]], first[1]
    losers = [rivals[place] for place in cancelled]
    if winner.kind == "rival":
        world.require(result.state.log == list(winner.parts * 2), f"{winner.label} got the state {result.state}")
    elif winner.kind not in ("signal", "sleep"):
        me.own(winner, result)
    me.same(winner, result.id if winner.kind == "rival" else result)
    world.counts[f"races won by: {'step' if winner.kind in STEPS else winner.kind}"] += 1
    withdrawn = [me.name(loser.label) for loser in losers if loser.kind == "ask"]
    await me.follow(act, first[0], lambda: world.person.withdrawn.update(withdrawn))
    world.counts["questions that were cancelled"] += len(withdrawn)
    for loser in losers:
        if loser.kind == "signal" and loser.twist:  # it is sent once, so the run never ends if the loser took it
            await me.ctx.wait_for(me.name(loser.label))
            world.counts["signals that outlived a cancelled wait"] += 1


async def deadline(me, act):
    """Give a step a few milliseconds. It may take effect all the same."""
    step = act.acts[0]
    try:
        if act.style == "wait_for":
            receipt = await asyncio.wait_for(me.call(step), act.seconds)
        else:
            async with asyncio.timeout(act.seconds):
                receipt = await me.call(step)
    except TimeoutError:
        me.world.counts["steps given up at a deadline"] += 1
        await me.follow(act, "late")
    else:
        me.same(step, me.own(step, receipt))
        await me.follow(act, "in time")


def _call(me, rival):
    match rival.kind:
        case "rival":
            return me.ctx.run(me.world.rival, {"log": list(rival.parts)})
        case "ask":
            return me.ctx.ask(me.name(rival.label))
        case "signal":
            return me.ctx.wait_for(me.name(rival.label))
        case "sleep":
            return me.ctx.sleep(rival.seconds)
    return me.call(rival)


# Each of these gives the winner's place and result, and the places of those that it cancelled.


async def _by_wait(calls):
    tasks = [asyncio.create_task(call) for call in calls]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        cancelled = _cancel(tasks)
    return next((place, task.result()) for place, task in enumerate(tasks) if task in done), cancelled


async def _by_as_completed(calls):
    tasks = [asyncio.create_task(_placed(place, call)) for place, call in enumerate(calls)]
    try:
        first = await next(asyncio.as_completed(tasks))
    finally:
        cancelled = _cancel(tasks)
    return first, cancelled


async def _by_task_group(calls):
    finished = asyncio.Queue()

    async def report(place, call):
        finished.put_nowait((place, await call))

    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(report(place, call)) for place, call in enumerate(calls)]
            return await finished.get(), _cancel(tasks)
    except ExceptionGroup as errors:  # whose summary would not tell bad luck from a fault
        raise errors.exceptions[0] from None


async def _placed(place, call):
    return place, await call


def _cancel(tasks):
    return [place for place, task in enumerate(tasks) if task.cancel()]


async def _stagger(me):
    await asyncio.sleep(me.world.timeline.lag())


def _note_turn(me, turn, taker, change):
    turns, name = me.world.turns, me.name(turn)
    me.world.counts[change] += turns.get(name, taker) != taker
    turns[name] = taker


ACTS = {act.__name__: act for act in (gather, lock, queue, race, deadline)}
RACES = {"wait": _by_wait, "as_completed": _by_as_completed, "task group": _by_task_group}

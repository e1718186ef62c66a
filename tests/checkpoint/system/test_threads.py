import asyncio
import threading

import pytest

from perdure_checkpoint.system import threads as module
from perdure_checkpoint.system.threads import Threads


def with_threads(body):
    async def main():
        threads = Threads()
        try:
            return await body(threads)
        finally:
            threads.close()

    return asyncio.run(main())


def test_a_quick_call_has_ended_when_an_idle_loop_goes_on(monkeypatch):
    monkeypatch.setattr(module, "_QUICK_SECONDS", 60)

    async def body(threads):
        assert threads.run_while_idle(threading.get_ident).result() != threading.get_ident()
        with pytest.raises(ZeroDivisionError):
            threads.run_while_idle(divmod, 1, 0).result()

    with_threads(body)


def test_a_call_that_needs_the_loop_gets_it():
    async def body(threads):
        loop = asyncio.get_running_loop()

        def through_the_loop(number):
            return asyncio.run_coroutine_threadsafe(asyncio.sleep(0, number), loop).result()

        return [await threads.run_while_idle(through_the_loop, number) for number in range(50)]

    assert with_threads(body) == list(range(50))


def test_calls_in_turn_need_one_thread_even_if_the_system_will_start_no_more(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    async def body(threads):
        first = await threads.run(threading.get_ident)
        monkeypatch.setattr(threading.Thread, "start", refuse)
        in_turn = [await threads.run(threading.get_ident) for _ in range(200)]
        at_once = await asyncio.gather(*(threads.run(threading.get_ident) for _ in range(5)))
        return {first, *in_turn, *at_once}

    assert len(with_threads(body)) == 1

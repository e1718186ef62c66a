import signal
import threading

from tests.support import chain


def test_a_signal_that_reaches_another_thread_is_handled_while_a_call_blocks(rt):
    handled = threading.Event()

    def node(state):
        threading.Event().wait(0.05)  # so that the caller is most likely waiting by now
        signal.pthread_kill(threading.get_ident(), signal.SIGUSR1)
        return {"value": handled.wait(60)}

    before = signal.signal(signal.SIGUSR1, lambda *_: handled.set())
    try:
        assert rt.run(chain(node), {}).state.value
    finally:
        signal.signal(signal.SIGUSR1, before)

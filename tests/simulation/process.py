"""A simulated process: the real Runtime and engine, with their threads and their disk in the hands of the seed."""

import itertools
import random
import tempfile
from collections import deque
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from perdure import AsyncRuntime, Context, StorageError, SyncContext
from perdure.store import Store
from perdure_checkpoint.errors import Fenced
from perdure_checkpoint.journal import committer
from perdure_checkpoint.journal.writer import Journal
from perdure_checkpoint.sqlite.backend import SqliteBackend
from perdure_checkpoint.sqlite.log_guard import LogGuard
from perdure_checkpoint.system.threads import Job
from perdure_graph.calls.tasks import _on_its_thread
from perdure_graph.current import INSIDE_STEP
from perdure_graph.engine import sums
from perdure_graph.engine.engine import Engine
from perdure_graph.engine.loading import contents, warm

from .forms import Client
from .service import key_of
from .timeline import Loop

NO_THREADS = SimpleNamespace(Thread=lambda **_: SimpleNamespace(start=lambda: None))
NO_HISTORY = SimpleNamespace(release_claims=lambda: None, recover=lambda: None, keeping_up=nullcontext)


class Process:
    def __init__(self, world):
        self.world, self.loop = world, Loop(world.timeline)
        self.loop.process = self
        self.tokens = []  # its own, and those of its lingering threads
        self.calls = []  # the keys of the steps that it is in the middle of
        self.disowned = False  # others believe that it is dead
        self.client, self.sent = Client(f"token {len(world.processes)}"), []  # what its tasks share, and change
        backend, catalog = Disk(self), world.catalog
        self.blocking_store = Store._attach(backend.store, catalog.shared_codec, world.timeline.clock, None)
        with self.loop.running(), patch.object(committer, "threading", NO_THREADS):
            engine = Engine(
                backend,
                backend.register_owner(),
                self,
                catalog,
                deps=None,
                deps_for=world.tenants.deps_for,
                make_context=self.context,
                on_live_event=lambda *_: None,
                clock=world.timeline.clock,
                grace=1.0,
                max_crashes=world.deaths.most,
            )
        self.engine = engine
        engine.committer._groups = CommitThread(self.loop, engine.committer._serve)
        engine.committer._own_loop = world.luck.random() < 0.3
        self.rt = AsyncRuntime.__new__(AsyncRuntime)
        self.rt._open = SimpleNamespace(engine=engine, recorder=NO_HISTORY)
        self.rt._backend, self.rt._catalog = backend, catalog

    def run(self, fn, *args):
        """The thread pool."""
        job = Job(fn, *args)
        start = self.loop.start_thread if fn is _on_its_thread else self.loop.in_thread
        start(self.tracked(job.call))
        return job

    def context(self, attempt, blocking):
        return (SyncContext if blocking else Context)(attempt, self.blocking_store)

    def tracked(self, call):
        """If a thread is to call a step's function, that step is under way from now on."""
        if not (step := INSIDE_STEP.get()):
            return call
        self.calls.append(key := key_of(step))

        def tracking():
            call()
            self.calls.remove(key)

        return tracking

    def intents(self):
        """The keys of the steps that it means to start or has started, and has no outcome for."""
        attempts = (
            a for execution in self.engine.ownership.active.values() if execution for a in execution.attempts.values()
        )
        return [attempt.id_for(call) for attempt in attempts for call in attempt.performing]

    def may_yet_call(self, key):
        return not self.loop.dead and (key in self.calls or (self.disowned and key in self.intents()))

    def disown(self):
        """Have every other process take this one for dead."""
        self.disowned = True
        while self.tokens:
            self.world.backend.unregister_owner(self.tokens.pop())

    def kill(self):
        """Nothing of it runs again: no `finally`, no thread, no commit that was on its way."""
        self.loop.dead = True
        self.disown()


class CommitThread:
    """Stands in for the queue that feeds the commit thread, and runs that thread's loop for one group at a time."""

    def __init__(self, loop, serve):
        self._loop, self._serve, self._groups = loop, serve, deque()

    def put(self, group):
        self._groups.append(group)
        self._loop.in_thread(self._serve)

    def get(self):
        return self._groups.popleft() if self._groups else None


class Disk:
    """One process's use of the shared backend. Some of its commits fail, before or after they reach the disk."""

    def __init__(self, process):
        self._process, self._world, self._backend = process, process.world, process.world.backend
        self.store = StoreDisk(process.world)

    def __getattr__(self, name):
        setattr(self, name, method := getattr(self._backend, name))
        return method

    def key_salt(self):
        return ""  # which the database draws at random

    def transact(self, work, **options):
        world = self._world

        def unreliable():
            result = work()
            if world.strikes("commits lost before the disk", world.odds.lost_commit):
                raise StorageError("lost before the disk")
            return result

        result = self._backend.transact(unreliable, **options)
        world.counts["commits"] += 1
        world.on_commit()
        if world.strikes("commits lost after the disk", world.odds.lost_commit):
            raise StorageError("lost after the disk")
        return result

    def extend(self, *args):
        world = self._world
        extended = self._backend.extend(*args)
        if extended:
            world.counts["commits"] += 1
            world.on_commit()
        return extended and not world.strikes("commits lost after the disk", world.odds.lost_commit)

    def start_extending(self, *_):
        """The simulated loop watches no socket, so the same statement is sent by `extend`."""
        return False

    def has_lease(self, token):
        """The worst that a lease allows: a process that was taken for dead goes on as if it were not."""
        return True

    def wait_for_heartbeats(self):
        """Every death here is known at once."""

    def listening(self, _callback):
        """Notifications would come from a real thread. Workers poll too."""
        return nullcontext()

    def register_owner(self):
        token = self._backend.register_owner()
        self._process.tokens.append(token)
        self._world.deaths.owners[token] = self._process
        if self._process.disowned:
            self._process.disown()
        return token

    def unregister_owner(self, token):
        if token in self._process.tokens:
            self._process.tokens.remove(token)
            self._backend.unregister_owner(token)

    def claim(self, run_id, owner, *args):
        claimed = self._backend.claim(run_id, owner, *args)
        if claimed:
            self._world.deaths.note_claim(claimed.run, owner)
        return claimed

    def claim_due(self, owner, now, graphs, skip, *args):
        due = {row.id for row in self._backend.due(now, graphs=graphs, skip=skip)}
        taken = self._backend.claim_due(owner, now, graphs, skip, *args)
        self._world.tenants.check_claim(due, {claimed.run.id for claimed in taken})
        for claimed in taken:
            self._world.deaths.note_claim(claimed.run, owner)
        return taken

    def append(self, owner, batches, now):
        results = self._backend.append(owner, batches, now)
        for batch, result in zip(batches, results, strict=True):
            if isinstance(result, Fenced):
                self._world.counts["fenced commits"] += 1
            elif batch.snapshot:
                self._world.counts["snapshots"] += 1
        return results


class StoreDisk:
    """The same for the key-value store."""

    def __init__(self, world):
        self._world, self._store = world, world.backend.store

    def __getattr__(self, name):
        return getattr(self._store, name)

    def write(self, addresses, change, *args, **options):
        world, odds = self._world, self._world.odds.lost_write

        def unreliable(writer):
            result = change(writer)
            if world.strikes("store writes lost before the disk", odds):
                raise StorageError("the store lost it before the disk")
            return result

        result = self._store.write(addresses, unreliable, *args, **options)
        world.counts["commits"] += 1
        if world.strikes("store writes lost after the disk", odds):
            raise StorageError("the store lost it after the disk")
        return result


@contextmanager
def snapshots_at_random(luck, odds):
    take_batch = Journal._take_batch

    def sometimes_heavy(journal):
        if luck.random() < odds:
            journal._weight = journal._weigh_at = 10**9
        return take_batch(journal)

    with patch.object(Journal, "_take_batch", sometimes_heavy):
        yield


@contextmanager
def shortcuts_at_random(seed):
    """No history is large enough for the shortcuts of long threads and large families, so half take them anyway."""
    with ExitStack() as patches:
        if random.Random(seed).random() < 0.5:
            for module, name, size in [(warm, "_LEAST_BYTES", 0), (contents, "_SHORT", 0), (sums, "_AT_ONCE", 1)]:
                patches.enter_context(patch.object(module, name, size))
        yield


class Owners:
    """Liveness without lock files, and with tokens that are the same each time."""

    def __init__(self):
        self.alive, self.tokens = set(), itertools.count()

    def register(self):
        self.alive.add(token := f"owner {next(self.tokens)}")
        return token

    def unregister(self, token):
        self.alive.discard(token)

    def is_alive(self, token):
        return token in self.alive


def start_afresh(backend):
    """Have SQLite give out the same tokens and versions whatever ran before."""
    if isinstance(backend, SqliteBackend):
        backend._owners = Owners()
        with backend.database.transaction() as con:
            con.execute("UPDATE store_state SET retired_version = 0")


@contextmanager
def sqlite_in_memory():
    """The real backend and its SQL, on tmpfs where there is one.

    One thread does everything, so one connection does, with no file locks. No real process dies, so it need not sync.
    """
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm" if Path("/dev/shm").is_dir() else None) as folder,
        patch.object(LogGuard, "hold", lambda _: None),  # there will be no log, and its locks would prevent that
        closing(SqliteBackend(Path(folder))) as backend,
    ):
        with backend.database.connection() as con:
            con.execute("PRAGMA synchronous=off; PRAGMA locking_mode=exclusive; PRAGMA journal_mode=memory").fetchall()
        backend.database.snapshot = partial(nullcontext, con)
        backend.database.rows = lambda sql, values: con.execute(sql, values).fetchall()
        yield backend

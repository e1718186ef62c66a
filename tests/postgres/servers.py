"""Real servers for tests, each in a folder of its own and reached only by a Unix socket there."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from urllib.parse import quote

USUAL_PLACES = ("usr/lib/postgresql/*/bin", "usr/pgsql-*/bin", "opt/homebrew/opt/postgresql*/bin", "usr/sbin")
PASSWORD = "hunter2-s3cret"  # of the role `guarded`, which alone needs one


class Missing(Exception):
    pass


def find(program):
    usual = [folder for pattern in USUAL_PLACES for folder in sorted(Path("/").glob(pattern), reverse=True)]
    if found := shutil.which(program, path=os.pathsep.join([*os.get_exec_path(), *map(str, usual)])):
        return Path(found).resolve()
    raise Missing(f"{program} is not installed, or not on PATH")


class Server:
    def __init__(self, within=None):
        self.folder, self.process, self.user = Path(tempfile.mkdtemp(prefix="perdure-", dir=within)), None, {}
        if os.geteuid() == 0:  # as whom these servers refuse to run
            shutil.chown(self.folder, "nobody")
            self.user = {"user": "nobody", "extra_groups": []}

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)

    def start(self):
        with open(self.folder / "log", "a") as log:
            self.process = subprocess.Popen(self.command(), stdout=log, stderr=log, cwd=self.folder, **self.user)
        deadline = time.monotonic() + 60
        while not self.is_ready():
            assert self.process.poll() is None and time.monotonic() < deadline, self.log
            time.sleep(0.02)

    def stop(self, how=signal.SIGTERM):
        if self.process:
            self.process.send_signal(how)
            self.process.wait()

    def is_ready(self):
        with socket.socket(socket.AF_UNIX) as client:
            return not client.connect_ex(str(self.socket))

    @property
    def log(self):
        return (self.folder / "log").read_text()

    @property
    def socket(self):
        return self.folder / ".s.PGSQL.5432"

    def url(self, user="perdure", database="postgres", **options):
        query = "".join(f"&{name}={value}" for name, value in options.items())
        return f"postgresql://{user}@/{database}?host={quote(str(self.folder), safe='')}&port=5432{query}"


class Postgres(Server):
    """Without `fsync`, what was committed outlives a crash of the server, but not of the machine."""

    def __init__(self, *, fsync=False):
        try:
            import psycopg  # noqa: F401
        except ImportError:
            raise Missing("psycopg is not installed") from None
        self.programs, self.fsync = find("initdb").parent, fsync
        # A schema for each test comes to thousands of files, which a disk is slow to make and remove.
        in_memory = not fsync and os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free > 2**32
        super().__init__("/dev/shm" if in_memory else None)

    def command(self):
        data = self.folder / "data"
        if not data.exists():
            create = [self.programs / "initdb", "-U", "perdure", "-A", "trust", "-E", "UTF8", "--locale=C", "-N", data]
            subprocess.run(create, check=True, capture_output=True, cwd=self.folder, **self.user)
            rules = "local all guarded scram-sha-256\nlocal all all trust\nlocal replication all trust\n"
            (data / "pg_hba.conf").write_text(rules)
        options = ["-k", self.folder, "-p", "5432", "-h", "", "-c", "max_connections=200"]
        return [self.programs / "postgres", "-D", data, *options, *([] if self.fsync else ["-F"])]

    def stop(self, how=signal.SIGQUIT):
        """By default as in a crash: with no checkpoint, and no goodbye to its clients."""
        super().stop(how)

    def is_ready(self):
        import psycopg

        try:
            return bool(self.sql("SELECT 1"))
        except psycopg.OperationalError:
            return False

    def connect(self, **options):
        import psycopg

        return psycopg.connect(self.url(), **options)

    def sql(self, statement, *values):
        with self.connect(autocommit=True) as connection:
            cursor = connection.execute(statement, values or None)
            return cursor.fetchall() if cursor.description else None


class SharedPostgres(Postgres):
    """The server that most tests share. None stops it or replicates it, and each has a few rows in a new schema."""

    SETTINGS = ("autovacuum=off", "full_page_writes=off", "jit=off", "max_wal_senders=0", "wal_level=minimal")

    def command(self):
        return [*super().command(), *(f"--{setting}" for setting in self.SETTINGS)]


class Standby(Postgres):
    """A replica that every commit of `primary` waits for."""

    def __init__(self, primary):
        super().__init__()
        self.primary = primary

    def __enter__(self):
        clone = [self.programs / "pg_basebackup", "-d", self.primary.url(), "-D", "data", "-RN", "-c", "fast"]
        subprocess.run(clone, check=True, capture_output=True, cwd=self.folder, **self.user)
        self.primary.sql("ALTER SYSTEM SET synchronous_standby_names = '*'")
        self.primary.sql("SELECT pg_reload_conf()")
        return super().__enter__()

    def promote(self):
        self.sql("SELECT pg_promote()")


class Pooler(Server):
    """PgBouncer in transaction mode, with few connections, which it hands out in turn."""

    def __init__(self, postgres, size=3):
        self.program, self.postgres, self.size = find("pgbouncer"), postgres, size
        super().__init__()

    def command(self):
        (self.folder / "pooler.ini").write_text(
            f"[databases]\npostgres = host={self.postgres.folder} port=5432 user=perdure\n"
            f"[pgbouncer]\nunix_socket_dir = {self.folder}\nlisten_port = 5432\nauth_type = any\n"
            f"pool_mode = transaction\ndefault_pool_size = {self.size}\nserver_round_robin = 1\n"
        )
        return [self.program, self.folder / "pooler.ini"]

    def stop(self, how=signal.SIGKILL):
        super().stop(how)


class Redis(Server):
    def __init__(self):
        self.program = find("redis-server")
        super().__init__()

    @property
    def socket(self):
        return self.folder / "redis.sock"

    def command(self):
        return [self.program, "--port", "0", "--unixsocket", self.socket, "--save", ""]

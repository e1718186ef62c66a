"""Writes a kept workspace, on SQLite and on PostgreSQL: `python -m tests.release.keep v2`.

Until a format is released, run it again with --force whenever the format changes. After the release, to write the files
again would be to stop testing that release.
"""

import argparse
import importlib
import io
import lzma
import os
import re
import signal
import socket
import subprocess
import sys
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

import apsw

from perdure_graph.progress.records import FORMAT
from tests.postgres.servers import Postgres

from .gaps import gaps_in_journal, gaps_in_workspace

HERE = Path(__file__).parent
WORKSPACE, DUMP, SCHEMA = "workspace.tar.xz", "postgres.sql.xz", "kept"


class Program:
    """The `program.py` of one folder."""

    def __init__(self, version, checkout):
        self.module, self.checkout = f"tests.release.{version}.program", checkout
        self.deaths = getattr(importlib.import_module(self.module), "DEATHS", ["die_in_a_step"])
        self.is_whole = "_" not in version  # a folder such as v1_concurrent only adds runs to those of its version
        self.is_latest = version == f"v{FORMAT}"

    def call(self, function, *arguments):
        """Each part has a process of its own, so that all which it owned is orphaned afterwards."""
        code = f"import sys; from {self.module} import {function}; {function}(*sys.argv[1:])"
        path = os.pathsep.join(str(self.checkout / each) for each in ("", "checkpoint", "graph", "session", "harness"))
        command = [sys.executable, "-P", "-c", code, *arguments]
        done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, timeout=100)
        if done.returncode != (-signal.SIGKILL if function in self.deaths else 0):
            sys.exit(f"{function} ended with {done.returncode}, and nothing was kept.")


def refuse(gaps):
    if gaps:
        sys.exit(f"The program leaves no {', '.join(sorted(gaps))}. Add runs that do, or give the reason in gaps.py.")


def add_sessions(program, folder):
    program.call("write_sessions", folder)
    index = folder / "sessions" / "sessions.json"
    index.write_text(index.read_text().replace(str(folder), "/workspace"))
    with closing(apsw.Connection(str(folder / "session_db" / "sessions.db"))) as con:
        con.execute("UPDATE sessions SET transcript_path = replace(transcript_path, ?, '/workspace')", (str(folder),))
        con.execute("VACUUM")


def on_sqlite(program, folder):
    program.call("write_runs", folder)
    if program.is_whole:
        add_sessions(program, folder)
    with closing(apsw.Connection(str(folder / "checkpoints.db"))) as con:
        if con.execute("SELECT count(DISTINCT base) FROM snapshots").get < (2 if program.is_whole else 1):
            sys.exit("The program must leave a snapshot of each kind. Give its loop more turns.")
    for death in program.deaths:
        program.call(death, folder)

    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for path in sorted(path for path in folder.rglob("*") if path.is_file() and not path.name.endswith("-shm")):
            member = tarfile.TarInfo(path.relative_to(folder).as_posix())
            member.size = path.stat().st_size
            archive.addfile(member, io.BytesIO(path.read_bytes()))
    if program.is_latest:  # only now, because to open a database is to empty its -wal file
        refuse(gaps_in_workspace(folder))
    return packed.getvalue()


def unpack(version, workspace):
    with tarfile.open(HERE / version / WORKSPACE) as archive:
        for member in archive:
            (workspace / member.name).parent.mkdir(parents=True, exist_ok=True)
            (workspace / member.name).write_bytes(archive.extractfile(member).read())


def on_postgres(program, folder):
    with Postgres() as server:
        program.call("write_runs", folder, server.url(schema=SCHEMA))
        for death in program.deaths:
            server.sql(f"DELETE FROM {SCHEMA}.owners")  # so that it need not wait for the last one's lease
            program.call(death, folder, server.url(schema=SCHEMA))
        # `process` names the machine, and a lease must have run out whatever the date of the test.
        server.sql(f"UPDATE {SCHEMA}.owners SET process = 'perdure', expires = '2000-01-01'")
        if program.is_latest:
            with server.connect(autocommit=True) as connection:
                connection.execute(f"SET search_path = {SCHEMA}")
                refuse(gaps_in_journal(lambda query: connection.execute(query).fetchall()))
        options = ["--schema", SCHEMA, "--rows-per-insert=1000", "--no-owner", "--no-privileges"]
        dump = subprocess.check_output([server.programs / "pg_dump", *options, server.url()])
    # Without psql's own commands, and settings that an older server lacks.
    return re.sub(rb"(?m)^(\\(un)?restrict |SET \w+_timeout ).*\n", b"", dump)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("version", choices=sorted(path.parent.name for path in HERE.glob("*/program.py")))
    parser.add_argument("--force", action="store_true", help="Replace the files. Only before they are released.")
    options = parser.parse_args()
    target = HERE / options.version
    if not options.force and any((target / name).exists() for name in (WORKSPACE, DUMP)):
        sys.exit(f"{options.version} is already kept. Add a folder for a new format, or use --force if unreleased.")
    with tempfile.TemporaryDirectory() as temporary:
        # A failed run stores its traceback, so the code is imported through a link that hides where the checkout is.
        folder, checkout = Path(temporary).resolve() / "data", Path(temporary, "perdure")
        folder.mkdir()
        checkout.symlink_to(HERE.parent.parent)
        program = Program(options.version, checkout)
        files = {WORKSPACE: on_sqlite(program, folder / "a"), DUMP: on_postgres(program, folder / "b")}
    for private in (str(folder), str(HERE.parent.parent), f"@{socket.gethostname()}", f"{socket.gethostname()}:/"):
        if any(private.encode() in data or private.encode().hex().encode() in data for data in files.values()):
            sys.exit(f"The files mention {private}, and were not kept.")
    for name, data in files.items():
        print(f"{name}: {(target / name).write_bytes(lzma.compress(data)):,} bytes")


if __name__ == "__main__":
    main()

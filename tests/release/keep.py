"""Writes a kept workspace, on SQLite and on PostgreSQL: `python -m tests.release.keep v1`.

It is run once, by the release that brings in a format. To write the files again would be to stop testing that release.
"""

import argparse
import io
import lzma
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

from tests.postgres.servers import Postgres

HERE = Path(__file__).parent
WORKSPACE, DUMP, SCHEMA = "workspace.tar.xz", "postgres.sql.xz", "kept"


def call(version, function, *arguments, ending=0):
    """Each part has a process of its own, so that all which it owned is orphaned afterwards."""
    code = f"import sys; from tests.release.{version}.program import {function}; {function}(*sys.argv[1:])"
    done = subprocess.run([sys.executable, "-c", code, *arguments], cwd=HERE.parent.parent)
    if done.returncode != ending:
        sys.exit(f"{function} ended with {done.returncode}, and nothing was kept.")


def add_sessions(version, folder):
    call(version, "write_sessions", folder)
    index = folder / "sessions" / "sessions.json"
    index.write_text(index.read_text().replace(str(folder), "/workspace"))
    with closing(apsw.Connection(str(folder / "session_db" / "sessions.db"))) as con:
        con.execute("UPDATE sessions SET transcript_path = replace(transcript_path, ?, '/workspace')", (str(folder),))
        con.execute("VACUUM")


def on_sqlite(version, folder):
    whole = "_" not in version  # a folder such as v1_concurrent only adds runs to those of its version
    call(version, "write_runs", folder)
    if whole:
        add_sessions(version, folder)
    with closing(apsw.Connection(str(folder / "checkpoints.db"))) as con:
        if con.execute("SELECT count(DISTINCT base) FROM snapshots").get < (2 if whole else 1):
            sys.exit("The program must leave a snapshot of each kind. Give its loop more turns.")
    call(version, "die_in_a_step", folder, ending=-signal.SIGKILL)

    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for path in sorted(path for path in folder.rglob("*") if path.is_file() and not path.name.endswith("-shm")):
            member = tarfile.TarInfo(path.relative_to(folder).as_posix())
            member.size = path.stat().st_size
            archive.addfile(member, io.BytesIO(path.read_bytes()))
    return packed.getvalue()


def on_postgres(version, folder):
    with Postgres() as server:
        call(version, "write_runs", folder, server.url(schema=SCHEMA))
        call(version, "die_in_a_step", folder, server.url(schema=SCHEMA), ending=-signal.SIGKILL)
        # These name the machine, and a lease must have run out whatever the date of the test.
        server.sql(f"UPDATE {SCHEMA}.owners SET process = 'perdure', expires = '2000-01-01'")
        server.sql(f"UPDATE {SCHEMA}.readers SET name = md5(name), at = '2000-01-01'")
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
        folder = Path(temporary).resolve()
        files = {WORKSPACE: on_sqlite(options.version, folder / "a"), DUMP: on_postgres(options.version, folder / "b")}
    for private in (str(folder), str(HERE.parent.parent), f"@{socket.gethostname()}", f"{socket.gethostname()}:/"):
        if any(private.encode() in data or private.encode().hex().encode() in data for data in files.values()):
            sys.exit(f"The files mention {private}, and were not kept.")
    for name, data in files.items():
        print(f"{name}: {(target / name).write_bytes(lzma.compress(data)):,} bytes")


if __name__ == "__main__":
    main()

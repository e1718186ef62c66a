"""This process as an owner of work, and the search for owners that have died."""

import threading
from pathlib import Path

import apsw

from perdure_checkpoint.system import Owners, in_forked_child

# Work belongs to the process and not to a handle, so a token outlives every `History` that used it.
_tokens: dict[Path, str] = {}
_lock = threading.Lock()


def own_token(folder: Path) -> str:
    """This process's token among the owners in `folder`."""
    with _lock:
        if folder not in _tokens or not (folder / _tokens[folder]).exists():
            # A deleted workspace's lock can be seen by nobody, and would only hold a file descriptor.
            _leave([known for known, token in _tokens.items() if not (known / token).exists()])
            _tokens[folder] = Owners(folder).register()
        return _tokens[folder]


def orphans(con: apsw.Connection, folder: Path, table: str, unfinished: str) -> list[str]:
    """The ids of the table's unfinished rows whose owner has died."""
    rows = con.execute(f"SELECT id, owner FROM {table} WHERE {unfinished} AND owner IS NOT NULL ORDER BY +number")
    owned = dict(rows)
    owners = Owners(folder)
    dead = {token for token in set(owned.values()) if not owners.is_alive(token)}
    return [key for key, token in owned.items() if token in dead]


def _leave(folders: list[Path]) -> None:
    for folder in folders:
        Owners(folder).unregister(_tokens.pop(folder))


def _start_afresh_in_child() -> None:
    global _lock
    _lock = threading.Lock()
    _tokens.clear()


in_forked_child(_start_afresh_in_child)

"""All that depends on the operating system: files, locks, `fork()` and threads. Any package may import it."""

from .context import bound
from .faces import awaitable, blocking
from .files import create_private_file, create_private_folder, replace, sync_file, sync_folder
from .folding import fold, fold_with_offsets
from .fork import in_forked_child, no_fork, reset_signals_in_forked_child
from .host import is_another_user, uptime
from .liveness import Owners
from .locks import LOCKS_BELONG_TO_PROCESS, close_lock_file, open_lock_file, share_bytes, try_lock, unshare_bytes
from .loop_local import close_loop_locals, per_loop
from .text import escape_surrogates, is_utf8, repair_surrogates
from .threads import Job, Threads, call_soon, running_loop, settle, shield

__all__ = [
    "LOCKS_BELONG_TO_PROCESS",
    "Job",
    "Owners",
    "Threads",
    "awaitable",
    "blocking",
    "bound",
    "call_soon",
    "close_lock_file",
    "close_loop_locals",
    "create_private_file",
    "create_private_folder",
    "escape_surrogates",
    "fold",
    "fold_with_offsets",
    "in_forked_child",
    "is_another_user",
    "is_utf8",
    "no_fork",
    "open_lock_file",
    "per_loop",
    "repair_surrogates",
    "replace",
    "reset_signals_in_forked_child",
    "running_loop",
    "settle",
    "share_bytes",
    "shield",
    "sync_file",
    "sync_folder",
    "try_lock",
    "unshare_bytes",
    "uptime",
]

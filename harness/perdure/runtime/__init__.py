from .answers import open_question
from .arguments import refuse_url
from .asynchronous import AsyncRuntime
from .blocking import Runtime
from .notices import Notice
from .recorder import Recorder, move_workspace
from .resuming import require_resumable
from .termination import own_handlers
from .time_travel import EDIT, Checkpoint
from .upkeep import Problem

__all__ = [
    "EDIT",
    "AsyncRuntime",
    "Checkpoint",
    "Notice",
    "Problem",
    "Recorder",
    "Runtime",
    "move_workspace",
    "open_question",
    "own_handlers",
    "refuse_url",
    "require_resumable",
]

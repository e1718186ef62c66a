from .answers import open_question
from .arguments import refuse_url
from .asynchronous import AsyncRuntime
from .blocking import Runtime
from .notices import Notice
from .recorder import Recorder, move_workspace
from .termination import own_handlers
from .time_travel import Checkpoint
from .upkeep import Problem

__all__ = [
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
]

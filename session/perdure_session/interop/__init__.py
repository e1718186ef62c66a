"""Import into history and export from it, as file sessions, transcripts, Markdown or a list of messages."""

from .conversation import load_conversation
from .export import export_session, render_markdown
from .importing import ImportSummary, import_path

__all__ = ["ImportSummary", "export_session", "import_path", "load_conversation", "render_markdown"]

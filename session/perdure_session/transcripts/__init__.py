"""Append-only transcripts that record the tools of each turn, in the format of tinyagents."""

from .adoption import adopt_legacy_transcripts
from .format import TOTALS, TRANSCRIPTS_FOLDER, VERSION, AnyRecord, Compaction, Partial, TranscriptMeta
from .reader import Transcript, read_quietly, read_transcript
from .session import TranscriptSession
from .storage import encode_records, split_generation, with_generation

__all__ = [
    "TOTALS",
    "TRANSCRIPTS_FOLDER",
    "VERSION",
    "AnyRecord",
    "Compaction",
    "Partial",
    "Transcript",
    "TranscriptMeta",
    "TranscriptSession",
    "adopt_legacy_transcripts",
    "encode_records",
    "read_quietly",
    "read_transcript",
    "split_generation",
    "with_generation",
]

"""Append-only transcripts that record the tools of each turn, in the format of tinyagents."""

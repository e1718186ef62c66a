"""The graph engine of Perdure. Nothing here is public: import from `perdure`.

Each folder imports only from those above it in this list.

state/       the fields of a state class, and how an update becomes a patch
runs/        a run as its callers see it: `Run`, its questions, its limits
definition/  the graph builder, and a graph made ready to run
progress/    the records, and what they add up to; no I/O
redaction/   keeps secrets out of what is stored
calls/       runs one task, and records or replays its `ctx` calls
functions/   `@workflow` and `@step`
engine/      owns, loads and executes runs
"""

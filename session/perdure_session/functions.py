"""Each operation of `History` as a function that takes the workspace first.

They are written out because a type checker cannot follow names that a loop defines.
"""

from typing import TYPE_CHECKING

from .facade import History
from .facade import as_function as _function

append_run_event = _function(History.append_run_event)
apply_retention = _function(History.apply_retention)
claim_agent_team_task = _function(History.claim_agent_team_task)
complete_agent_team_task = _function(History.complete_agent_team_task)
cost_by = _function(History.cost_by)
fts_snippet_bytes = _function(History.fts_snippet_bytes)
get_agent_run = _function(History.get_agent_run)
get_agent_team = _function(History.get_agent_team)
get_agent_team_member = _function(History.get_agent_team_member)
get_agent_team_task = _function(History.get_agent_team_task)
get_run_telemetry = _function(History.get_run_telemetry)
get_session = _function(History.get_session)
get_session_tree = _function(History.get_session_tree)
get_workflow_run = _function(History.get_workflow_run)
import_session = _function(History.import_session)
interrupt_orphaned_agent_runs = _function(History.interrupt_orphaned_agent_runs)
list_agent_runs = _function(History.list_agent_runs)
list_agent_team_members = _function(History.list_agent_team_members)
list_agent_team_messages = _function(History.list_agent_team_messages)
list_agent_team_tasks = _function(History.list_agent_team_tasks)
list_agent_teams = _function(History.list_agent_teams)
list_children = _function(History.list_children)
list_messages = _function(History.list_messages)
list_recent_run_events = _function(History.list_recent_run_events)
list_sessions = _function(History.list_sessions)
list_tool_calls = _function(History.list_tool_calls)
list_workflow_runs = _function(History.list_workflow_runs)
mark_agent_team_member_idle = _function(History.mark_agent_team_member_idle)
mark_agent_team_member_running = _function(History.mark_agent_team_member_running)
mark_interrupted = _function(History.mark_interrupted)
prune_run_events_before = _function(History.prune_run_events_before)
prune_run_telemetry_before = _function(History.prune_run_telemetry_before)
prune_sessions_before = _function(History.prune_sessions_before)
prune_tool_calls_before = _function(History.prune_tool_calls_before)
record_message = _function(History.record_message)
record_session_end = _function(History.record_session_end)
record_session_start = _function(History.record_session_start)
record_session_totals = _function(History.record_session_totals)
record_tool_call = _function(History.record_tool_call)
recover_orphans = _function(History.recover_orphans)
reindex_fts = _function(History.reindex_fts)
release_agent_team_task = _function(History.release_agent_team_task)
reopen_session = _function(History.reopen_session)
search_sessions = _function(History.search_sessions)
send_agent_team_message = _function(History.send_agent_team_message)
set_fts_snippet_bytes = _function(History.set_fts_snippet_bytes)
shutdown_agent_team_member = _function(History.shutdown_agent_team_member)
transition_agent_run_status = _function(History.transition_agent_run_status)
trim_session_messages = _function(History.trim_session_messages)
upsert_agent_run = _function(History.upsert_agent_run)
upsert_agent_team = _function(History.upsert_agent_team)
upsert_agent_team_member = _function(History.upsert_agent_team_member)
upsert_agent_team_task = _function(History.upsert_agent_team_task)
upsert_run_telemetry = _function(History.upsert_run_telemetry)
upsert_workflow_run = _function(History.upsert_workflow_run)

if not TYPE_CHECKING:
    __all__ = [name for name in dir(History) if name in globals() and not name.startswith("_")]

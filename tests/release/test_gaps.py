"""The latest format's kept workspace has everything that today's code can store."""

import pytest

from perdure_graph.progress.records import FORMAT

from .gaps import gaps_in_workspace
from .keep import unpack


@pytest.mark.sqlite_only
def test_the_latest_kept_workspace_lacks_nothing(workspace):
    unpack(f"v{FORMAT}", workspace)
    assert gaps_in_workspace(workspace) == set(), 'See "Changing a format" in docs/formats.md.'

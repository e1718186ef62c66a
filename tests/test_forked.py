from tests.forked import PRELOADED, Forked


def test_a_child_starts_with_every_preloaded_module(tmp_path):
    """The fork server passes over a module that has been renamed, and the tests would only get slower."""
    child = Forked(f"import sys; print([name for name in {PRELOADED} if name not in sys.modules])", tmp_path)
    assert child.communicate() == ("[]\n", "")

from .sweep import sweep


def test_the_sweep_times_an_operation_at_two_sizes_through_each_interface_that_has_it():
    [(operation, seconds)] = sweep("reruns", only="one more run", rounds=1, shrink=150)
    assert operation.name == "one more run"
    assert {interface: len(times) for interface, times in seconds.items()} == dict.fromkeys(
        ("Runtime", "AsyncRuntime", "CLI", "HTTP"), 2
    )

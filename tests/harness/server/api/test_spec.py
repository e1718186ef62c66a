"""Checks every route against the OpenAPI description. PERDURE_FUZZ=300 makes it a long search."""

import os
from collections import Counter

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.harness.server import shop
from tests.harness.server.support import every_page, serving, start

EXAMPLES = int(os.environ.get("PERDURE_FUZZ", 2))


def real_values(http):
    """Without these, nearly every request would end at 404."""
    runs = [start(http, graph)["id"] for graph in ("order", "approval", "delivery", "division")]
    return {
        "run_id": runs,
        "question_id": [each["id"] for each in every_page(http, "/api/questions")],
        "checkpoint_id": [each["id"] for each in every_page(http, f"/api/runs/{runs[0]}/checkpoints")],
        "task_id": [2],
        "number": [1],
        "graph": ["order", "delivery", "division", "clerk"],
    }


def fuzz(http, operation, mode, known, statuses):
    from schemathesis.specs.openapi.checks import negative_data_rejection, positive_data_acceptance

    # Whether a well-formed input is taken depends on the graph's own types, which the spec cannot say.
    excluded = [positive_data_acceptance]
    if "/store/" in operation.path:  # in a query, the wrong type for a namespace is just another namespace
        excluded.append(negative_data_rejection)

    @given(operation.as_strategy(generation_mode=mode), st.integers(0, 12))
    @settings(
        max_examples=EXAMPLES,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    def check(case, choice):
        for values in (case.path_parameters, case.body) if mode.is_positive and choice < 9 else ():
            for name in known.keys() & values.keys() if isinstance(values, dict) else ():
                values[name] = known[name][choice % len(known[name])]
        if mode.is_positive and case.query and "through_waits" in case.query:
            case.query["through_waits"] = "false"  # or else the stream would rightly never end
        response = case.call_and_validate(str(http.base_url), excluded_checks=excluded)
        statuses[response.status_code] += 1

    check()


@pytest.mark.timeout(120 + 10 * EXAMPLES)
def test_no_request_gets_a_500_or_a_response_outside_the_spec(workspace):
    import schemathesis

    statuses = Counter()
    with serving(workspace, [*shop.graphs, shop.clerk]) as http:
        schema = schemathesis.openapi.from_dict(http.get("/openapi.json").json())
        schema.validate()
        schema.config.update(base_url=str(http.base_url))
        operations = [result.ok() for result in schema.get_all_operations()]
        for operation in sorted(operations, key=lambda each: each.method.lower() != "get"):
            if operation.label.endswith(("/resume", "/answer")) or not statuses:  # cancelling has used them up
                known = real_values(http)
            for mode in schemathesis.GenerationMode:
                if mode.is_positive or operation.query or operation.body:  # an id alone cannot be malformed
                    fuzz(http, operation, mode, known, statuses)
    print(f"{len(operations)} operations, {statuses.total():,} requests: {sorted(statuses.items())}")
    assert {200, 202, 404, 422} <= statuses.keys()

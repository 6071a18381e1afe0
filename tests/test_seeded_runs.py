import json
from pathlib import Path

import pytest
from support.seeded_runs import RUNS

RECORDED = json.loads((Path(__file__).parent / "stored/seeded-runs.json").read_text())


@pytest.mark.parametrize("name", RUNS)
def test_seeded_run_matches_recorded_result(name):
    actual, expected = RUNS[name](), dict(RECORDED[name])
    assert actual.pop("values", []) == pytest.approx(expected.pop("values", []), rel=1e-4)
    assert actual == expected

"""A few of the fault trials. benchmarks/faults.py runs over a hundred."""

import os

import pytest
from fault_trials import FAULTS, fault_trials, passed

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs fork and POSIX signals")


@pytest.fixture(scope="module")
def trials(tmp_path_factory):
    with fault_trials(tmp_path_factory.mktemp("faults")) as prepared:
        assert prepared.count > 10
        yield prepared


@pytest.mark.parametrize("seed", range(21, 21 + len(FAULTS)), ids=FAULTS)
def test_a_broken_run_resumes_to_the_same_store(trials, seed):
    outcome = trials.run(seed)
    assert outcome["struck"] and passed(outcome), outcome

"""The ledger against the peaks that benchmarks/ledger_accuracy.py has traced."""

import runpy
from pathlib import Path
from statistics import fmean

import pytest

from orchestrator.planning.memory.parameters import GIB

TRACES = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / "ledger_cases.py"))["read_traces"]()
UNKNOWN = [case for case in TRACES if case.group == "unknown"]
WITH_ALLOWANCE = [case for case in TRACES if case.group.startswith(("families", "adapters"))]


@pytest.mark.parametrize("group", ["held-out", "reference", "development", "small vocabulary"])
def test_the_peak_is_near_the_traced_one(group):
    cases = [case for case in TRACES if case.group == group]
    errors = [abs(case.predicted_gib()[0] / max(TRACES[case].values()) - 1) for case in cases]
    assert fmean(errors) < 0.03
    assert max(errors) < 0.08


@pytest.mark.parametrize(
    "case", [case for case in TRACES if not case.passes and case not in UNKNOWN + WITH_ALLOWANCE], ids=str
)
def test_every_phase_is_near_its_trace_and_below_what_is_required(case):
    step = case.step()
    peaks = {phase: max(sum(moment.values()) for moment in moments) / GIB for phase, moments in step.phases.items()}
    assert peaks == pytest.approx(TRACES[case], rel=0.08)
    assert case.predicted_gib()[1] > max(TRACES[case].values())


@pytest.mark.parametrize("case", [case for case in TRACES if case.group.startswith("flat")], ids=str)
def test_the_peak_of_flattened_batches_is_within_3_percent_and_never_under(case):
    assert 1 <= case.predicted_gib()[0] / max(TRACES[case].values()) < 1.03


@pytest.mark.parametrize("case", [case for case in TRACES if case.passes], ids=str)
def test_the_peak_of_pairs_whose_sides_go_apart_is_never_under(case):
    # The ledger allows for one pass that has nearly all the tokens, which is more than an even cut needs.
    assert 1 <= case.predicted_gib()[0] / max(TRACES[case].values()) < 1.25


@pytest.mark.parametrize("case", WITH_ALLOWANCE, ids=str)
def test_newer_families_and_adapters_are_never_under_in_any_phase_and_near_at_the_peak(case):
    for phase, moments in case.step().phases.items():
        assert round(max(sum(moment.values()) for moment in moments) / GIB, 3) >= TRACES[case][phase]
    # In a model that is cut to a few layers, an error within one weighs more.
    assert case.predicted_gib()[0] / max(TRACES[case].values()) < (1.1 if case.layers else 1.05)


@pytest.mark.parametrize("case", UNKNOWN, ids=str)
def test_an_unknown_architecture_errs_high(case):
    assert 1 <= case.predicted_gib()[0] / max(TRACES[case].values()) < 2.5

"""Evaluations in the forecast of a run's time and cost."""

import pytest

import orchestrator
from orchestrator.planning.placement.calibration import Measurement
from orchestrator.planning.placement.duration import Forecaster
from orchestrator.planning.placement.options import option_of
from orchestrator.planning.placement.rank import Progress, rank
from orchestrator.planning.placement.speed import generation_seconds
from tests.support.jobs import offer_of, workload_of, write_job, write_rows

QWEN = "Qwen/Qwen2.5-3B"


def held_out(rows=160, **keys):
    keys["evaluation"] = {"samples": 0} | keys.get("evaluation", {})
    return workload_of(QWEN, 100, **keys).but(eval_rows=rows)


def on(workload, steps_done=0):
    (candidate,) = rank(workload, [offer_of("L40S", market="on_demand")], Progress(steps=steps_done)).candidates
    return candidate


def test_evaluations_add_to_the_time_the_cost_and_what_a_deadline_must_leave():
    without, found = on(held_out(0)), on(held_out())
    assert without.evaluating_s == 0
    # Twice ten batches, each of which takes one of a step's passes.
    passes = 2 + found.recomputed_layers / 36
    assert found.evaluating_s == pytest.approx(2 * 10 * found.step_s / passes)
    assert 3600 * (found.hours - without.hours) == pytest.approx(found.evaluating_s)
    assert found.usd_to_finish > without.usd_to_finish
    assert option_of(held_out(), found, 100).work_s == pytest.approx(100 * found.step_s + found.evaluating_s)


@pytest.mark.parametrize(
    ("keys", "steps_done", "evaluations"),
    [
        ({}, 1, 1),
        ({}, 100, 1),
        ({"evaluation": {"every": 25}}, 0, 5),
        ({"evaluation": {"every": 30}}, 0, 5),
        ({"evaluation": {"every": 25}}, 50, 2),
        ({"evaluation": {"every": 25}}, 100, 1),
        ({"evaluation": {"patience": 2}}, 0, 11),
        ({"train": {"args": {"eval_steps": 0.5}}}, 0, 3),
        ({"train": {"args": {"eval_strategy": "epoch"}}}, 0, 3),
    ],
)
def test_only_the_evaluations_that_are_left_count(keys, steps_done, evaluations):
    one_s = on(held_out()).evaluating_s / 2
    assert on(held_out(**keys), steps_done).evaluating_s == pytest.approx(evaluations * one_s)


def test_samples_are_priced_for_the_base_and_the_result_alone_and_with_patience_each_time():
    def samples_s(**keys):
        return on(held_out(evaluation=keys | {"samples": 3})).evaluating_s - on(held_out(evaluation=keys)).evaluating_s

    assert samples_s(every=10) == pytest.approx(samples_s())
    assert samples_s(patience=2) == pytest.approx(samples_s() * 11 / 2)
    assert 0 < samples_s() < 30


def test_max_rows_limits_the_held_out_rows_and_the_regression_set_alike():
    limited = held_out(1000, evaluation={"max_rows": 80}).but(regression_rows=500)
    assert on(limited).evaluating_s == pytest.approx(on(held_out(160)).evaluating_s)


def test_a_jobs_regression_set_is_priced(tmp_path):
    write_rows(tmp_path / "old.jsonl", [{"prompt": "name a colour", "completion": "blue"}])
    path = write_job(tmp_path, "evaluation: {regression: old.jsonl}")
    assert orchestrator.plan(path, ["data.holdout=0"]).candidates[0].evaluating_s > 0
    assert orchestrator.plan(path, ["data.holdout=0", "evaluation=null"]).candidates[0].evaluating_s == 0


@pytest.mark.parametrize("vllm", [False, True])
@pytest.mark.parametrize(("rows", "train_rows", "rounds"), [(1319, 1000, 16), (9, 1000, 2), (0, 0, 16)])
def test_grpo_answers_up_to_128_prompts_a_generation_batch_at_a_time(vllm, rows, train_rows, rounds):
    workload = held_out(rows, method="grpo", grpo={"vllm": vllm}, train={"batch_size": 8}).but(train_rows=train_rows)
    found = on(workload)
    round_s = generation_seconds(workload.job, workload.shape, workload.known_lengths, found, found.fit)
    assert found.evaluating_s == pytest.approx(2 * rounds * round_s)


def test_what_an_attempt_measures_is_not_counted_twice():
    """Its start-up has the first evaluation in it, and its steps have those along the way."""
    workload = held_out(evaluation={"every": 10})
    found = on(held_out())
    prior_s = Forecaster.of(workload).prior_startup_s(workload.shape, found, found.fit, restores=False)
    assert prior_s == pytest.approx(found.startup_s + found.evaluating_s / 2)
    known = {"job": workload.speed_key, "recipe": workload.recipe, "provider": "cloud", "offer": "another"}
    knowing = workload.calibrated_by([Measurement(hardware="1x L40S", step_ratio=2, **known)])
    assert on(knowing).evaluating_s == pytest.approx(2 * found.evaluating_s)

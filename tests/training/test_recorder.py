import pytest

from orchestrator.run.idleness import find_idle_gpu
from orchestrator.store.readings import MOST_POINTS, GpuReading, MachineReading
from orchestrator.store.records import Assignment, utc_now
from orchestrator_training.agent.recorder import Recorder, TokenRate, typical_step_s
from orchestrator_training.agent.sampler import merge_nodes
from tests.support.jobs import job_with
from tests.support.readings import Recording

COMMAND = {"command": "python train.py"}


def finding(recording, job=None, **terms):
    assignment = Assignment(attempt=1, micro_batch=1, precision="bf16", on_cpu=False, **terms)
    return find_idle_gpu(recording.readings, job_with(**job or {}), assignment)


def test_a_month_of_readings_stays_small_and_keeps_its_means_and_peaks():
    recorder, month_s = Recorder(utc_now()), 30 * 86400
    for at_s in range(0, month_s, 3600):
        used_gib = 79.99 if at_s == 86400 else 40.25
        gpus = (GpuReading(percent=90 if at_s < month_s / 2 else 30, used_gib=used_gib, total_gib=80),) * 8
        readings = recorder.add(at_s, MachineReading(gpus=gpus, host_gib=123.45, host_total_gib=999), "training")
        assert len(readings.history.host_gib) <= MOST_POINTS
    history = readings.history
    assert len(readings.model_dump_json()) < 3000
    assert len(history.host_gib) * history.every_s == pytest.approx(month_s, abs=history.every_s)
    assert (history.gpu_percent[0], history.gpu_percent[-1]) == (90, 30)
    assert history.gpu_gib.index(79.99) == 86400 // history.every_s
    assert (readings.gpu_peak_gib, readings.gpu_total_gib) == (79.99, 80)


def test_failed_readings_leave_a_gap_and_a_machine_without_a_gpu_has_host_memory_alone():
    history = Recording().spend(15, 80).spend(20, None).spend(10, 60).readings.history
    assert (history.gpu_percent, history.host_gib) == ((80, 80, None, None, 60), (9,) * 5)
    readings = Recording().train(900).readings
    assert (readings.history.gpu_percent, readings.history.gpu_gib, readings.activity) == ((), (), None)
    assert readings.latest.host_gib == 9


def test_a_cluster_has_all_gpus_and_its_fullest_host():
    first = MachineReading(gpus=(GpuReading(percent=90),), host_gib=40, host_total_gib=100)
    second = MachineReading(gpus=(GpuReading(percent=10),), host_gib=30, host_total_gib=32)
    merged = merge_nodes(first, [None, second])
    assert ([gpu.percent for gpu in merged.gpus], merged.gpu_percent, merged.host_gib) == ([90, None, 10], 50, 30)


def test_tokens_a_second_count_the_time_between_steps():
    rate = TokenRate(is_command=False)
    assert [rate.add(at_s, 2, {"tokens": 1000}) for at_s in (100, 103)] == [500, 400]
    assert [rate.add(103 + step, 1, {"tokens": 50}) for step in range(1, 40)][-1] == 50


def test_a_commands_tokens_a_second_come_from_its_running_total_which_a_resume_carries_on():
    rate = TokenRate(is_command=True)
    logged = [(0, {"tokens": 7}), (10, {"num_tokens": 9000}), (15, {}), (20, {"num_tokens": 9500})]
    assert [rate.add(at_s, 1, metrics) for at_s, metrics in logged] == [None, None, None, 50]


def test_a_fast_commands_steps_that_arrive_in_bunches_give_their_true_rate():
    rate = TokenRate(is_command=True)
    # A step takes 8 ms, and the agent looks every 200 ms.
    rates = [rate.add(step // 25 * 0.2 + step * 1e-6, 0.008, {"num_tokens": 8 * step}) for step in range(1, 6000)]
    assert all(900 < known < 1100 for known in rates if known is not None)
    assert rates[-1] == pytest.approx(1000, rel=0.01)


def test_a_typical_step_has_its_share_of_the_generation_that_opens_a_cycle():
    assert typical_step_s([50, 2, 2, 2, 2], cycle_steps=1) == 2
    assert typical_step_s([90, 2, 2, 2, *[34, 2, 2, 2] * 3, 34], cycle_steps=4) == 10
    assert typical_step_s([34, 2], cycle_steps=4) == 18


@pytest.mark.parametrize(
    ("record", "job", "terms", "cause", "words"),
    [
        (lambda: Recording().train(900, 95, pause=(30, "saving")), {}, {}, "saving", "took 7"),
        (lambda: Recording().train(900, 95, pause=(30, "evaluating")), {}, {}, "evaluating", "evaluation.every"),
        (lambda: Recording().train(900, 95, pause=(30, "training")), {}, {}, "data_loading", "on 1.0 CPU cores"),
        (lambda: Recording().train(900, 95, pause=(30, "training")), COMMAND, {}, "between_steps", "more workers"),
        (lambda: Recording().train(900, 95, step_s=40, rewards_s=30), {}, {}, "rewards", "took 7"),
        (lambda: Recording().train(900, 25), {"method": "grpo"}, {}, "generation", "grpo.vllm"),
        (lambda: Recording(gpu_gib=3).train(900, 25), {}, {}, "small_micro_batch", "Raise train.batch_size"),
        (
            lambda: Recording(gpu_gib=3).train(900, 25),
            {"train": {"micro_batch": 1}},
            {},
            "small_micro_batch",
            "o_batch",
        ),
        (lambda: Recording().train(900, 25), {}, {}, "cpu_bound", "only 25% of the last 15 minutes"),
        (lambda: Recording(cores=0.1).train(900, 25), {}, {}, "waiting", "disk"),
        (lambda: Recording().train(900, 25, 25), {}, {"nodes": 2}, "communication", "each other"),
        (lambda: Recording().train(900, 99, 0), COMMAND, {}, "unused_gpus", "1 of the 2 GPUs"),
        (lambda: Recording(gpu_gib=0.3).spend(1900, 0), COMMAND, {}, "not_on_gpu", "nothing on the GPU"),
        (lambda: Recording(gpu_gib=3).spend(1900, 20), COMMAND, {}, "cpu_bound", "data is loaded"),
        # The step that is under way is no time between steps.
        (lambda: Recording().train(800, 25, step_s=400).spend(395, 25), {"method": "grpo"}, {}, "generation", "token"),
    ],
)
def test_an_idle_gpu_is_found_with_its_likely_cause(record, job, terms, cause, words):
    found = finding(record(), job, **terms)
    assert found.cause == cause
    assert words in found.text


@pytest.mark.parametrize(
    "record",
    [
        pytest.param(lambda: Recording().train(1300, 60), id="busy"),
        pytest.param(lambda: Recording().spend(1500, 0, phase="downloading").train(700, 90), id="start-up"),
        pytest.param(lambda: Recording().spend(1900, 0, phase="evaluating"), id="the base's evaluation"),
        pytest.param(lambda: Recording().spend(1700, 0), id="a command's own start-up"),
        pytest.param(lambda: Recording().spend(1900, 0).train(20, 90), id="which its first step ends"),
        pytest.param(lambda: Recording().train(500, 5), id="too soon to say"),
        pytest.param(lambda: Recording().train(900, 90).spend(480, 0, phase="saving"), id="one long save"),
        pytest.param(lambda: Recording().train(900, 5).train(700, 90), id="recovered"),
        pytest.param(lambda: Recording().train(700, 90, is_last=True).spend(1300, 0), id="after the last step"),
        pytest.param(
            lambda: Recording().train(700, 90).spend(10, 0, phase="saving").spend(1300, 20, phase="evaluating"),
            id="the benchmarks after an early stop",
        ),
        pytest.param(lambda: Recording(gpu_gib=0.3).train(900, 0), id="our trainer, on a GPU that is not the one read"),
        pytest.param(lambda: Recording().train(300, 0).train(600, None), id="readings that mostly fail"),
        pytest.param(lambda: Recording().train(900, 5, None), id="a node that is not heard"),
        pytest.param(lambda: Recording().train(900), id="no GPU"),
    ],
)
def test_nothing_is_said_without_good_reason(record):
    assert finding(record()) is None

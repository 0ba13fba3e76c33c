import pytest

from orchestrator.store.records import Control
from tests.support.agent_rig import ENDLESS
from tests.support.processes import until
from tests.support.readings import give_nvidia_smi, gpu_line
from tests.support.training import Bench

pytestmark = pytest.mark.slow


def with_gpus(folder, script, devices="0"):
    return give_nvidia_smi(folder, script) | {"CUDA_VISIBLE_DEVICES": devices, "SAMPLE_EVERY_S": "0.2"}


def readings_of(rig):
    heartbeat = rig.run.heartbeat(1)
    return heartbeat and heartbeat.readings


def test_a_command_is_measured_on_the_gpus_of_all_nodes_and_no_new_key_is_written(rig, tmp_path):
    first = with_gpus(tmp_path / "first", f"echo '{gpu_line(0, 1, 99)}\n{gpu_line(1, 90, 4096)}'", devices="1")
    rig.start(0, first, job={"command": "sleep 600"}, on_cpu=False, nodes=2)
    rig.boot(with_gpus(tmp_path / "second", f"echo '{gpu_line(0, 30, 8192)}'") | {"NODE": "1"})
    until(lambda: (readings := readings_of(rig)) and readings.latest.gpu_percent == 60)
    rig.run.announce(Control(current=rig.assignment, cancel=True))
    rig.agents[0].wait(120)
    readings = rig.finish().heartbeat.readings
    assert [(gpu.percent, gpu.used_gib) for gpu in readings.latest.gpus] == [(90, 4), (30, 8)]
    assert readings.gpu_peak_gib == max(readings.history.gpu_gib) == 8
    assert 0 < readings.latest.host_gib < readings.latest.host_total_gib
    assert {key.split("/")[2] for key in rig.store.list("attempts/")} <= {
        "heartbeat.json",
        "outcome.json",
        "nodes",
        "logs",
    }


def test_training_goes_on_and_the_host_is_measured_while_nvidia_smi_hangs(rig, tmp_path):
    rig.start(ENDLESS, with_gpus(tmp_path, "sleep 600") | {"QUERY_TIMEOUT_S": "0.3"}, on_cpu=False, every="50 steps")
    until(lambda: (readings := readings_of(rig)) and readings.activity)
    rig.run.announce(Control(current=rig.assignment, cancel=True))
    outcome = rig.finish()
    heartbeat = outcome.heartbeat
    assert (outcome.reason, heartbeat.saved_step) == ("cancelled", heartbeat.step)
    assert (heartbeat.readings.history.gpu_percent, heartbeat.readings.latest.host_gib > 0) == ((), True)
    assert 0 < heartbeat.tokens_per_second <= 1.5 * (100 + heartbeat.step) / 0.02


def test_the_agent_ends_without_waiting_for_a_query(rig, tmp_path):
    rig.start(3, with_gpus(tmp_path, "sleep 600") | {"QUERY_TIMEOUT_S": "600"}, on_cpu=False)
    assert rig.finish().reason == "succeeded"


def test_what_nvidia_smi_reads_is_not_taken_for_the_progress_of_a_command_that_hangs(rig, tmp_path):
    reads_a_lot = f"head -c 5000000 /dev/zero >/dev/null; echo '{gpu_line(0, 0, 1)}'"
    job = {"command": "sleep 600", "limits": {"stall": "3s"}}
    rig.start(0, with_gpus(tmp_path, reads_a_lot), job=job, on_cpu=False)
    assert rig.finish().reason == "hung"


def test_a_step_says_how_long_its_rewards_took(tmp_path, tiny_model):
    (tmp_path / "slow.py").write_text(
        "import time\ndef slow(completions, **_):\n    time.sleep(0.1)\n    return list(range(len(completions)))\n"
    )
    attempt = Bench(tmp_path, tiny_model, "grpo", None, "train.steps=2", "grpo.rewards=slow.py:slow").train()
    assert [0.1 <= event.rewards_s < event.seconds for event in attempt.of_kind("stepped")] == [True, True]
    assert "rewards/slow/mean" in attempt.of_kind("stepped")[0].metrics

import subprocess
import sys

import psutil
import pytest

from orchestrator.store.readings import GpuReading
from orchestrator_training.agent import gauges
from orchestrator_training.agent.gauges import GpuGauge, parse_gpus, read_host_memory
from tests.support.processes import until
from tests.support.readings import give_nvidia_smi, gpu_line

MIB = 2**20
UNKNOWN = GpuReading()
THREE = "\n".join(gpu_line(index, 10 * index, 1024 * index) for index in range(3))


def gpu(index):
    return GpuReading(percent=10 * index, used_gib=index, total_gib=24)


@pytest.mark.parametrize(
    ("devices", "expected"),
    [
        ("0", [gpu(0)]),
        ("2, 1", [gpu(2), gpu(1)]),
        ("GPU-2a1b", [gpu(2)]),
        ("1,7", [gpu(1), UNKNOWN]),
        ("MIG-5c89852c-d268-5c3f-9b9b-0d3b0c3a1a00", [UNKNOWN]),
        ("", []),
    ],
)
def test_only_the_attempts_own_gpus_are_read(devices, expected):
    assert list(parse_gpus(THREE, devices)) == expected


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (gpu_line(0, "[N/A]", "[Insufficient Permissions]", "[Insufficient Permissions]", "Enabled"), UNKNOWN),
        (gpu_line(0, "[N/A]", 36537, 81920, "Enabled"), UNKNOWN),
        (gpu_line(0, "[Not Supported]", 2048, mig="Disabled"), GpuReading(used_gib=2, total_gib=24)),
        (gpu_line(0, 97, "[N/A]", "[N/A]"), GpuReading(percent=97)),
        (f"Unable to determine the device handle for GPU 0000:3B:00.0: Unknown Error\n{THREE}", gpu(0)),
        ("NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.", UNKNOWN),
    ],
)
def test_what_the_driver_does_not_tell_is_unknown_and_not_zero(output, expected):
    assert parse_gpus(output, "0") == (expected,)


def test_a_missing_program_gives_unknown_gpus_and_a_failing_one_what_it_has(tmp_path):
    assert GpuGauge("0", {"PATH": str(tmp_path)}).read() == (UNKNOWN,)
    assert GpuGauge("1", give_nvidia_smi(tmp_path, f"echo '{THREE}'; exit 15")).read() == (gpu(1),)


def test_a_query_that_hangs_is_ended_and_the_next_waits_a_while(tmp_path, monkeypatch):
    monkeypatch.setattr(gauges, "QUERY_TIMEOUT_S", 0.2)
    gauge = GpuGauge("1", give_nvidia_smi(tmp_path, "sleep 600"))
    assert gauge.read() == (UNKNOWN,)
    hung = gauge.process
    until(lambda: hung.poll() is not None)
    give_nvidia_smi(tmp_path, f"echo '{THREE}'")
    assert (gauge.read(), gauge.process) == ((UNKNOWN,), hung)


def test_queries_do_not_pile_up_behind_one_that_cannot_be_killed(tmp_path, monkeypatch):
    monkeypatch.setattr(gauges, "QUERY_TIMEOUT_S", 0.2)
    monkeypatch.setattr(gauges, "PAUSE_AFTER_TIMEOUT_S", 0)
    gauge = GpuGauge("1", give_nvidia_smi(tmp_path, "exec sleep 600"))
    monkeypatch.setattr(gauge, "kill", lambda: None)
    gauge.read()
    stuck = gauge.process
    try:
        assert (gauge.read(), gauge.process) == ((UNKNOWN,), stuck)
    finally:
        stuck.kill()
        stuck.wait()
    monkeypatch.setattr(gauges, "QUERY_TIMEOUT_S", 60)
    give_nvidia_smi(tmp_path, f"echo '{THREE}'")
    assert gauge.read() == (gpu(1),)


def version_2(folder, limit, current=90 * MIB):
    stat = f"anon 1\nactive_file {10 * MIB}\ninactive_file {20 * MIB}\n"
    return {f"{folder}memory.max": limit, f"{folder}memory.current": current, f"{folder}memory.stat": stat}


def version_1(limit):
    stat = f"inactive_file 1\ntotal_active_file {10 * MIB}\ntotal_inactive_file {20 * MIB}\n"
    return {"memory/memory.limit_in_bytes": limit, "memory/memory.usage_in_bytes": 90 * MIB, "memory/memory.stat": stat}


def host_memory_with(folder, membership, files):
    for name, text in {**files, "membership": membership}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n".replace("\n\n", "\n"))
    return read_host_memory(folder, folder / "membership")


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", version_2("", 100 * MIB)),
        ("0::/job/step", version_2("job/", 100 * MIB) | version_2("job/step/", "max", 40 * MIB)),
        ("0::/job/step", version_2("job/", 200 * MIB, 95 * MIB) | version_2("job/step/", 100 * MIB)),
        ("5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n0::/", version_1(100 * MIB)),
    ],
)
def test_host_memory_is_that_of_the_tightest_cgroup_without_its_cache(tmp_path, membership, files):
    assert host_memory_with(tmp_path, membership, files) == (60 * MIB, 100 * MIB)


@pytest.mark.parametrize("files", [{}, version_2("", "max"), version_1(9223372036854771712)])
def test_without_a_limit_host_memory_is_the_computers(tmp_path, files):
    used, total = host_memory_with(tmp_path, "0::/", files)
    assert 60 * MIB < used < total == psutil.virtual_memory().total


def test_the_cpu_time_of_a_child_is_counted_once():
    gauge = gauges.CpuGauge()
    gauge.read()
    spin = "import time\nwhile time.process_time() < 0.3: pass\nprint(flush=True)\ninput()"
    with subprocess.Popen([sys.executable, "-c", spin], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        first, second = gauge.read(), gauge.read()
        child.communicate(b"\n")
    assert second < 0.25 < first

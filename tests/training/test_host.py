"""What is checked before a machine is trusted, and how an ending is told from another."""

import json
import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from orchestrator.store.records import Assignment, EndReason, Task
from orchestrator_training.agent import host
from orchestrator_training.agent.exits import explain_exit
from orchestrator_training.channel import Ended
from tests.support.jobs import job_with

NOTICE = Ended(reason=EndReason.PREEMPTED, evidence="notice")
ERROR = Ended(reason=EndReason.USER_ERROR, evidence="DataLoader worker is killed by signal: Killed")


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("echo 400, 14600", None),
        ("echo 3000, 12000", None),
        ("echo 9000, 6000", "another process holds 8.8 GiB"),
        ("echo NVIDIA-SMI has failed; exit 9", "driver does not work: NVIDIA-SMI has failed"),
    ],
)
def test_the_driver_and_the_free_memory_are_checked(tmp_path, script, said):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assignment = Assignment(attempt=1, micro_batch=1, precision="fp16", on_cpu=False, required_gib=10)
    fault = host.find_gpu_fault(assignment, {"PATH": f"{tmp_path}{os.pathsep}{os.defpath}"})
    assert fault is None if said is None else said in fault


def test_a_kernel_that_cannot_run_is_the_hosts_fault():
    from orchestrator_training.trainer.device import check_kernel
    from orchestrator_training.trainer.errors import BadHost

    check_kernel("cpu")
    with pytest.raises(BadHost, match="can't run a kernel"):
        check_kernel("meta")


@pytest.mark.parametrize(
    ("pause_s", "model_bytes", "is_slow"),
    [(0.05, 15e9, True), (0.05, 1e3, False), (None, 15e9, False)],
    ids=["crawling", "small model", "error"],
)
def test_a_network_that_crawls_is_found_by_the_start_of_the_download(monkeypatch, pause_s, model_bytes, is_slow):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if pause_s else 403)
            self.end_headers()
            if self.path.startswith("/api/"):
                files = [{"rfilename": "model.safetensors", "size": int(model_bytes)}]
                self.wfile.write(json.dumps({"id": "acme/model", "siblings": files}).encode())
                return
            for _ in range(4):
                self.wfile.write(bytes(10_000))
                time.sleep(pause_s)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", url)
        monkeypatch.setattr(
            "huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        task = Task(run_id="r", job=job_with(), model="acme/model", revision="c0ffee", total_steps=1, fingerprint="job")
        assert ("MB/s" in (host.find_network_fault(task) or "")) == is_slow
        server.shutdown()


@pytest.mark.parametrize(
    ("status", "facts", "reason"),
    [
        (-9, {"oom_killed": True}, "host_out_of_memory"),
        (1, {"said": ERROR, "oom_killed": True}, "host_out_of_memory"),
        (1, {"last_lines": "Traceback\nMemoryError"}, "host_out_of_memory"),
        (1, {"last_lines": "ValueError", "oom_killed": True}, "user_error"),
        (-9, {}, "host_fault"),
        (1, {"last_lines": "CUDA error: uncorrectable ECC error encountered"}, "host_fault"),
        (1, {"last_lines": "torch.OutOfMemoryError: CUDA out of memory."}, "cuda_out_of_memory"),
        (1, {"said": ERROR}, "user_error"),
        (1, {"said": ERROR, "stop": NOTICE}, "preempted"),
        (0, {"said": Ended(reason=EndReason.SUCCEEDED), "stop": NOTICE}, "succeeded"),
    ],
)
def test_each_ending_gets_its_own_reason(status, facts, reason):
    calm = {"said": None, "stop": None, "last_lines": "", "oom_killed": False}
    assert explain_exit("the trainer", status, **calm | facts).reason == reason


def test_kills_for_memory_are_counted_by_the_nearest_counter(tmp_path, monkeypatch):
    (tmp_path / "events").write_text("oom 7\noom_kill 3\noom_group_kill 0\n")
    monkeypatch.setattr(host, "OOM_COUNTERS", (tmp_path / "absent", tmp_path / "events"))
    assert host.count_oom_kills() == 3


@pytest.mark.parametrize(
    ("files", "cpus"),
    [
        ({"cpu.max": "850000 100000"}, 8),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_threads_follow_the_containers_share_of_the_cores(tmp_path, monkeypatch, files, cpus):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert host.count_usable_cpus(tmp_path) == cpus

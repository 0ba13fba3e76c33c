"""From a bare rented machine to one that can train: the driver, the compiler, the packages and the model."""

import hashlib
import json
import shutil
import sys
import threading
from pathlib import Path
from urllib.parse import unquote

import pytest
from werkzeug import Request, Response
from werkzeug.serving import make_server

from orchestrator.store.folder import FolderStore
from orchestrator.store.records import Assignment, Control, EndReason, Task
from orchestrator.store.run_store import split_key
from orchestrator_training.agent import packages, preparation
from orchestrator_training.agent.processes import AttemptStopped, CommandRunner
from orchestrator_training.agent.reporter import Reporter
from orchestrator_training.agent.traffic import MeteredStore, TrafficMeter
from orchestrator_training.channel import AttemptSpec
from tests.support.jobs import job_with
from tests.support.processes import until

COMMIT = "c0ffee" * 6 + "abcd"
SHARDS = {"model-1.safetensors": b"first", "model-2.safetensors": b"second"}
INDEX = json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))}).encode()
FILES = {**SHARDS, "model.safetensors.index.json": INDEX, "consolidated.safetensors": b"x", "pytorch_model.bin": b"x"}


class ModelHub:
    """Serves one model's files on loopback. It sends the weights only while `is_open` is set."""

    def __init__(self):
        self.sent, self.is_open = [], threading.Event()
        self.is_open.set()
        self.server = make_server("127.0.0.1", 0, Request.application(self.answer), threaded=True)
        threading.Thread(target=self.server.serve_forever, args=(0.02,), daemon=True).start()

    def answer(self, request):
        if "/acme/model" not in request.path:
            return Response(status=404, headers={"X-Error-Code": "RepoNotFound"})
        if "/tree/" in request.path:
            listed = [{"type": "file", "path": name, "size": len(FILES[name]), "oid": etag(name)} for name in FILES]
            return Response(json.dumps(listed))
        if request.path.startswith("/api/"):
            return Response(json.dumps({"id": "acme/model", "sha": COMMIT}))
        name = unquote(request.path.rpartition("/")[2])
        if request.method == "GET" and name in SHARDS:
            self.is_open.wait()
        if request.method == "GET":
            self.sent.append(name)
        return Response(FILES[name], headers={"X-Repo-Commit": COMMIT, "ETag": etag(name)})


def etag(name):
    return hashlib.sha1(b"blob %d\0" % len(FILES[name]) + FILES[name]).hexdigest()


class Machine:
    """Its PATH holds only the programs that a test gives it, so nothing is really installed."""

    def __init__(self, folder, hub):
        self.folder, self.hub, self.reporter = folder, hub, None
        (folder / "bin").mkdir()
        self.give("gcc", "exit 0")

    def give(self, name, script):
        path = self.folder / "bin" / name
        path.write_text(f'#!/bin/sh\necho "$*" >> {self.folder}/{name}.log\n{script}\n')
        path.chmod(0o755)

    def calls(self, name):
        path = self.folder / f"{name}.log"
        return path.read_text() if path.exists() else ""

    def driver(self, version, capability="8.9"):
        self.give("nvidia-smi", f'case "$*" in *driver_v*) echo {version};; *compute_cap*) echo {capability};; esac')

    def prepare(self, job=None, *, rented=True, model="acme/model", model_type="", **terms):
        store = MeteredStore(FolderStore(self.folder / "store"))
        store.create()
        store.put_many({split_key("train"): b"", split_key("eval"): b""})
        assignment = Assignment(attempt=1, micro_batch=1, precision="fp16", checks_speed=False, on_cpu=False)
        assignment = assignment.but(**terms)
        task = Task(run_id="r", job=job_with(**job or {}), model=model, revision=COMMIT, total_steps=1, fingerprint="f")
        spec = AttemptSpec(task=task.but(model_type=model_type), assignment=assignment, folder=self.folder / "work")
        self.reporter = Reporter(store, TrafficMeter(store, 1), assignment, Control(current=assignment), str)
        try:
            commands = CommandRunner(self.reporter.log, lambda: None)
            return preparation.prepare(store, spec, self.reporter, commands, rented=rented)
        finally:
            self.reporter.close()

    def fault(self, *arguments, **options):
        with pytest.raises(AttemptStopped) as stop:
            self.prepare(*arguments, **options)
        assert stop.value.ended.reason is EndReason.HOST_FAULT
        return stop.value.ended.evidence


@pytest.fixture
def machine(tmp_path, monkeypatch):
    hub = ModelHub()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server.port}")
    for name in ("HF_HUB_OFFLINE", "CC"):
        monkeypatch.delenv(name, raising=False)
    made = Machine(tmp_path, hub)
    made.give("uv", "exit 0")
    yield made
    hub.is_open.set()
    hub.server.shutdown()


@pytest.fixture
def without_gpu_check(monkeypatch):
    monkeypatch.setattr(preparation, "_try_the_gpu", lambda *_: None)


def test_the_weights_and_no_second_copy_of_them_come_while_the_packages_install(machine, monkeypatch):
    def install(*_, **__):
        until(lambda: set(SHARDS) <= set(machine.hub.sent))
        return [sys.executable]

    monkeypatch.setattr(preparation, "training_pythons", install)
    machine.prepare(on_cpu=True)
    cached = {path.name: path.read_bytes() for path in machine.folder.glob(f"hub/hub/*/snapshots/{COMMIT}/*")}
    assert cached == {**SHARDS, "model.safetensors.index.json": INDEX}
    assert "Downloaded 0.00 GiB of weights" in machine.reporter.tail()
    assert list(machine.reporter.heartbeat.startup_s)[:3] == ["starting", "installing", "downloading"]


def test_a_download_that_fails_is_left_to_the_trainer(machine):
    assert machine.prepare(on_cpu=True, model="acme/gated").python == sys.executable
    assert "left for the trainer to download" in machine.reporter.tail()


def test_a_job_that_loads_other_files_downloads_none_ahead(machine):
    machine.prepare({"train": {"args": {"model_init_kwargs": {"variant": "fp16"}}}}, on_cpu=True)
    assert machine.hub.sent == []


def test_a_gpu_that_does_not_work_is_found_before_the_download_is_over(machine):
    machine.hub.is_open.clear()
    assert "can't use this machine's GPU" in machine.fault()
    assert not set(SHARDS) & set(machine.hub.sent)


def test_a_missing_compiler_is_installed_before_anything_is_downloaded(machine, without_gpu_check):
    gcc = machine.folder / "bin" / "gcc"
    gcc.rename(machine.folder / "gcc")
    machine.give("sudo", 'shift; exec "$@"')
    machine.give("apt-get", f'case "$*" in *install*) /bin/cp {machine.folder}/gcc {gcc};; esac')
    machine.prepare()
    assert "install -y --no-install-recommends gcc libc6-dev" in machine.calls("apt-get")
    assert set(SHARDS) <= set(machine.hub.sent)


@pytest.mark.parametrize("rented", [True, False])
def test_a_compiler_that_cannot_be_had_is_the_hosts_fault_and_your_own_computer_is_left_alone(machine, rented):
    (machine.folder / "bin" / "gcc").unlink()
    machine.give("sudo", 'shift; exec "$@"')
    machine.give("apt-get", "exit 100")
    assert "no C compiler" in machine.fault(rented=rented)
    assert (machine.hub.sent, bool(machine.calls("apt-get"))) == ([], rented)


def test_a_compiler_from_the_jobs_setup_serves(machine):
    gcc = machine.folder / "bin" / "gcc"
    gcc.rename(machine.folder / "gcc")
    machine.prepare({"setup": f"/bin/cp {machine.folder}/gcc {gcc}"})
    assert "Python.h" in (machine.folder / "work" / "probe.c").read_text()
    assert "-shared" in machine.calls("gcc")


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_missing_headers_are_found_by_the_real_compiler(tmp_path, monkeypatch):
    monkeypatch.setattr("sysconfig.get_path", lambda *_: str(tmp_path))
    environment = {"PATH": str(Path(shutil.which("gcc")).parent)}
    assert "Python.h: No such file" in preparation.find_compiler_fault(tmp_path, environment)
    (tmp_path / "Python.h").touch()
    assert preparation.find_compiler_fault(tmp_path, environment) is None


@pytest.mark.parametrize(
    ("version", "capability", "vllm", "said"),
    [
        ("570.86.15", "8.9", True, "is 570, and vLLM needs 580"),
        ("570.86.15", "12.0", False, "needs 580 or newer on this GPU"),
        ("470.57", "7.5", False, "needs 525"),
    ],
)
def test_a_driver_that_no_build_runs_on_is_found_before_anything_is_installed(machine, version, capability, vllm, said):
    machine.driver(version, capability)
    assert said in machine.fault({"method": "grpo", "grpo": {"rewards": ["json"], "vllm": vllm}}, vllm=vllm)
    assert (machine.calls("uv"), machine.hub.sent) == ("", [])


@pytest.mark.parametrize(("version", "reason"), [("570.86", EndReason.NEVER_STARTED), ("470.57", EndReason.HOST_FAULT)])
def test_a_driver_that_is_too_old_only_for_a_chosen_vllm_is_not_blamed_on_the_host(machine, version, reason):
    machine.driver(version)
    with pytest.raises(AttemptStopped) as stop:
        machine.prepare({"method": "grpo", "grpo": {"rewards": ["json"]}}, vllm=True)
    assert (stop.value.ended.reason, machine.calls("uv")) == (reason, "")


@pytest.mark.parametrize(
    ("version", "build", "is_replaced"), [("570.86", "", True), ("570.86", "+cu126", False), ("580.65", "", False)]
)
def test_a_prebuilt_image_gets_another_torch_only_on_a_driver_that_is_too_old_for_its_own(
    machine, monkeypatch, without_gpu_check, version, build, is_replaced
):
    machine.driver(version)
    machine.give("uv", 'if [ "$1" = venv ]; then /bin/mkdir "$6"; fi')
    monkeypatch.setattr(packages, "unmet", lambda pins: [])
    monkeypatch.setattr(packages.metadata, "version", lambda name: f"2.13.0{build}")
    prepared = machine.prepare()
    assert (prepared.python != sys.executable, "--torch-backend cu126" in machine.calls("uv")) == (is_replaced,) * 2


def test_vllm_compiles_no_sampler_unless_the_job_asks(machine):
    name = "VLLM_USE_FLASHINFER_SAMPLER"
    assert machine.prepare(on_cpu=True, rented=False).environment[name] == "0"
    assert machine.prepare({"env": {name: "1"}}, on_cpu=True, rented=False).environment[name] == "1"


@pytest.mark.parametrize(
    ("model_type", "terms", "installed"),
    [
        ("qwen3_5", {"precision": "bf16"}, {"einops", "fla-core"}),
        ("qwen3_5", {"precision": "fp16"}, set()),
        ("qwen3_5", {"precision": "bf16", "engine": "unsloth"}, set()),
        ("gemma3n", {}, {"timm", "torchvision"}),
        ("gemma3n", {"engine": "unsloth"}, {"timm"}),
        ("llama", {"precision": "bf16"}, set()),
    ],
)
def test_a_familys_own_packages_are_installed_for_it_alone(
    machine, monkeypatch, without_gpu_check, model_type, terms, installed
):
    monkeypatch.setenv("ORCHESTRATE_UNSLOTH_PYTHON", sys.executable)
    prepared = machine.prepare(model_type=model_type, **terms)
    pins = machine.calls("uv").partition("--no-deps")[2].split()
    assert {pin.partition("==")[0] for pin in pins} == installed
    assert (prepared.python != sys.executable) == bool(installed)

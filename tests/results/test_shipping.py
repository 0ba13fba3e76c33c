"""`export gguf` and `serve`, as far as they go without a real model. A script stands in for each server."""

import json
import os
import shutil
import socket
import sys
from types import SimpleNamespace

import pytest

import orchestrator
from orchestrator.results.delivery import store_gguf
from orchestrator.results.serving import API_KEY
from orchestrator.store.opening import open_store
from tests.support.command import run, run_json
from tests.support.jobs import mistakes_of

RECORDER = f"""#!{sys.executable}
import json, os, sys
json.dump({{"words": sys.argv[1:], "variables": dict(os.environ)}}, open(sys.argv[0] + ".json", "w"))
sys.exit(int(os.environ.get("STATUS", 0)))
"""


@pytest.fixture
def programs(tmp_path, monkeypatch):
    folder = tmp_path / "bin"
    folder.mkdir()
    for name in ("llama-server", "vllm"):
        (folder / name).write_text(RECORDER)
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
    return folder


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture
def finished(office, tmp_path):
    """A run whose machine has stored a GGUF file."""
    settings = {"output.gguf": "q8_0", "train.args.chat_template_kwargs": {"enable_thinking": False}}
    launched = orchestrator.launch(office.job, settings | {"method": "grpo", "grpo.rewards": "exact_match"})
    office.pass_time(hours=3)
    made = tmp_path / "made"
    made.mkdir()
    for name in ("model-q8_0.gguf", "Modelfile"):
        (made / name).write_text(f"the machine's {name}")
    stored = office.database.get(launched.id)
    store_gguf(stored, open_store(stored.store_url), made)
    return stored


def started(program):
    return SimpleNamespace(**json.loads(program.with_suffix(".json").read_text()))


def test_export_takes_the_machines_files_and_replaces_none_of_the_users_unasked(finished, tmp_path):
    folder = tmp_path / "ollama"
    folder.mkdir()
    (folder / "Modelfile").write_text("mine")
    assert "--force" in run("export", "gguf", finished.id, "--to", folder, expect=2).stderr
    assert [path.read_text() for path in folder.iterdir()] == ["mine"]
    files = run_json("export", "gguf", finished.id, "--to", folder, "--force")["files"]
    assert sorted(files) == sorted(map(str, folder.iterdir()))
    assert (folder / "Modelfile").read_text() == "the machine's Modelfile"


def test_fetch_leaves_out_a_damaged_gguf_file_and_still_gives_the_result(finished, tmp_path):
    orchestrator.fetch(finished.id, tmp_path / "whole")
    assert (tmp_path / "whole" / "gguf" / "model-q8_0.gguf").exists()
    store = open_store(finished.store_url)
    store.put(next(key for key in store.list("attempts/") if key.endswith(".gguf")), b"changed")
    orchestrator.fetch(finished.id, tmp_path / "damaged")
    assert sorted(path.name for path in (tmp_path / "damaged").glob("[ag]*")) == ["adapter_model.safetensors"]


def test_export_refuses_a_wrong_quantization_a_file_and_a_full_disk_before_any_work(finished, tmp_path, monkeypatch):
    (mistake,) = mistakes_of(orchestrator.export_gguf, finished.id, tmp_path / "new", quantization="q9")
    assert (mistake.key, (tmp_path / "new").exists()) == ("--quantization", False)
    (tmp_path / "file").touch()
    assert "was not exported" in run("export", "gguf", finished.id, "--to", tmp_path / "file", expect=1).stderr
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**20))
    (mistake,) = mistakes_of(orchestrator.export_gguf, finished.id, tmp_path / "new", quantization="f16")
    assert "0.0 GiB free" in mistake.problem


@pytest.mark.parametrize("command", [orchestrator.export_gguf, orchestrator.serve])
def test_a_run_that_has_not_succeeded_is_refused(office, command):
    (mistake,) = mistakes_of(command, orchestrator.launch(office.job).id)
    assert "has not succeeded" in mistake.problem


def test_without_a_gpu_llama_cpp_serves_on_loopback_with_the_templates_variables(finished, programs, port, home):
    assert f"http://127.0.0.1:{port}/v1" in run("serve", finished.id, "--port", port, "--", "-c", "512").stderr
    words = started(programs / "llama-server").words
    assert words[-6:] == ["--host", "127.0.0.1", "--port", str(port), "-c", "512"]
    assert json.loads(words[words.index("--chat-template-kwargs") + 1]) == {"enable_thinking": False}
    assert not list(home.glob("serving-*"))


def test_with_a_gpu_vllm_serves_and_its_key_is_not_in_the_command(finished, programs, port, monkeypatch):
    (programs / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: NVIDIA L4'")
    (programs / "nvidia-smi").chmod(0o755)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setenv(API_KEY, "planted-value")
    orchestrator.serve(finished.id, port=port)
    vllm = started(programs / "vllm")
    assert (vllm.words[0], vllm.words[-4:]) == ("serve", ["--host", "127.0.0.1", "--port", str(port)])
    assert (vllm.variables["VLLM_API_KEY"], "planted-value" in str(vllm.words)) == ("planted-value", False)


def test_an_open_address_without_a_key_and_a_port_in_use_start_nothing(finished, programs, port):
    assert API_KEY in run("serve", finished.id, "--host", "0.0.0.0", expect=2).stderr
    assert "put it before --" in run("serve", finished.id, "--", "--host=0.0.0.0", expect=2).stderr
    assert "not a port" in run("serve", finished.id, "--port", 70000, expect=2).stderr
    assert "--server" in run("serve", finished.id, "--server", "other", expect=2).stderr
    with socket.create_server(("127.0.0.1", port)):
        assert "choose another with --port" in run("serve", finished.id, "--port", port, expect=2).stderr
    assert not list(programs.glob("*.json"))


def test_a_server_that_fails_fails_the_command(finished, programs, port, monkeypatch):
    monkeypatch.setenv("STATUS", "3")
    assert "ended with status 3" in run("serve", finished.id, "--port", port, expect=1).stderr

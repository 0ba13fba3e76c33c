"""A result's way to the real llama.cpp."""

import re
import socket
import subprocess
from contextlib import contextmanager, suppress

import httpx2
import psutil
import pytest

from tests.support.jobs import write_job
from tests.support.llama_cpp import SMOLLM2, TOOLS, build_tiny_gemma, needs_llama_cpp
from tests.support.processes import COMMAND, hook, orchestrate_json, until

pytestmark = [pytest.mark.training, needs_llama_cpp]

# Neither the base nor llama.cpp would stop at this token.
OWN_TEMPLATE = (
    "{% for message in messages %}{% if message.role == 'user' %}Q: {{ message.content }}\n"
    "A:{% else %} {{ message.content }}<issue_closed>{% endif %}{% endfor %}"
)
COLOURS = ("red", "green", "blue", "black", "white", "pink", "brown", "gold")
TINY_JOB = "name: tiny\ntrain: {steps: 2, batch_size: 4}\nresources: {providers: local}\noutput: {dir: out}\n"


@pytest.fixture(autouse=True)
def _llama_cpp_is_fetched(home):
    (home / "tools").symlink_to(TOOLS)


@pytest.fixture(scope="module")
def tiny_gemma(tmp_path_factory):
    return build_tiny_gemma(tmp_path_factory.mktemp("gemma"))


@contextmanager
def serving(run):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def is_ready():
        assert process.poll() is None
        with suppress(httpx2.TransportError):
            return client.get("/health").is_success

    with (
        subprocess.Popen([*COMMAND, "serve", run, "--port", str(port), "--", "--threads", "1"]) as process,
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=240) as client,
    ):
        try:
            until(is_ready, limit_s=600)
            (server,) = psutil.Process(process.pid).children()
            assert {link.laddr.ip for link in server.net_connections() if link.status == "LISTEN"} == {"127.0.0.1"}
            yield client
        finally:
            process.terminate()
    assert not server.is_running()


def tokens_of(client, text):
    return client.post("/tokenize", json={"content": text, "add_special": True}).json()["tokens"]


def test_llama_cpp_answers_with_the_trained_template_and_stops_at_the_trained_token(tmp_path, home):
    (tmp_path / "own.jinja").write_text(OWN_TEMPLATE)
    rows = [{"prompt": f"Label {colour}", "completion": f"COLOUR {colour}"} for colour in COLOURS]
    settings = "name: smol\nchat_template: own.jinja\ntrain: {steps: 10, batch_size: 4, learning_rate: 2e-3}\n"
    settings += "resources: {providers: local}\noutput: {dir: out, gguf: q4_k_m}\n"
    job = write_job(tmp_path, settings, model=SMOLLM2, rows=rows)
    run, out = orchestrate_json("launch", job, "--set", "data.holdout=0"), tmp_path / "out"
    assert run["publication"] == {"merged": False, "gguf": True, "url": None, "error": ""}
    assert (out / "adapter_model.safetensors").exists()
    assert (out / "gguf" / "model-q4_k_m.gguf").stat().st_size < (SMOLLM2 / "model.safetensors").stat().st_size * 0.6
    modelfile = (out / "gguf" / "Modelfile").read_text()
    assert modelfile.startswith("FROM ./model-q4_k_m.gguf\n")
    assert re.findall("PARAMETER stop (.*)", modelfile)[0] == '"<issue_closed>"'

    question = {"messages": [{"role": "user", "content": "Label green"}], "temperature": 0, "max_tokens": 20}
    with serving("smol") as client:
        assert client.post("/apply-template", json=question).json()["prompt"] == "Q: Label green\nA:"
        reply = client.post("/v1/chat/completions", json=question).json()
    (choice,) = reply["choices"]
    assert (reply["model"], choice["message"]["content"].strip()) == ("smol", "COLOUR green")
    assert choice["finish_reason"] == "stop"
    assert not list(home.glob("serving-*"))

    exported = orchestrate_json("export", "gguf", "smol", "--to", tmp_path / "copy")
    assert exported["files"] == [str(tmp_path / "copy" / name) for name in ("model-q4_k_m.gguf", "Modelfile")]
    assert (tmp_path / "copy" / "Modelfile").read_text() == modelfile


def test_a_failed_conversion_keeps_the_result_and_is_repeated_without_training(tmp_path, tiny_gemma, hub, monkeypatch):
    hook(monkeypatch, FAKE_HUB=str(hub.folder))
    job, out = write_job(tmp_path, TINY_JOB, model=tiny_gemma), tmp_path / "out"
    settings = ("--set", "output={dir: out, gguf: q4_0, hub_repo: tiny}", "--set", "env={FAIL_CONVERTER: '1'}")
    run, repo = orchestrate_json("launch", job, *settings, expect=1), hub.folder / "models" / "acme" / "tiny"
    assert run["state"] == "succeeded"
    for words in ("llama.cpp's converter was ended by signal 9", f"orchestrate publish {run['id']}"):
        assert words in run["message"]
    for folder in (out, repo):
        assert ((folder / "adapter_model.safetensors").exists(), (folder / "gguf").exists()) == (True, False)

    assert orchestrate_json("publish", "tiny")["gguf"]
    after = orchestrate_json("status", "tiny")
    assert (after["message"], len(after["attempts"])) == ("", 1)
    for folder in (out, repo):
        assert sorted(path.name for path in (folder / "gguf").iterdir()) == ["Modelfile", "model-q4_0.gguf"]


def test_a_fully_tuned_sentencepiece_model_is_converted_here_and_keeps_its_tokens(tmp_path, tiny_gemma):
    from transformers import AutoTokenizer

    run = orchestrate_json("launch", write_job(tmp_path, f"{TINY_JOB}tuning: full", model=tiny_gemma))
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    messages = [{"role": "user", "content": "it is 7"}]
    trained = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    with serving(run["id"]) as client:
        prompt = client.post("/apply-template", json={"messages": messages}).json()["prompt"]
        assert tokens_of(client, prompt) == trained
        assert client.get("/props").json()["eos_token"] == "<done>"

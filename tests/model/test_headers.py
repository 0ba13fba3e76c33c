"""Where a model's headers are read from: a folder, the Hub, or what is left of an earlier look-up."""

import json
import re

import httpx2
import huggingface_hub
import pytest

import orchestrator
from orchestrator.job.load import load_job
from orchestrator.model.lookup import find_model, known_configs, known_shape
from tests.support.families import FAMILIES, build_family, published_class
from tests.support.jobs import write_job

COMMIT = "c0ffee" * 6 + "c0de"
WEIGHTS = "model.safetensors"


def shape_of(folder, model):
    return find_model(load_job(write_job(folder, model=model))).shape


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return build_family("gemma4", tmp_path_factory.mktemp("gemma"))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The Hub's own client, with its requests answered from `files`. `sent` has the bytes of each answer."""
    files = {}
    sent = []

    def answer(request):
        name = request.url.path.rpartition("/")[2]
        if name not in files:
            return httpx2.Response(404, headers={"X-Error-Code": "EntryNotFound"})
        content = files[name]
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{len(content)}"', "Content-Length": str(len(content))}
        if request.method == "HEAD":
            return httpx2.Response(200, headers=headers)
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("range", ""))
        part = content[int(asked[1]) : int(asked[2]) + 1] if asked else content
        sent.append((name, len(part)))
        return httpx2.Response(206 if asked else 200, content=part)

    client = httpx2.Client(transport=httpx2.MockTransport(answer))
    monkeypatch.setattr("huggingface_hub.utils._http._GLOBAL_CLIENT", client)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("ORCHESTRATE_OFFLINE")
    return files, sent


@pytest.mark.parametrize("name", FAMILIES)
def test_a_saved_model_has_the_parameters_that_its_class_loads(name, tmp_path):
    folder = build_family(name, tmp_path / "model")
    shape = shape_of(tmp_path, folder)
    assert shape.exact
    assert shape.parameters == pytest.approx(published_class(name).from_pretrained(folder).num_parameters(), rel=0.005)
    assert bool(shape.tensors.towers) == FAMILIES[name].has_towers


def test_every_shard_is_read(gemma, tmp_path):
    published_class("gemma4").from_pretrained(gemma).save_pretrained(tmp_path / "shards", max_shard_size="200KB")
    assert len(list(tmp_path.glob("shards/*.safetensors"))) > 2
    assert shape_of(tmp_path, "shards").tensors == shape_of(tmp_path, gemma).tensors


def test_the_hub_is_asked_for_headers_alone_and_only_once(gemma, hub, tmp_path, monkeypatch):
    files, sent = hub
    files |= {name: (gemma / name).read_bytes() for name in ("config.json", WEIGHTS)}
    expected = shape_of(tmp_path, gemma)
    assert shape_of(tmp_path, "acme/new") == expected
    assert shape_of(tmp_path, "acme/new") == expected
    (size,) = [size for name, size in sent if name == WEIGHTS]
    assert size < len(files[WEIGHTS]) / 5
    monkeypatch.setenv("ORCHESTRATE_OFFLINE", "1")
    assert shape_of(tmp_path, "acme/new") == expected


def test_a_model_that_was_downloaded_before_is_read_offline(gemma, hub, tmp_path, monkeypatch):
    for name in ("config.json", WEIGHTS):
        hub[0][name] = (gemma / name).read_bytes()
        huggingface_hub.hf_hub_download("acme/new", name)
    monkeypatch.setenv("ORCHESTRATE_OFFLINE", "1")
    assert shape_of(tmp_path, "acme/new") == shape_of(tmp_path, gemma)


def test_without_headers_the_bundled_tensors_serve_while_the_sizes_agree(hub, tmp_path):
    hub_id = "openai/gpt-oss-20b"
    hub[0]["config.json"] = json.dumps(known_configs()[hub_id]).encode()
    assert shape_of(tmp_path, hub_id) == known_shape(hub_id)
    hub[0]["config.json"] = json.dumps(known_configs()[hub_id] | {"num_hidden_layers": 2}).encode()
    assert not shape_of(tmp_path, "openai/gpt-oss-120b").exact


@pytest.mark.parametrize(
    "header",
    [b"", b"version https://git-lfs.github.com/spec/v1\n", b"\x02" + bytes(7) + b"{}", b"\x02" + bytes(7) + b"[]"],
    ids=["empty", "lfs pointer", "no tensors", "no object"],
)
def test_weights_that_cannot_be_read_leave_an_estimate_that_says_so(gemma, tmp_path, header):
    (tmp_path / "config.json").write_bytes((gemma / "config.json").read_bytes())
    (tmp_path / WEIGHTS).write_bytes(header)
    ledger = orchestrator.ledger(write_job(tmp_path, model="."))
    assert not ledger.exact
    assert "No safetensors headers" in ledger.notes[0]

"""Where a model's headers are read from: a folder, the Hub, or what is left of an earlier look-up."""

import json
import re
import shutil

import httpx2
import huggingface_hub
import pytest

import orchestrator
from orchestrator.job.load import load_job
from orchestrator.model.lookup import find_model, known_configs, known_shape
from orchestrator.planning.memory.parameters import trainable_parameters
from orchestrator.submit.earlier_runs import result_of
from tests.support.families import FAMILIES, build_family, published_class
from tests.support.jobs import workload_of, write_job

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


def errors_of(folder, model):
    return [finding.mistake.problem for finding in orchestrator.check(write_job(folder, model=model)).errors]


@pytest.mark.parametrize(
    ("pattern", "damage", "problem"),
    [
        ("model-00002-*", lambda content: content[:-1], "and its header describes"),
        ("model-00002-*", lambda content: b"", "has no usable safetensors header"),
        ("model-00002-*", lambda content: b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        ("model-00002-*", None, "is missing"),
        ("*.index.json", lambda content: content[:20], "is missing or damaged"),
        ("*.index.json", None, "is missing or damaged"),
    ],
    ids=["cut short", "empty", "lfs pointer", "missing shard", "damaged index", "missing index"],
)
def test_check_refuses_weights_that_would_not_load(gemma, tmp_path, pattern, damage, problem):
    folder = shutil.copytree(gemma, tmp_path / "model", ignore=shutil.ignore_patterns(WEIGHTS))
    published_class("gemma4").from_pretrained(gemma).save_pretrained(folder, max_shard_size="200KB")
    assert errors_of(tmp_path, folder) == []
    (path,) = folder.glob(pattern)
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    (found,) = errors_of(tmp_path, folder)
    assert found.startswith(str(path))
    assert problem in found


def test_check_refuses_an_adapter_that_is_cut_short(gemma, tmp_path):
    config = {"peft_type": "LORA", "base_model_name_or_path": str(gemma), "r": 4, "lora_alpha": 8}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    (tmp_path / "adapter_model.safetensors").write_bytes((gemma / WEIGHTS).read_bytes()[:-100])
    (found,) = errors_of(tmp_path, ".")
    assert "adapter_model.safetensors has" in found


@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "gate_proj", "up_proj"]])
def test_an_adapter_that_peft_has_put_on_experts_is_counted_as_it_is(tmp_path, targets):
    from peft import LoraConfig, get_peft_model
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 128}
    Qwen3MoeForCausalLM(Qwen3MoeConfig(num_experts=8, **sizes)).save_pretrained(tmp_path / "base")
    adapted = get_peft_model(Qwen3MoeForCausalLM.from_pretrained(tmp_path / "base"), LoraConfig(target_modules=targets))
    adapted.save_pretrained(tmp_path / "adapter")
    ledger = orchestrator.ledger(write_job(tmp_path, model="adapter"))
    assert ledger.trainable_parameters == adapted.get_nb_trainable_parameters()[0]


def test_the_result_of_a_first_edition_run_keeps_its_adapter_on_the_experts():
    earlier = workload_of("Qwen/Qwen3-30B-A3B", defaults=1)
    shape = earlier.model.shape
    later = earlier.job.but(defaults=2, lora=result_of("run", earlier, has_base=False).adapter.lora)
    assert trainable_parameters(later, shape) == trainable_parameters(earlier.job, shape) == 996_507_648

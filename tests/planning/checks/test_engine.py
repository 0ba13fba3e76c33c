"""What passes `check` loads."""

import json
import runpy
from pathlib import Path

import pytest

import orchestrator
from orchestrator.model.lookup import known_configs
from orchestrator.model.support import ModelSupport, engine_support
from tests.support.families import FAMILIES
from tests.support.jobs import NO_TENSORS, write_job
from tests.support.training import Bench

TRAINING = Path(__file__).parents[3] / "training"
QWEN3_5 = "model=Qwen/Qwen3.5-4B"
LIGER = "train.args.use_liger_kernel=true"
ATTENTION = "train.args.model_init_kwargs.attn_implementation"


def attention(name):
    return f"train.args.model_init_kwargs={{attn_implementation: {name}}}"


def findings(folder, *settings, **config):
    """Of a job on Qwen2.5, or on a model whose config differs from that one's by `config`."""
    model = "Qwen/Qwen2.5-0.5B-Instruct"
    if config:
        (folder / "model").mkdir(exist_ok=True)
        (folder / "model" / "config.json").write_text(json.dumps(known_configs()[model] | config))
        (folder / "model" / "model.safetensors").write_bytes(NO_TENSORS)
        model = folder / "model"
    return orchestrator.check(write_job(folder, "train: {steps: 4}", model=model), settings).findings


@pytest.mark.parametrize(
    ("settings", "key", "fix"),
    [
        ([attention("flash_attention_2")], ATTENTION, "or write kernels-community/flash-attn2"),
        ([attention("flash_attention_2"), "engine=unsloth"], ATTENTION, "of its own, or write setup"),
        ([attention("{text_config: flash_attention_3}")], ATTENTION, "pip install flash-attn-3"),
        ([attention("kernels-community/flash-attn2"), "engine=unsloth"], ATTENTION, "pip install kernels"),
        ([attention("spda")], ATTENTION, "did you mean sdpa?"),
        ([attention("sdpa"), "model=openai/gpt-oss-20b"], ATTENTION, "remove it"),
        (["train.args.attn_implementation=sdpa"], "train.args.attn_implementation", "move it into model_init_kwargs"),
        ([LIGER], "train.args.use_liger_kernel", "pip install liger-kernel"),
        ([LIGER, "setup='pip install wandb # liger-kernel'"], "train.args.use_liger_kernel", "liger-kernel"),
        (["train.args.deepspeed=zero.json"], "train.args.deepspeed", "pip install deepspeed"),
        (["train.args.report_to=[wandb, neptune]"], "train.args.report_to", "pip install neptune"),
        (["train.args.report_to=wand"], "train.args.report_to", "did you mean wandb?"),
        ([QWEN3_5, "train.args.packing=true"], "train.args.packing", "remove it"),
        ([QWEN3_5, "train.args.padding_free=true"], "train.args.padding_free", "remove it"),
    ],
)
def test_a_setting_that_would_fail_on_the_machine_is_an_error_with_a_fix(tmp_path, settings, key, fix):
    (finding,) = findings(tmp_path, *settings)
    assert (finding.severity, finding.key) == ("error", key)
    assert fix in finding.fix


@pytest.mark.parametrize(
    "settings",
    [
        [attention("flex_attention")],
        [attention("flash_attention_2"), "setup=pip install flash_attn==2.8.3 --no-build-isolation"],
        [LIGER, "setup=pip install -r requirements.txt", "workdir=."],
        [LIGER, "setup=sh install.sh", "workdir=."],
        ["train.args={use_liger_kernel: no, report_to: [wandb, tensorboard]}"],
        ["train.args.report_to=none"],
        ["train.args.packing=true"],
        [QWEN3_5, "train.args={packing: true, packing_strategy: wrapped}"],
        [QWEN3_5, "train.args.packing=true", "setup=pip install causal-conv1d"],
    ],
)
def test_a_setting_whose_package_is_pinned_or_installed_by_the_job_passes(tmp_path, settings):
    name = "install.sh" if "install.sh" in str(settings) else "requirements.txt"
    (tmp_path / name).write_text("Liger_Kernel>=0.6\n")
    assert findings(tmp_path, *settings) == ()


@pytest.mark.parametrize("settings", [[LIGER, "image=acme/trainer:1"], [attention("kernels-community/flash-attn2")]])
def test_what_an_image_or_the_hub_may_have_is_a_warning(tmp_path, settings):
    assert [finding.severity for finding in findings(tmp_path, *settings)] == ["warning"]


def test_a_type_that_the_engine_lacks_is_an_error_that_names_the_way_out(tmp_path):
    older = engine_support("unsloth").models
    newer = next(name for name, support in engine_support("trl").models.items() if support and name not in older)
    own_code = {"model_type": "acme", "auto_map": {"AutoModelForCausalLM": "modeling.Acme"}}

    def fixes(*settings, **config):
        return [finding.fix for finding in findings(tmp_path, *settings, **config) if finding.severity == "error"]

    assert fixes(model_type=newer) == []
    assert fixes("engine=unsloth", model_type=newer) == ["write engine: trl"]
    assert fixes(model_type="bert") == ["name a causal language model"]
    assert "name another model" in fixes(model_type="acme")[0]
    assert "name another model" in fixes("setup=pip install sentence-transformers", model_type="acme")[0]
    assert fixes("setup=pip install -U transformers", model_type="acme") == []
    assert "trust_remote_code: true" in fixes(**own_code)[0]
    assert fixes("train.args.trust_remote_code=true", **own_code) == []


def test_a_type_that_cannot_recompute_is_planned_without(tmp_path):
    assert findings(tmp_path, model_type="jetmoe") == ()
    assert not any(offer.activation_checkpointing for offer in orchestrator.plan(tmp_path / "job.yaml").candidates)
    (finding,) = findings(tmp_path, "train.activation_checkpointing=true", model_type="jetmoe")
    assert (finding.severity, finding.key) == ("error", "train.activation_checkpointing")


@pytest.mark.parametrize("setting", [attention("kernels-community/flash-attn2"), "train.args.tf32=true"])
def test_what_needs_a_newer_gpu_is_not_placed_on_a_t4(tmp_path, setting):
    job = write_job(tmp_path, "resources: {gpus: [T4, L4]}", model="Qwen/Qwen2.5-0.5B-Instruct")
    gpus = [{offer.gpu for offer in orchestrator.plan(job, settings).candidates} for settings in ([], [setting])]
    assert gpus == [{"T4", "L4"}, {"L4"}]


def test_a_rehearsal_does_without_flash_attention(tmp_path, tiny_model):
    assert Bench(tmp_path, tiny_model, "sft", None, "train.steps=1", attention("flash_attention_2")).train().steps == [
        1
    ]


@pytest.mark.parametrize("engine", ["trl", "unsloth"])
def test_each_table_is_that_of_its_lock_files(engine):
    table = engine_support(engine)
    alone, with_vllm = (
        (TRAINING / "orchestrator_training" / "requirements" / f"{name}.txt").read_text().split()
        for name in (engine, f"{engine}-vllm")
    )
    assert f"transformers=={table.transformers}" in {*alone} & {*with_vllm}, "run make model-tables"
    assert table.packages == {pin.partition("==")[0] for pin in alone}, "run make model-tables"
    for package in {package for support in table.models.values() if support for package in support.needs}:
        assert (TRAINING / "orchestrator_training" / "requirements" / f"{package}.txt").exists()


def test_every_bundled_model_is_one_that_trl_trains():
    models = engine_support("trl").models
    assert [name for name, config in known_configs().items() if not models.get(config["model_type"])] == []


def test_the_table_has_the_types_and_the_classes_that_the_loader_takes():
    from transformers import CONFIG_MAPPING

    from orchestrator_training.trainer.published import _auto_class

    generator = runpy.run_path(str(TRAINING / "model_table.py"))
    models = engine_support("trl").models
    assert models.keys() == generator["CLASS_NAMES"].keys(), "run make model-tables"
    for model_type, class_name in generator["CLASS_NAMES"].items():
        assert _auto_class({"model_type": model_type})._model_mapping._model_mapping[model_type] == class_name
    published = {family.architecture for family in FAMILIES.values()}
    tested = [name for name, class_name in generator["CLASS_NAMES"].items() if class_name in published]
    assert {generator["CLASS_NAMES"][name] for name in tested} == published
    assert all(models[name] and name in CONFIG_MAPPING for name in tested)
    for model_type in ("llama", "qwen3_5", "gpt_oss", "gemma3n"):
        assert ModelSupport(**generator["describe_model"](model_type)) == models[model_type]

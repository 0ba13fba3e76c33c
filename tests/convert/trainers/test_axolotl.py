import random
from contextlib import suppress
from pathlib import Path

import pytest

import orchestrator
from orchestrator.base.errors import BadInput
from orchestrator.job.load import load_job
from orchestrator.model.lookup import find_model
from tests.support.command import run, run_json
from tests.support.jobs import mistakes_of, write_rows

CONFIG = """\
base_model: Qwen/Qwen2.5-3B-Instruct
load_in_4bit: yes
adapter: qlora
lora_r: 24
lora_alpha: 12
lora_dropout: 0.1
lora_target_linear: true
lora_modules_to_save: [embed_tokens, lm_head]
peft_use_dora: true
peft_use_rslora: true
lora_model_dir:
datasets:
  - path: data/rows.jsonl
    type: {field_instruction: prompt, field_output: completion, format: "Q: {instruction}"}
val_set_size: 0.2
sequence_len: 768
sample_packing: true
micro_batch_size: 3
gradient_accumulation_steps: 5
num_epochs: 2
learning_rate: 3e-4
lr_scheduler: cosine
cosine_min_lr_ratio: 0.2
warmup_steps: 7
weight_decay: 0.01
optimizer: adamw_bnb_8bit
seed: 9
flash_attention: true
tf32: false
comet_api_key: planted-key
made_up: 1
"""
ROWS = {"path": "data/rows.jsonl", "type": "chat_template"}
FULL = {"base_model": "Qwen/Qwen2.5-0.5B", "datasets": [ROWS], "learning_rate": 1e-5}
LORA = FULL | {"adapter": "lora", "lora_r": 8, "lora_alpha": 16, "lora_target_modules": ["q_proj"]}


def test_the_model_data_adapter_batch_rate_and_schedule_are_carried_over(convert):
    job, left = convert(CONFIG)
    assert (job.model, job.method, job.tuning, job.quantization) == ("Qwen/Qwen2.5-3B-Instruct", "sft", "qlora", "nf4")
    assert job.lora.model_dump() == {
        "rank": 24,
        "alpha": 12,
        "dropout": 0.1,
        "targets": ("all-linear",),
        "train_fully": ("embed_tokens", "lm_head"),
        "dora": True,
        "rslora": True,
    }
    (source,) = job.data.sources
    assert (source.path, source.columns) == ("../data/rows.jsonl", {"prompt": "prompt", "completion": "completion"})
    train = job.train
    assert (job.holdout, train.batch_size, train.epochs, train.max_length, train.seed) == (0.2, 15, 2, 768, 9)
    assert (train.learning_rate, train.warmup, train.optimizer) == (3e-4, 7, "adamw_8bit")
    schedule = {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr_rate": 0.2}}
    assert train.args == schedule | {"weight_decay": 0.01}
    assert left.keys() == {"datasets.type.format", "sample_packing", "flash_attention", "comet_api_key", "made_up"}
    assert "15 rows" in left["sample_packing"]
    assert "planted-key" not in Path("jobs/job.yaml").read_text()
    assert not orchestrator.check("jobs/job.yaml").errors


def test_what_the_config_leaves_out_keeps_axolotls_default(convert):
    job, left = convert(FULL)
    train = job.train
    assert (job.tuning, job.holdout, job.data.dedupe, left) == ("full", 0, "none", {})
    assert (train.batch_size, train.epochs, train.max_length, train.truncate, train.warmup) == (1, 1, 512, False, 0.03)
    assert train.args == {"lr_scheduler_type": "cosine"}


@pytest.mark.parametrize(
    ("changes", "expected", "left_key"),
    [
        ({"load_in_8bit": True}, {"tuning": "qlora", "quantization": "int8"}, None),
        ({"max_steps": 40, "num_epochs": 3}, {"train.steps": 40, "train.epochs": None}, "num_epochs"),
        ({"micro_batch_size": 2, "dp_shard_size": 4, "dp_replicate_size": 2}, {"train.batch_size": 16}, None),
        ({"micro_batch_size": 2, "batch_size": 6}, {"train.batch_size": 6}, None),
        ({"model_revision": "v2"}, {"model": "Qwen/Qwen2.5-0.5B@v2"}, None),
        ({"model_config": {"output_router_logits": True}}, {}, "model_config.output_router_logits"),
        ({"hub_model_id": "acme/tuned", "hub_revision": "trial"}, {"output.hub_repo": None}, "hub_model_id"),
        ({"warmup_ratio": 0.1}, {"train.warmup": 0.1}, None),
        ({"warmup_steps": 0}, {"train.warmup": 0}, None),
        ({"train_on_inputs": True}, {"train.loss_on": "all"}, None),
        ({"val_set_size": 200}, {"holdout": 0.1}, "val_set_size"),
        ({"optimizer": "muon"}, {"train.learning_rate": None, "train.optimizer": "adamw"}, "learning_rate"),
        (
            {"optimizer": "adamw_torch_4bit"},
            {"train.learning_rate": 1e-5, "train.optimizer": "adamw_8bit"},
            "optimizer",
        ),
        ({"optimizer": "adamw_8bit", "fsdp": ["full_shard"]}, {"train.optimizer": "adamw"}, "optimizer"),
        ({"lr_scheduler": "one_cycle"}, {"train.args": {"lr_scheduler_type": "cosine"}}, "lr_scheduler"),
        (
            {"lora_target_modules": r"model.layers.\d+.(mlp|self_attn).(up|q)_proj"},
            {"lora.targets": ("q_proj", "up_proj")},
            None,
        ),
        ({"lora_target_modules": r".*\.attention\.(wqkv|wo)"}, {"lora.targets": ("wqkv", "wo")}, None),
        (
            {"lora_target_parameters": ["mlp.experts.down_proj"], "lora_dropout": 0.1},
            {"lora.targets": ("q_proj", "experts"), "lora.dropout": 0},
            "lora_dropout",
        ),
        ({"lora_model_dir": "./outputs/first"}, {"model": "../outputs/first", "lora.rank": 16}, None),
        ({"hub_model_id": "acme/tuned"}, {"output.hub_repo": "acme/tuned", "output.private": True}, None),
        (
            {"val_set_size": 0.1, "early_stopping_patience": 3, "eval_steps": 20},
            {"evaluation.every": 20, "evaluation.patience": 3},
            None,
        ),
        ({"plugins": ["axolotl.integrations.liger.LigerPlugin"]}, {}, "plugins"),
    ],
)
def test_settings_keep_their_meaning(convert, changes, expected, left_key):
    job, left = convert(LORA, **changes)
    assert {key: job.get(key) for key in expected} == expected
    assert left_key in left if left_key else not left


def test_a_revision_of_the_model_is_kept(convert):
    convert(FULL, revision_of_model="0123abc")
    model = find_model(load_job("jobs/job.yaml"))
    assert (model.name, model.revision) == ("Qwen/Qwen2.5-0.5B", "0123abc")


def test_datasets_become_a_mix(convert):
    datasets = [
        {"path": "data", "type": "completion", "field": "body"},
        {"path": "json", "data_files": ["data/rows.jsonl"], "type": "alpaca"},
        {"path": "acme/chats", "type": "chat_template", "field_messages": "turns", "split": "train[:20%]"},
        {"path": "acme/maths", "type": "chat_template", "name": "hard", "revision": "v2", "split": "train_sft[:50]"},
        {"path": "acme/all", "type": "chat_template", "data_files": "en/a.jsonl"},
    ]
    job, left = convert(FULL, datasets=datasets, test_datasets=[{"path": "acme/exam", "type": "chat_template"}])
    assert [(source.path, source.rows, source.columns) for source in job.data.sources] == [
        ("../data/*.jsonl", None, {"text": "body"}),
        ("../data/rows.jsonl", None, {}),
        ("hf://datasets/acme/chats", 0.2, {"messages": "turns"}),
        ("hf://datasets/acme/maths@v2/hard/*train_sft[-./]*", 50, {}),
        ("hf://datasets/acme/all/en/a.jsonl", None, {}),
    ]
    assert job.data.eval == "hf://datasets/acme/exam/*train[-./]*"
    assert left.keys() == {"datasets.type", "datasets.split"}


def test_dpo_is_carried_over_with_its_columns_and_beta(convert):
    write_rows(Path("data/pairs.jsonl"), [{"q": f"is {n}?", "good": "yes", "bad": "no"} for n in range(9)])
    fields = {"field_prompt": "q", "field_chosen": "good", "field_rejected": "bad"}
    job, _ = convert(LORA, rl="ipo", rl_beta=0.3, datasets=[{"path": "data/pairs.jsonl", "type": fields}])
    assert (job.method, job.train.args["beta"], job.train.args["loss_type"]) == ("dpo", 0.3, ["ipo"])
    checked = orchestrator.check("jobs/job.yaml")
    assert (checked.errors, checked.data.sources[0].shape) == ([], "pair")


def test_grpo_is_carried_over_with_its_rewards(convert):
    Path("scores.py").write_text("def short(completions, **_):\n    return [-len(text) for text in completions]\n")
    trl = {"reward_funcs": ["scores.short"], "num_generations": 4, "temperature": 0.7, "use_vllm": True}
    job, left = convert(LORA, rl="grpo", trl=trl, micro_batch_size=8, datasets=[{"path": "data/rows.jsonl"}])
    assert (job.grpo.rewards, job.grpo.generations, job.train.args["temperature"]) == (("../scores.py:short",), 4, 0.7)
    assert left.keys() == {"trl.use_vllm"}
    assert not orchestrator.check("jobs/job.yaml").errors


def test_the_templates_variables_are_carried(convert):
    job, _ = convert(FULL, chat_template_kwargs={"enable_thinking": False})
    assert job.train.args["chat_template_kwargs"] == {"enable_thinking": False}


def test_a_template_in_the_config_becomes_a_file(convert):
    template = "{% for message in messages %}\n{{ message.content }}{% endfor %}"
    job, _ = convert(FULL, chat_template="jinja", chat_template_jinja=template)
    assert Path("jobs", job.chat_template).read_text() == template


@pytest.mark.parametrize(
    ("changes", "key", "words"),
    [
        ({"rl": "kto"}, "rl", "KTO"),
        ({"rl": "orpo"}, "rl", "ORPO"),
        ({"reward_model": True}, "reward_model", "reward model"),
        ({"qat": {"weight_dtype": "int4"}}, "qat", "quantization-aware"),
        ({"nvfp4_merge_aware": True}, "nvfp4_merge_aware", "quantization-aware"),
        ({"min_sample_len": 200}, "min_sample_len", "short rows"),
        ({"model_config": {"tie_word_embeddings": False}}, "model_config.tie_word_embeddings", "architecture"),
        ({"processor_type": "AutoProcessor"}, "processor_type", "pictures"),
        ({"adapter": "llama-adapter"}, "adapter", "llama-adapter"),
        ({"plugins": ["mine.Distil"]}, "plugins", "mine.Distil"),
        ({"unfrozen_parameters": ["lm_head"]}, "unfrozen_parameters", "only some"),
        ({"lora_target_modules": r".*layers\.(1|2)\..*q_proj"}, "lora_target_modules", "only some"),
        ({"lora_target_modules": "(q_proj"}, "lora_target_modules", "no regular expression"),
        ({"datasets": [ROWS | {"type": "mine.load"}]}, "datasets.type", "mine.load"),
        ({"datasets": [{"path": "data/rows.jsonl"}]}, "datasets.type", "tokens already"),
        ({"datasets": [ROWS | {"roles_to_train": ["user"]}]}, "datasets.roles_to_train", "user"),
        ({"datasets": [ROWS | {"roles": {"assistant": ["human"]}}]}, "datasets.roles.assistant", "human"),
        ({"datasets": [ROWS | {"message_field_role": "who"}]}, "datasets.message_property_mappings", "who"),
        ({"datasets": [ROWS | {"split": "train[90%:]"}]}, "datasets.split", "by position"),
        ({"datasets": [ROWS | {"path": "s3://bucket/rows.jsonl"}]}, "datasets.path", "can't be read"),
        ({"datasets": None, "pretraining_dataset": [{"path": "acme/web"}]}, "pretraining_dataset.path", "streaming"),
        ({"datasets": []}, "datasets", "no data"),
        ({"lora_r": "eight"}, "lora_r", "not a number"),
        ({"lora_r": -1}, "lora_r", "too small"),
    ],
)
def test_what_would_change_the_meaning_is_refused_by_name_and_nothing_is_written(convert, changes, key, words):
    (mistake,) = mistakes_of(convert, LORA, **changes)
    assert mistake.key == key
    assert words in mistake.problem
    assert mistake.line > 1
    assert not Path("jobs").exists()


def test_a_config_with_values_of_any_wrong_kind_gives_a_job_or_a_refusal(convert):
    rng = random.Random(0)
    odd = [None, "", "a\nb", -1, 0, 1.5, 1e308, True, [], [None], [[1]], {"a": {}}, [{"path": 3}], "*", "x" * 5000]
    keys = [*LORA, "rl", "trl", "plugins", "max_steps", "val_set_size", "micro_batch_size", "chat_template_jinja"]
    keys += ["test_datasets", "lora_model_dir", "optimizer", "lr_scheduler", "warmup_ratio", "hub_model_id"]
    inner = ["path", "type", "split", "data_files", "roles", "field_messages", "message_property_mappings", "name"]
    written = 0
    for _ in range(150):
        changes = {"datasets": [ROWS | {rng.choice(inner): rng.choice(odd)}]} if rng.random() < 0.4 else {}
        with suppress(BadInput):
            convert(LORA, **changes or {rng.choice(keys): rng.choice(odd)})
            written += 1
    assert 20 < written < 130


def test_the_command_lists_what_it_left_and_check_points_to_it(convert):
    Path("theirs.yml").write_text(CONFIG)
    (finding,) = run_json("check", "theirs.yml", expect=2)["findings"]
    assert "Axolotl" in finding["message"]
    assert "orchestrate init --from theirs.yml" in finding["fix"]
    assert "flash_attention: kernels are chosen" in run("init", "--from", "theirs.yml").stdout
    printed = run_json("init", "--from", "theirs.yml")
    assert {"key": "made_up", "reason": "a job has no such setting"} in printed["not_carried"]
    assert "made_up: a job has no such setting" in printed["left_out"]

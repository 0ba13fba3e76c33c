import json
from pathlib import Path

import pytest

import orchestrator
from orchestrator.data.dataset import load_dataset
from orchestrator.job.load import load_job
from tests.support.jobs import mistakes_of, write_rows

DESCRIBED = {
    "mine": {"file_name": "rows.jsonl", "columns": {"prompt": "prompt", "response": "completion"}},
    "chats": {
        "file_name": "chats.jsonl",
        "formatting": "sharegpt",
        "num_samples": 4,
        "columns": {"messages": "turns"},
        "tags": {"role_tag": "role", "content_tag": "content", "user_tag": "user"},
    },
    "pairs": {"hf_hub_url": "acme/pairs", "ms_hub_url": "acme/pairs", "ranking": True, "split": "prefs"},
    "pictures": {"file_name": "rows.jsonl", "columns": {"images": "images"}},
    "scripted": {"script_url": "loader"},
}
CONFIG = {"model_name_or_path": "Qwen/Qwen2.5-0.5B", "stage": "sft", "do_train": True, "dataset": "mine"}


@pytest.fixture(autouse=True)
def described(convert):
    Path("data/dataset_info.json").write_text(json.dumps(DESCRIBED))
    turns = [[{"role": "user", "content": f"say {n}"}, {"role": "assistant", "content": str(n)}] for n in range(9)]
    write_rows(Path("data/chats.jsonl"), [{"turns": chat} for chat in turns])


def test_the_model_data_adapter_batch_rate_and_schedule_are_carried_over(convert):
    job, left = convert(
        CONFIG,
        dataset="mine, chats",
        max_samples=20,
        quantization_bit=4,
        lora_rank=32,
        lora_target="q_proj,v_proj",
        additional_target="lm_head",
        use_dora=True,
        template="qwen",
        cutoff_len=900,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=3,
        ray_num_workers=4,
        learning_rate=1e-4,
        lr_scheduler_type="cosine",
        warmup_ratio=0.1,
        num_train_epochs=2.5,
        hf_hub_token="planted-key",
    )
    lora = job.lora
    assert (job.tuning, lora.rank, lora.alpha, lora.dora) == ("qlora", 32, None, True)
    assert (lora.targets, lora.train_fully) == (("q_proj", "v_proj"), ("lm_head",))
    train = job.train
    assert (train.batch_size, train.epochs, train.max_length, train.truncate) == (24, 2.5, 900, True)
    assert (train.learning_rate, train.warmup, train.args) == (1e-4, 0.1, {"lr_scheduler_type": "cosine"})
    assert left.keys() == {"template", "max_samples", "hf_hub_token"}
    assert "planted-key" not in Path("jobs/job.yaml").read_text()
    checked = orchestrator.check("jobs/job.yaml")
    assert (checked.errors, [source.train_rows for source in checked.data.sources]) == ([], [20, 4])


def test_what_the_config_leaves_out_keeps_llama_factorys_default(convert):
    job, left = convert(CONFIG)
    train = job.train
    assert (job.tuning, job.lora.rank, job.lora.targets, job.holdout, left) == ("lora", 8, ("all-linear",), 0, {})
    assert (train.batch_size, train.epochs, train.max_length, train.learning_rate, train.warmup) == (
        8,
        3,
        2048,
        5e-5,
        0,
    )
    assert train.args == {"lr_scheduler_type": "linear"}


def test_interleaving_becomes_weights(convert):
    convert(CONFIG, dataset="mine,chats", mix_strategy="interleave_under", interleave_probs="0.8,0.2")
    assert [len(part.train) for part in load_dataset(load_job("jobs/job.yaml")).parts] == [16, 4]


def test_pretraining_trains_the_prompt_column_as_text(convert):
    job, _ = convert(CONFIG, stage="pt", finetuning_type="full")
    assert (job.tuning, job.train.truncate, load_dataset(load_job("jobs/job.yaml")).kind) == ("full", False, "text")


def test_dpo_goes_on_from_an_adapter(convert):
    job, _ = convert(
        CONFIG, stage="dpo", dataset="pairs", pref_beta=0.2, adapter_name_or_path="saves/a/sft", lora_rank=4
    )
    assert (job.model, job.method, job.train.args["beta"]) == ("../saves/a/sft", "dpo", 0.2)
    assert job.data.train == "hf://datasets/acme/pairs/*prefs[-./]*"
    assert "rank" not in job.lora.model_fields_set


def test_without_the_description_the_paths_are_said_to_be_guesses(convert):
    job, left = convert(CONFIG, dataset_dir="elsewhere")
    assert job.data.train == "../elsewhere/mine.json*"
    assert "guesses" in left["dataset"]


def test_a_config_of_v1_is_read_with_its_own_rows(convert):
    def turn(role, text, weight):
        return {"role": role, "content": [{"type": "text", "value": text}], "loss_weight": weight}

    turns = [turn("user", "a", 0.0), turn("assistant", "b", 0.0), turn("user", "c", 0.0), turn("assistant", "d", 1.0)]
    write_rows(Path("data/v1.jsonl"), [{"messages": turns}])
    Path("data/sets.yaml").write_text(
        "one: {path: data/v1.jsonl, source: local, weight: 2}\ntwo: {path: data/rows.jsonl, source: local, size: 5}"
    )
    peft = {"name": "lora", "r": 4, "target_modules": "all"}
    job, left = convert(
        {"model": "a/b", "train_dataset": "data/sets.yaml", "peft_config": peft, "global_batch_size": 32}
    )
    assert (job.lora.rank, job.lora.alpha, job.lora.dropout, job.train.batch_size, left) == (4, 16, 0.05, 32, {})
    assert job.train.args == {"lr_scheduler_type": "constant"}
    rows = load_dataset(load_job("jobs/job.yaml")).train
    assert len(rows) == 7
    assert [(turn["content"], turn.get("weight")) for turn in rows[0]["messages"][1::2]] == [("b", 0), ("d", None)]


@pytest.mark.parametrize(
    ("changes", "key", "words"),
    [
        ({"stage": "kto"}, "stage", "KTO"),
        ({"stage": "ppo"}, "stage", "PPO"),
        ({"stage": "rm"}, "stage", "reward model"),
        ({"stage": "dpo", "pref_loss": "simpo"}, "pref_loss", "simpo"),
        ({"finetuning_type": "freeze"}, "finetuning_type", "only some"),
        ({"finetuning_type": "oft"}, "finetuning_type", "OFT"),
        ({"quantization_bit": 3}, "quantization_bit", "3 bits"),
        ({"mask_history": True}, "mask_history", "last turn"),
        ({"adapter_name_or_path": "a,b"}, "adapter_name_or_path", "several adapters"),
        ({"adapter_name_or_path": "a", "adapter_folder": "b"}, "adapter_folder", "subfolder"),
        ({"do_train": False}, "do_train", "does not train"),
        ({"dataset": "mien"}, "dataset", "is not in data/dataset_info.json"),
        ({"dataset": "pictures"}, "dataset.pictures.columns.images", "pictures"),
        ({"dataset": "scripted"}, "dataset.scripted.script_url", "neither a file nor on the Hub"),
    ],
)
def test_what_would_change_the_meaning_is_refused_by_name_and_nothing_is_written(convert, changes, key, words):
    (mistake,) = mistakes_of(convert, CONFIG, **changes)
    assert mistake.key == key
    assert words in mistake.problem
    assert key.partition(".")[0] in Path(mistake.file).read_text().split("\n")[mistake.line - 1]
    assert not Path("jobs").exists()


def test_check_points_to_init(tmp_path):
    Path("theirs.yaml").write_text(json.dumps(CONFIG))
    (finding,) = orchestrator.check("theirs.yaml").findings
    assert "LLaMA-Factory" in finding.message
    assert "init --from theirs.yaml" in finding.fix

"""The defaults, as `plan` shows them."""

import pytest

import orchestrator
from orchestrator.model.lookup import known_configs
from tests.support.chat_models import assistant, chat_model, job_of, user
from tests.support.command import run, run_json
from tests.support.jobs import ROWS, write_job
from tests.support.training import PAIRS

GRPO = "grpo.rewards=exact_match"


def long_row(letters):
    return {"prompt": "Say it.", "completion": "x" * letters}


@pytest.fixture
def model(tmp_path):
    return chat_model(tmp_path / "model", "smollm2", eos="<|im_end|>")


@pytest.mark.parametrize(
    ("rows", "settings", "rate", "first_rate"),
    [
        (ROWS, [], 2e-4, 2e-4),
        (ROWS, ["tuning=full"], 2e-5, 2e-5),
        (PAIRS, [], 5e-6, 1e-6),
        (PAIRS, ["tuning=full"], 1e-6, 1e-6),
        (ROWS, [GRPO, "tuning=qlora"], 1e-5, 1e-6),
        (ROWS, [GRPO, "tuning=full"], 1e-6, 1e-6),
        (PAIRS, ["train.learning_rate=3e-6"], 3e-6, 3e-6),
    ],
)
def test_the_rate_follows_the_method_the_tuning_and_the_edition(tmp_path, rows, settings, rate, first_rate):
    job = write_job(tmp_path, rows=rows)
    plans = [orchestrator.plan(job, [*settings, f"defaults={edition}"]) for edition in (2, 1)]
    assert [plan.settings.train.learning_rate for plan in plans] == [rate, first_rate]


def test_plan_shows_every_default_as_a_value(tmp_path, model):
    job = job_of(tmp_path, model, ROWS)
    plan = run_json("plan", job)
    chosen = {"epochs": 15, "warmup": 2, "max_length": 192, "loss_on": "answers", "truncate": False, "batch_size": 16}
    assert (plan["total_steps"], chosen.items() <= plan["settings"]["train"].items()) == (30, True)
    assert (plan["settings"]["lora"]["alpha"], plan["settings"]["data"]["holdout"]) == (32, 0.1)
    assert "Learning rate 0.0002, warm-up of 2 steps, 15 epochs, max_length 192" in " ".join(
        run("plan", job).stdout.split()
    )


def test_the_first_edition_gives_the_settings_of_the_first_release(tmp_path, model):
    train = orchestrator.plan(job_of(tmp_path, model, ROWS), ["defaults=1", GRPO]).settings.train
    assert (train.epochs, train.warmup, train.max_length, train.truncate, train.batch_size) == (1, 0, 1024, True, 16)
    assert train.args == {"mask_truncated_completions": False}


@pytest.mark.parametrize(("generations", "batch_size"), [(8, 64), (4, 32), (3, 48), (2, 16)])
def test_grpo_sees_at_least_eight_prompts_a_step_and_masks_cut_completions(tmp_path, generations, batch_size):
    train = orchestrator.plan(write_job(tmp_path), [GRPO, f"grpo.generations={generations}"]).settings.train
    assert (train.batch_size, train.args) == (batch_size, {"mask_truncated_completions": True})
    assert orchestrator.plan(write_job(tmp_path), [GRPO, "train.batch_size=16"]).batch_size == 16


@pytest.mark.parametrize(("rows", "epochs"), [(2, 25), (100, 5), (480, 1)])
def test_only_a_small_set_gets_more_than_one_epoch(tmp_path, rows, epochs):
    job = write_job(tmp_path, rows=[{"text": str(n)} for n in range(rows)])
    assert orchestrator.plan(job, ["data.holdout=0"]).settings.train.epochs == epochs


@pytest.mark.parametrize(
    ("setting", "steps"),
    [("warmup=10%", 20), ("warmup=7 steps", 7), ("warmup=0", 0), ("warmup=1", 1), ("args.warmup_steps=0.25", 50)],
)
def test_a_warm_up_is_a_share_or_a_number_of_steps(tmp_path, setting, steps):
    assert (
        orchestrator.plan(write_job(tmp_path), ["train.steps=200", f"train.{setting}"]).settings.train.warmup == steps
    )


def test_auto_cuts_no_answer_and_leaves_out_a_row_beyond_the_context(tmp_path, model):
    job = job_of(tmp_path, model, [*ROWS[:3], long_row(3000), long_row(5000)])
    plan, checked = orchestrator.plan(job, ["data.holdout=0"]), orchestrator.check(job, ["data.holdout=0"])
    assert (plan.settings.train.max_length, plan.left_out_rows, checked.data.lengths.truncated) == (3136, 1, 0)
    (finding,) = checked.findings
    assert (finding.severity, "rows.jsonl:5, are beyond the model's context" in finding.message) == ("warning", True)
    assert orchestrator.check(job_of(tmp_path, model, [long_row(5000)])).errors


def test_a_rare_row_is_left_out_only_if_it_would_force_a_larger_gpu(tmp_path):
    config = known_configs()["Qwen/Qwen2.5-3B"] | {"max_position_embeddings": 32768}
    model = chat_model(tmp_path / "model", "smollm2", eos="<|im_end|>", config=config)

    def planned(long_rows, *settings):
        plan = orchestrator.plan(job_of(tmp_path, model, ROWS + long_rows), ["data.holdout=0", *settings])
        return plan.left_out_rows, plan.ledger.required_gib < 14.5

    assert planned([long_row(2000)]) == (0, True)
    assert planned([long_row(30_000)]) == (1, True)
    assert planned([long_row(30_000)], "resources.gpus=H100") == (0, False)
    assert planned([long_row(30_000 + n) for n in range(5)], "data.dedupe=none") == (0, False)


@pytest.mark.parametrize("adds_start", [False, True])
@pytest.mark.parametrize(("settings", "windows"), [([], 6), (["train.max_length=2000"], 3)])
def test_plain_text_is_split_into_windows_that_train_each_token_once(tmp_path, adds_start, settings, windows):
    text = "".join(f"{n:04d} " for n in range(1100))
    job = job_of(tmp_path, chat_model(tmp_path / "model", None, adds_start=adds_start), [{"text": text}])
    (row,) = orchestrator.data_preview(job, settings)
    learnt = "".join(span.text for spans in row.sequences for span in spans if span.use == "trained")
    assert (len(row.sequences), learnt) == (windows, text[not adds_start :] + "</s>")
    assert all(spans[0].text == "<s>" for spans in row.sequences) == adds_start
    assert orchestrator.check(job, settings).findings == ()
    assert orchestrator.plan(job, [*settings, "train={epochs: 1, batch_size: 1}"][::-1]).total_steps == windows


@pytest.mark.parametrize(("letters", "severity"), [(195, "warning"), (900, "error")])
def test_a_given_length_that_loses_over_a_tenth_of_the_answers_is_an_error(tmp_path, model, letters, severity):
    job = job_of(tmp_path, model, [*ROWS, long_row(letters)])
    (finding,) = orchestrator.check(job, ["train.max_length=272", "data.holdout=0"]).findings
    assert (finding.severity, finding.key) == (severity, "train.max_length")


@pytest.mark.parametrize(
    ("folder", "eos", "settings", "tables"),
    [
        ("base", "</s>", [], ("lm_head",)),
        ("base", "</s>", ["lora.train_fully=[]"], ()),
        ("base", "</s>", ["chat_template=plain"], ()),
        ("base", "<|im_end|>", [], ()),
        ("base-Instruct", "</s>", [], ()),
    ],
)
def test_the_head_is_trained_if_answers_hold_a_token_that_the_model_never_learnt(
    tmp_path, folder, eos, settings, tables
):
    model = chat_model(tmp_path / folder, "qwen2_5_base", eos=eos)
    job = job_of(tmp_path, model, [{"messages": [user("a"), assistant("b")]}])
    plan, plain = (orchestrator.plan(job, keys) for keys in (settings, ["lora.train_fully=[]"]))
    assert plan.settings.lora.train_fully == tables
    assert (plan.ledger.trainable_parameters > plain.ledger.trainable_parameters) == bool(tables)

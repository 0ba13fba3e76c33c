"""A run that was interrupted ends where an uninterrupted one does."""

import shutil
from pathlib import Path

import pytest

from orchestrator_training.agent.processes import AttemptStopped
from tests.support.training import Bench

METHODS = ["sft", "dpo", "grpo"]
DROPOUT = {"lora": {"rank": 4, "dropout": 0.1}}


def interrupted_thrice(bench, **terms):
    """A notice in the first epoch, and a notice and a kill in the second."""
    first = bench.train(stop_at=3, **terms)
    second = bench.train(first, stop_at=7, **terms)
    third = bench.train(second, kill_at=10, **terms)
    last = bench.train(third, **terms)
    assert [each.steps for each in (first, second, third, last)] == [[1, 2, 3], [4, 5, 6, 7], [8, 9, 10], [9, 10]]
    return last


@pytest.mark.parametrize("tuning", ["full", "lora", "qlora"])
@pytest.mark.parametrize("method", METHODS)
def test_every_method_and_tuning_resumes_bit_for_bit(tmp_path, tiny_model, method, tuning):
    bench = Bench(tmp_path, tiny_model, method, tuning=tuning, evaluation={"every": 3}, **DROPOUT)
    assert bench.workload.job.method == method
    whole, resumed = bench.train(), interrupted_thrice(bench)
    assert resumed.distance(whole) == 0
    assert resumed.scores == whole.scores
    assert any(whole.history("grad_norm").values())


@pytest.mark.parametrize(
    ("method", "precision", "settings"),
    [
        ("sft", "fp32", ["tuning=qlora", "quantization=int8"]),
        ("dpo", "fp32", ["tuning=qlora", "quantization=int8"]),
        ("grpo", "fp32", ["tuning=qlora", "quantization=int8"]),
        ("sft", "bf16", ["tuning=qlora"]),
        ("dpo", "bf16", ["tuning=full"]),
        ("sft", "fp32", ["tuning=full", "train.optimizer=adamw_8bit"]),
        ("sft", "fp32", ["tuning=full", "train.optimizer=paged_adamw_8bit"]),
        ("dpo", "fp32", ["tuning=full", "train.args.precompute_ref_log_probs=true"]),
        ("grpo", "fp32", ["tuning=full", "train.args.beta=0.1"]),
        ("grpo", "bf16", ["train.args.beta=0.1"]),
        ("sft", "fp32", ["train.args={packing: true, packing_strategy: wrapped}"]),
    ],
)
def test_other_settings_resume_bit_for_bit(tmp_path, tiny_model, method, precision, settings):
    bench = Bench(tmp_path, tiny_model, method, None, *settings, **DROPOUT)
    assert interrupted_thrice(bench, precision=precision).distance(bench.train(precision=precision)) == 0


@pytest.mark.parametrize("settings", [["grpo.generations=8"], ["train.args.num_iterations=2"]])
def test_grpo_interrupted_within_a_cycle_resumes_from_its_start(tmp_path, tiny_model, settings):
    bench = Bench(tmp_path, tiny_model, "grpo", None, *settings)
    whole = bench.train(every="100 steps")
    noticed = bench.train(stop_at=3, every="100 steps")
    killed = bench.train(noticed, kill_at=9, every="5 steps")
    last = bench.train(killed)
    assert (noticed.steps[-1], noticed.saved, killed.saved, last.steps[0]) == (3, [2], [6], 7)
    assert last.distance(whole) == 0
    assert len(list(whole.order.saves.glob("checkpoint-*"))) == 1, "a cycle's start is kept only until the next"


def test_a_large_model_finishes_its_cycle_instead_of_saving_each(tmp_path, tiny_model):
    bench, large = Bench(tmp_path, tiny_model, "grpo", None, "grpo.generations=8"), {"terms": {"predicted_gib": 2}}
    noticed = bench.train(stop_at=1, **large)
    assert (noticed.steps, noticed.saved) == ([1, 2], [2])
    assert bench.train(noticed, **large).distance(bench.train()) == 0


@pytest.mark.parametrize("method", METHODS)
def test_another_micro_batch_changes_nothing_but_rounding(tmp_path, tiny_model, method):
    # 22 or 11 rows are trained on, so the epoch's last batch is not full by itself.
    bench = Bench(tmp_path, tiny_model, method, None, "data.holdout=0.18", "train.learning_rate=1e-3")
    whole, moved = bench.train(), bench.train(bench.train(stop_at=3, micro_batch=4), micro_batch=1)
    assert moved.distance(whole) < 1e-5
    assert moved.scores[1] == pytest.approx(whole.scores[1], abs=1e-4)


@pytest.fixture
def loss_scaler(monkeypatch):
    """accelerate has neither fp16 nor a scaler on a CPU, though torch has both."""
    import torch

    from orchestrator_training.trainer.resumable import ResumableTrainer

    create, scalers = ResumableTrainer.create_accelerator_and_postprocess, []

    def create_with_scaler(trainer):
        create(trainer)
        if trainer.args.fp16:
            scalers.append(torch.amp.GradScaler("cpu", init_scale=256, growth_interval=2))
            trainer.accelerator.native_amp, trainer.accelerator.scaler = True, scalers[-1]

    monkeypatch.setattr(ResumableTrainer, "create_accelerator_and_postprocess", create_with_scaler)
    return scalers


def test_the_rate_the_loss_scale_and_the_second_epochs_order_do_not_drift(tmp_path, tiny_model, loss_scaler):
    bench = Bench(tmp_path, tiny_model, "sft", None, "train.args={warmup_steps: 4, lr_scheduler_type: cosine}")
    whole, resumed = bench.train(precision="fp16"), interrupted_thrice(bench, precision="fp16")
    for name in ("learning_rate", "loss"):
        assert resumed.history(name).items() <= whole.history(name).items()
    assert loss_scaler[-1].get_scale() == loss_scaler[0].get_scale() > 256
    assert resumed.distance(whole) == 0


@pytest.mark.parametrize(("first", "then"), [("fp16", "bf16"), ("bf16", "fp16")])
@pytest.mark.parametrize("method", ["sft", "dpo"])
def test_a_move_between_fp16_and_bf16_stays_close(tmp_path, tiny_model, loss_scaler, method, first, then):
    bench = Bench(tmp_path, tiny_model, method, None, "train.learning_rate=2e-4")
    whole, moved = bench.train(precision=first), bench.train(bench.train(stop_at=5, precision=first), precision=then)
    assert 0 < moved.distance(whole) < 1e-4
    assert moved.scores[1]["loss"] == pytest.approx(whole.scores[1]["loss"], rel=0.01)


def test_a_resume_gives_a_receipt(tmp_path, tiny_model):
    bench = Bench(tmp_path, tiny_model)
    resumed = bench.train(bench.train(stop_at=7))
    (receipt,) = (event.receipt for event in resumed.of_kind("resumed"))
    assert (receipt.step, receipt.epoch, receipt.rows_done) == (7, 2, 4)
    assert receipt.learning_rate == resumed.history("learning_rate")[8]
    assert receipt.weights_sha256[:12] in str(receipt)


def test_a_resume_with_a_fresh_adapter_or_at_another_step_aborts(tmp_path, tiny_model):
    from safetensors.torch import save_file

    bench = Bench(tmp_path, tiny_model)
    first = bench.train(stop_at=3)
    with pytest.raises(RuntimeError, match="not those saved at step 3"):
        bench.train(first, tamper=lambda folder: save_file({}, folder / "adapter_model.safetensors"))
    with pytest.raises(RuntimeError, match="resumed at step 0, not at 3"):
        bench.train(first, tamper=lambda folder: (folder / "trainer_state.json").write_text('{"train_batch_size": 2}'))


@pytest.mark.parametrize("tuning", ["lora", "full"])
def test_a_run_that_was_lost_after_its_last_step_takes_no_further_one(tmp_path, tiny_model, tuning):
    bench = Bench(tmp_path, tiny_model, tuning=tuning)
    whole = bench.train()
    again = bench.train(whole)
    assert (again.steps, again.distance(whole), again.scores) == ([], 0, whole.scores)
    assert (whole.order.checkpoint(10) / "optimizer.pt").exists() == (tuning != "full")


@pytest.mark.parametrize("tuning", ["lora", "full"])
@pytest.mark.parametrize("method", METHODS)
def test_nothing_in_a_checkpoint_names_a_path_of_the_machine(tmp_path, tiny_model, method, tuning):
    attempt = Bench(tmp_path, tiny_model, method, tuning=tuning, evaluation={"every": 2, "patience": 9}).train()
    files = [path for folder in (attempt.order.checkpoint(4), attempt.order.result) for path in folder.rglob("*.*")]
    assert len(files) > 10
    assert [path for path in files if str(attempt.order.folder).encode() in path.read_bytes()] == []


@pytest.mark.parametrize(
    ("earlier", "tuning"), [("lora", "lora"), ("lora", "qlora"), ("lora", "full"), ("full", "lora")]
)
def test_dpo_starts_from_an_earlier_result_which_stays_its_reference(tmp_path, tiny_model, earlier, tuning):
    sft = Bench(tmp_path / "sft", tiny_model, tuning=earlier, lora={"rank": 4}).train()
    regression = {"evaluation": {"regression": "../sft/store/bundle/eval.jsonl"}}
    regression["data"] = {"train": "rows.jsonl", "decontaminate": False}
    bench = Bench(tmp_path / "dpo", sft.order.result, "dpo", tuning=tuning, **regression)
    whole, resumed = bench.train(), interrupted_thrice(bench)
    assert whole.scores[0]["regression_loss"] == pytest.approx(
        sft.scores[1]["loss"], rel=0.1 * (tuning == "qlora") + 1e-4
    )
    assert whole.history("rewards/margins")[1] == pytest.approx(0, abs=1e-5), "the policy starts as its reference"
    assert resumed.history("rewards/chosen").items() <= whole.history("rewards/chosen").items()
    assert resumed.distance(whole) == 0
    assert not (whole.order.result / "ref").exists()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux's full device")
@pytest.mark.parametrize("name", ["optimizer.pt", "trainer_state.json"])
def test_a_disk_that_fills_during_a_save_is_named(tmp_path, tiny_model, name):
    from orchestrator_training.trainer.errors import reason_for

    def fill(restored):
        (folder := restored.with_name("saves") / "checkpoint-4").mkdir(parents=True)
        (folder / name).symlink_to("/dev/full")

    with pytest.raises((OSError, RuntimeError)) as raised:
        Bench(tmp_path, tiny_model).train(tamper=fill)
    assert reason_for(raised.value) == "disk_full"


def test_a_model_folder_that_has_changed_since_the_launch_is_not_trained_on(tmp_path, tiny_model):
    bench = Bench(tmp_path, model := shutil.copytree(tiny_model, tmp_path / "model"))
    weights = (model / "model.safetensors").read_bytes()
    (model / "model.safetensors").write_bytes(weights[:-4] + bytes(4))
    with pytest.raises(AttemptStopped, match="has changed since the launch"):
        bench.train()

import pytest

from tests.support.training import Bench

CONFIG = {"adapter": "lora", "lora_r": 4, "lora_target_linear": True, "sequence_len": 32, "max_steps": 6}
ROWS = [{"path": "data/rows.jsonl", "type": "alpaca"}]


def train(job, tmp_path, model, method="sft"):
    keys = job.model_dump(mode="json", include={"train", "lora"}, exclude_unset=True)
    return Bench(tmp_path / "bench", model, method, None, **keys).train(micro_batch=1)


def test_the_converted_schedule_is_the_one_that_is_trained(convert, tmp_path, tiny_model):
    schedule = {"learning_rate": 0.01, "warmup_steps": 2, "cosine_min_lr_ratio": 0.5}
    job, _ = convert(CONFIG, base_model=str(tiny_model), datasets=ROWS, **schedule)
    rates = list(train(job, tmp_path, tiny_model).history("learning_rate").values())
    assert rates == pytest.approx([0, 0.005, 0.01, 0.00927, 0.0075, 0.00573], abs=1e-5)


def test_a_converted_loss_is_the_one_that_is_trained(convert, tmp_path, tiny_model):
    pairs = [{"path": "acme/pairs"}]
    job, _ = convert(CONFIG, base_model=str(tiny_model), datasets=pairs, rl="ipo", rl_beta=0.25, max_steps=1)
    # Before any update, IPO's loss is the square of 1 / (2 beta).
    assert train(job, tmp_path, tiny_model, "dpo").history("loss")[1] == pytest.approx(4)

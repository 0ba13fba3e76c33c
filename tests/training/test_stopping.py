"""The result stops where it was taught to, as an adapter, merged, or tuned in full."""

import json

import pytest

from tests.support.chat_models import assistant, chat_model, user
from tests.support.training import Bench

ROWS = [{"messages": [user(f"{n}?"), assistant("ok")]} for n in range(8)]
SETTINGS = ("train={steps: 40, batch_size: 4, learning_rate: 1e-2}", "data.holdout=0", "lora.rank=8")


def answer_of(model, tokenizer, **options):
    asked = tokenizer.apply_chat_template([user("3?")], add_generation_prompt=True, return_tensors="pt")
    generated = model.generate(**asked, max_new_tokens=12, do_sample=False, **options)
    return tokenizer.decode(generated[0, asked["input_ids"].shape[1] :])


@pytest.mark.parametrize(
    ("template", "config", "tuning", "end"),
    [
        ("qwen2_5_base", {"tie_word_embeddings": True}, "lora", "<|im_end|>"),
        ("qwen2_5_base", {"vocab_size": 261}, "lora", "<|im_end|>"),
        ("qwen2_5_base", {}, "full", "<|im_end|>"),
        ("phi3", {}, "lora", "<|end|>"),
        (None, {"initializer_range": 0.2}, "lora", "</s>"),
    ],
    ids=["tied head", "no embedding for it", "full", "template reads eos_token", "no template"],
)
def test_the_trained_end_token_is_in_every_config_and_ends_the_answer(tmp_path, template, config, tuning, end):
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

    from orchestrator_training.trainer.merge import merge

    base = chat_model(tmp_path / "base", template, weights=True, config=config)
    bench = Bench(tmp_path, base, "sft", ROWS, *SETTINGS, tuning=tuning)
    attempt = bench.train(every="20 steps")
    assert bench.train(bench.train(stop_at=3)).distance(attempt) == 0
    whole = result = attempt.order.result
    if tuning == "lora":
        tokenizer, stops = AutoTokenizer.from_pretrained(result), GenerationConfig.from_pretrained(result).eos_token_id
        assert (tokenizer.eos_token, stops[0]) == (end, tokenizer.eos_token_id)
        assert answer_of(AutoPeftModelForCausalLM.from_pretrained(result), tokenizer, eos_token_id=stops) == f"ok{end}"
        merge(str(base), None, result, whole := tmp_path / "merged", {})
    tokenizer = AutoTokenizer.from_pretrained(whole)
    assert json.loads((whole / "config.json").read_text())["eos_token_id"] == tokenizer.eos_token_id
    assert (tokenizer.eos_token, answer_of(AutoModelForCausalLM.from_pretrained(whole), tokenizer)) == (end, f"ok{end}")
    if template:
        turns, before = ROWS[0]["messages"], AutoTokenizer.from_pretrained(base)
        assert tokenizer.apply_chat_template(turns)["input_ids"] == before.apply_chat_template(turns)["input_ids"]


def test_a_later_run_goes_on_with_the_adapters_head_and_end_token(tmp_path):
    base = chat_model(tmp_path / "base", "qwen2_5_base", weights=True)
    first = Bench(tmp_path / "first", base, "sft", ROWS, *SETTINGS, "train.steps=2").train().order.result
    pairs = [{"prompt": f"{n}?", "chosen": "ok", "rejected": "no"} for n in range(8)]
    second = Bench(tmp_path / "second", first, "dpo", pairs, "train.steps=2", "train.max_length=auto").train()
    assert any("lm_head" in name for name in second.weights)
    for name in ("generation_config.json", "chat_template.jinja"):
        assert (second.order.result / name).read_text() == (first / name).read_text()


def test_the_templates_variables_reach_it_under_sft(tmp_path):
    base = chat_model(tmp_path / "base", "qwen2_5_base", weights=True)
    template = "{% for m in messages %}{{ m.content }}{{ eos_token if m.role == 'assistant' else after }}{% endfor %}"
    (tmp_path / "own.jinja").write_text(template)

    def tokens(after):
        settings = ("train.steps=1", "chat_template=own.jinja", f"train.args.chat_template_kwargs.after='{after}'")
        return Bench(tmp_path, base, "sft", ROWS, *settings, "data.holdout=0").workload.lengths.mean

    assert tokens("abc") == tokens("a") + 2
    variables = (*SETTINGS, "train.steps=1", "train.args.chat_template_kwargs={enable_thinking: false}")
    assert Bench(tmp_path / "trained", base, "sft", ROWS, *variables).train().steps == [1]

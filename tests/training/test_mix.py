import pytest

from orchestrator.job.evaluations import metrics_of, sign_of
from tests.support.jobs import ROWS, write_rows
from tests.support.training import PAIRS, Bench

CHATS = [
    {"messages": [{"role": "user", "content": f"then {n} ?"}, {"role": "assistant", "content": f"{n} then {n}"}]}
    for n in range(20)
]
MIX = "data.train=[{path: rows.jsonl, weight: 2}, {path: other.jsonl, weight: 1}]"


@pytest.mark.parametrize(
    ("method", "first", "second"),
    [
        ("sft", ROWS[:3], CHATS[:2]),
        ("dpo", PAIRS[:3], [{"prompt": "then", "chosen": "it", "rejected": "is is"}]),
    ],
)
def test_a_sources_scores_are_those_that_it_gets_alone(tmp_path, tiny_model, method, first, second):
    too_long = {key: "then " * 50 + text for key, text in first[0].items()}
    write_rows(tmp_path / "first.jsonl", [too_long, *first])
    write_rows(tmp_path / "second.jsonl", second)

    def scores(folder, sources):
        settings = ["train.steps=2", "data.decontaminate=no", f"data.eval={sources}", "evaluation.samples=0"]
        bench = Bench(tmp_path / folder, tiny_model, method, None, *settings)
        _, after = bench.train().scores
        assert after.keys() == set(metrics_of(bench.workload.job))
        return after

    both = scores("both", "[../first.jsonl, ../second.jsonl]")
    for source in ("first", "second"):
        alone = scores(source, f"[../{source}.jsonl]")
        assert {name: both[f"source/{source}/{name}"] for name in alone} == pytest.approx(alone, rel=1e-4)


def test_a_mix_resumes_exactly_and_even_a_small_sample_scores_each_source(tmp_path, tiny_model):
    write_rows(tmp_path / "other.jsonl", CHATS)
    write_rows(tmp_path / "notes.jsonl", [{"text": f"it is {n} then " * 12} for n in range(4)])
    mix = MIX.replace("]", ", {path: notes.jsonl, rows: 2}]")
    bench = Bench(tmp_path, tiny_model, "sft", None, mix, "evaluation={max_rows: 3, scorers: [exact_match]}")
    whole = bench.train()
    resumed = bench.train(bench.train(kill_at=6))
    assert (resumed.steps[0], whole.distance(resumed)) == (5, 0)
    before, after = whole.scores
    assert before.keys() == after.keys() == set(metrics_of(bench.workload.job))
    assert after["source/rows/loss"] < before["source/rows/loss"]


def test_a_reward_gets_the_columns_of_every_source_and_each_source_its_own_reward(tmp_path, tiny_model):
    write_rows(tmp_path / "other.jsonl", [{"question": f"then {n}", "answer": "it", "bonus": 5} for n in range(3)])
    (tmp_path / "rewards.py").write_text(
        "def says_is(completions, answer, bonus, **_):\n    assert all(answer)\n    return [b or 1 for b in bonus]\n"
    )
    _, after = Bench(tmp_path, tiny_model, "grpo", None, MIX, "train.steps=3", "train.batch_size=2").train().scores
    assert (after["source/rows/reward"], after["source/other/reward/says_is"], after["reward"]) == (1, 5, 3)


def test_a_sources_name_does_not_decide_which_way_its_score_is_better():
    assert [sign_of(f"source/errors/{name}") for name in ("loss", "loss_x", "reward", "reward/no_error")] == [
        -1,
        -1,
        1,
        1,
    ]

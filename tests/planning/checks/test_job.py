import httpx2
import pytest
from huggingface_hub.errors import GatedRepoError

import orchestrator
from tests.support.jobs import ROWS, mistakes_of, write_job, write_rows
from tests.support.processes import orchestrate, orchestrate_json
from tests.support.training import PAIRS

LONG = [{"prompt": f"what follows {n} " + "then " * 70, "completion": "it is 1"} for n in range(27)]


def found(folder, model, *settings, rows=ROWS):
    checked = orchestrator.check(write_job(folder, model=model, rows=rows), settings)
    return [(finding.severity, finding.effect, finding.key) for finding in checked.findings]


@pytest.mark.parametrize(
    ("rows", "settings", "finding"),
    [
        (PAIRS, ["train.learning_rate=2e-4"], ("warning", "degrades", "train.learning_rate")),
        (ROWS, ["grpo={rewards: exact_match, generations: 2}"], ("warning", "wastes", "grpo.generations")),
        (ROWS, ["grpo.rewards=reasoning_format,json"], ("warning", "degrades", "grpo.rewards")),
        (LONG, ["grpo.rewards=exact_match"], ("warning", "degrades", "grpo.rewards")),
        (ROWS, ["train.args.warmup_ratio=0.1"], ("error", "stops", "train.args.warmup_ratio")),
        (PAIRS, ["train.args.packing=false"], ("error", "stops", "train.args.packing")),
        (ROWS, ["train.args.lr_scheduler_type=cosin"], ("error", "stops", "train.args.lr_scheduler_type")),
        (ROWS, ["train.args.loss_type=dtf"], ("error", "stops", "train.args.loss_type")),
        (PAIRS, ["train.args.loss_type=[ipo, sigmod]"], ("error", "stops", "train.args.loss_type")),
        (ROWS, ["train={warmup: 2, args: {warmup_steps: 3}}"], ("error", "stops", "train.args.warmup_steps")),
        ([{"text": row["prompt"], "label": "sums"} for row in ROWS], [], ("error", "degrades", "label")),
        (ROWS, ["train.args.weight_decay=some"], ("error", "stops", "train.args.weight_decay")),
        (LONG, ["train.max_length=64"], ("error", "wastes", "train.max_length")),
        (LONG, ["train.max_length=77"], ("error", "degrades", "train.max_length")),
        ([*ROWS, LONG[0]], ["train.max_length=64", "data.holdout=0"], ("warning", "degrades", "train.max_length")),
        (LONG, ["train={steps: 9, max_length: 64, args: {packing: true}}"], ("error", "wastes", "train.max_length")),
        ([row | {"rejected": row["chosen"]} for row in PAIRS], [], ("warning", "wastes", "data.train")),
        ([row | {"solution": "so"} for row in ROWS], [], ("warning", "degrades", "data.train")),
        (ROWS * 2, [], ("warning", "degrades", "data.train")),
        (ROWS, ["limits.max_hourly=0.01"], ("error", "stops", "resources")),
        (ROWS, ["train.args.chat_template_kwargs=no"], ("error", "stops", "train.args.chat_template_kwargs")),
        (
            [*ROWS, LONG[0] | {"completion": "then " * 99}],
            ["train.max_length=64", "data.holdout=0"],
            ("error", "wastes", "train.max_length"),
        ),
        (ROWS, ["tuning=dora"], ("error", "stops", "tuning")),
    ],
    ids=lambda value: str(value)[:30],
)
def test_each_trouble_is_found_with_its_effect(tmp_path, tiny_model, rows, settings, finding):
    assert set(found(tmp_path, tiny_model, *settings, rows=rows)) == {finding}


@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        (ROWS, ["train.args={warmup_steps: 0.1, lr_scheduler_type: cosine, padding_free: no, eval_strategy: no}"]),
        (ROWS, ["train.learning_rate=1e-2"]),
        (ROWS, ["train.args.chat_template_kwargs={enable_thinking: false}"]),
        (PAIRS, ["train.args={beta: 0.2, loss_type: [ipo]}"]),
        ([row | {"rejected": "then " * 99} for row in PAIRS], ["train.max_length=32"]),
        (ROWS, ["grpo.rewards=math_answer,reasoning_format", "train.args.loss_type=dr_grpo"]),
    ],
)
def test_a_sound_job_has_no_finding(tmp_path, tiny_model, rows, settings):
    assert found(tmp_path, tiny_model, *settings, rows=rows) == []


@pytest.mark.parametrize(
    ("rows", "settings", "fix"),
    [
        (ROWS, ["train.learning_rate=2e3"], "did you mean 2e-3?"),
        (PAIRS, ["train.learning_rate=5e6"], "did you mean 5e-6?"),
        (PAIRS, ["train.learning_rate=2e3"], "remove it, for the default"),
        (ROWS, ["train.learning_rate=1e30"], "remove it, for the default"),
        (ROWS, ["train.learning_rate=0.1"], "remove it, for the default"),
        (ROWS, ["train.learning_rate=2e-3", "tuning=full", "lora=null"], "remove it, for the default"),
    ],
)
def test_a_rate_that_would_diverge_draws_a_warning(tmp_path, tiny_model, rows, settings, fix):
    (finding,) = orchestrator.check(write_job(tmp_path, model=tiny_model, rows=rows), settings).findings
    assert (finding.severity, finding.key, finding.fix) == ("warning", "train.learning_rate", fix)
    assert "likely to diverge" in finding.message


@pytest.mark.parametrize(
    ("body", "severity", "said"),
    [
        ("[len(text) for text in completions]", "warning", "to every prompt"),
        ("[-len(text) for text in completions]", "warning", "answering '' to every prompt"),
        ("[int(text) for text in completions]", "error", "fails on a made-up completion: ValueError"),
        ("[1 / (right != 'it is 26') for right in answer]", "error", "ZeroDivisionError"),
        ("[float(text[25:-9]) if text.startswith('<think>') else 0 for text in completions]", "error", "ValueError"),
        ("[1 if '<SOLUTION>' in text else None for text in completions]", None, None),
        ("1.0", "error", "must return a number for each"),
        ("[float('nan') for text in completions]", "error", "must return a number for each"),
        ("[None for text in completions]", "error", "never gives a number"),
        (
            "[1 if 'boxed' in text and right == 'it is 27' else None for text, right in zip(completions, answer)]",
            None,
            None,
        ),
        ("[text == right for text, right in zip(completions, answer)]", None, None),
        ("['\\\\special' in text for text in completions]", None, None),
    ],
)
def test_an_own_reward_is_tried_on_constant_answers(tmp_path, tiny_model, body, severity, said):
    (tmp_path / "r.py").write_text(f"def f(completions, answer):\n    print('noise')\n    return {body}")
    job = write_job(tmp_path, "grpo: {rewards: r.py:f}", model=tiny_model)
    findings = orchestrator.check(job, ["data.holdout=0"]).findings
    assert [(finding.severity, said in finding.message) for finding in findings] == [(severity, True)] * bool(said)


@pytest.mark.parametrize(("words", "severity"), [(27, "error"), (9, "warning")])
def test_answers_that_are_no_maths_are_found(tmp_path, tiny_model, words, severity):
    rows = [row | {"completion": f"Norway{'x' * n}" if n < words else f"{n}/2"} for n, row in enumerate(ROWS)]
    assert found(tmp_path, tiny_model, "grpo.rewards=math_answer", rows=rows) == [(severity, "wastes", "grpo.rewards")]


def test_launch_refuses_an_error_with_a_length_that_works_and_shows_a_warning(tmp_path, tiny_model, home):
    job = write_job(tmp_path, "train: {max_length: 64}", model=tiny_model, rows=LONG)
    (mistake,) = mistakes_of(orchestrator.launch, job, rehearse=True)
    assert (mistake.line, mistake.fix, (home / "store").exists()) == (3, "set train.max_length: 128, or auto", False)
    write_rows(tmp_path / "rows.jsonl", LONG * 2)
    (warning,) = orchestrator.dry_run(job, ["train.max_length=128"], rehearse=True).plan.warnings[:1]
    assert warning.startswith("warning, silently degrades the run: ")


def test_a_gated_model_without_access_is_sized_and_warned_of(tmp_path, monkeypatch):
    def gated(*_, **__):
        raise GatedRepoError("gated", response=httpx2.Response(401, request=httpx2.Request("HEAD", "http://127.0.0.1")))

    monkeypatch.setattr("orchestrator.model.lookup.offline", lambda: False)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", gated)
    findings = orchestrator.check(write_job(tmp_path, model="meta-llama/Llama-3.2-1B")).findings
    assert any(finding.severity == "warning" and "has no access" in finding.message for finding in findings)


def test_without_a_tokenizer_the_lengths_are_said_to_be_unchecked(tmp_path):
    checked = orchestrator.check(write_job(tmp_path))
    assert (checked.findings, checked.data.lengths, "Lengths were not checked" in checked.notes[0]) == ((), None, True)


def test_the_commands_report_in_text_and_in_json(tmp_path, tiny_model):
    write_rows(tmp_path / "test.jsonl", [ROWS[0], {"prompt": "then", "completion": "then"}])
    job = write_job(tmp_path, "train: {max_length: 9}", model=tiny_model)
    benchmark = ("--set", "data.benchmarks=test.jsonl", "--set", "data.holdout=0")
    checked = orchestrate_json("check", job, *benchmark, expect=2)
    assert (checked["data"]["rows"], checked["data"]["lengths"]["percentiles"]["max"]) == (27, 13)
    assert [(benchmark["rows"], benchmark["contaminated"]) for benchmark in checked["benchmarks"]] == [(2, 1)]
    assert checked["data"]["fingerprint"] == orchestrator.plan(job, benchmark[1::2]).data_fingerprint
    assert "1 of 2 (50.00%) overlapped" in orchestrate("check", job, *benchmark, expect=2).stdout
    assert "rows.jsonl:1: overlaps " in orchestrate("data", "dropped", job, *benchmark).stdout
    lines = orchestrate("data", "preview", job, "--rows", 1, "--set", "data.holdout=0").stdout.splitlines()
    assert [line.split(None, 2) for line in lines[-2:]] == [["trained", "2", "it is"], ["cut", "2", "1 </s>"]]
    assert (
        "1 of the 2 questions"
        in orchestrate("data", "overlap", tmp_path / "rows.jsonl", tmp_path / "test.jsonl").stdout
    )
    assert "no such file" in orchestrate("data", "overlap", "nowhere.csv", tmp_path / "test.jsonl", expect=2).stderr

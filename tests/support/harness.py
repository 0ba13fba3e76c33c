"""The real lm-evaluation-harness, from `make lm-eval`, and tasks that need no download."""

import os
from pathlib import Path

import pytest

from tests.support.jobs import ROWS, write_rows

HARNESS = Path(__file__).parents[2] / ".cache" / "lm-eval"

needs_harness = pytest.mark.skipif(not HARNESS.exists() and not os.environ.get("CI"), reason="run make lm-eval")

_COMMON = """\
dataset_path: json
dataset_kwargs:
  data_files:
    test: questions.jsonl
test_split: test
"""
TASKS = {
    "next": """\
output_type: generate_until
doc_to_text: "<user> {{prompt}} </s> <assistant>"
doc_to_target: completion
generation_kwargs: {until: ["then"], max_gen_toks: 4}
process_results: !function marks.first_words
metric_list:
  - {metric: same_start, aggregation: mean, higher_is_better: true}
  - {metric: words, aggregation: mean, higher_is_better: false}
""",
    "choice": """\
output_type: multiple_choice
doc_to_text: "<user> {{prompt}} </s> <assistant>"
doc_to_choice: "{{['then then ?', completion]}}"
doc_to_target: 1
metric_list: [{metric: acc}, {metric: acc_norm}]
""",
    "text": """\
output_type: loglikelihood_rolling
doc_to_text: ""
doc_to_target: "{{(prompt + ' ') * 5}}"
metric_list: [{metric: bits_per_byte}]
""",
    "last": """\
output_type: loglikelihood
doc_to_text: "{{prompt}} it"
doc_to_target: " is"
metric_list: [{metric: perplexity}, {metric: acc}]
""",
}
MARKS = """\
def first_words(doc, results):
    words = results[0].split()
    return {"same_start": float(words[:2] == doc["completion"].split()[:2]), "words": len(words)}
"""


def use_harness(monkeypatch, tmp_path):
    """Have this process, and those that it starts, find the harness."""
    monkeypatch.syspath_prepend(HARNESS)
    monkeypatch.setenv("PYTHONPATH", str(HARNESS), prepend=os.pathsep)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))


def write_tasks(folder):
    folder.mkdir(parents=True, exist_ok=True)
    write_rows(folder / "questions.jsonl", ROWS[:12])
    (folder / "marks.py").write_text(MARKS)
    (folder / "common.yaml").write_text(_COMMON)
    for name, text in TASKS.items():
        (folder / f"{name}.yaml").write_text(f"include: common.yaml\ntask: own_{name}\n{text}")
    return folder

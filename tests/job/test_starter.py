import json
import tomllib
from pathlib import Path

import jsonschema
import pytest
from ruamel.yaml import YAML

import orchestrator
from orchestrator.job.descriptions import description
from orchestrator.job.spec import job_keys
from orchestrator.job.starter import task_names
from tests.support.chat_models import chat_model
from tests.support.jobs import mistakes_of, write_rows

TASKS = Path(__file__).parents[2] / "tasks"


@pytest.mark.parametrize("task", [None, *task_names()])
def test_init_writes_a_job_that_can_be_planned_and_is_in_the_wheel(tmp_path, task):
    job, *samples, _ = orchestrator.init(tmp_path / "new", task=task)
    assert orchestrator.pipeline_plan(job).total_usd if task == "stages" else orchestrator.plan(job).candidates
    assert jsonschema.Draft202012Validator(orchestrator.job_schema()).is_valid(YAML(typ="safe").load(job))
    wheel = tomllib.loads((TASKS.parent / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"]
    for name in (f"{task or 'quickstart'}.yaml", *(sample.relative_to(job.parent) for sample in samples)):
        assert f"tasks/{name}" in wheel["force-include"]


@pytest.mark.parametrize(
    ("task", "gpus", "sharded"),
    [("grpo-gsm8k", {"T4"}, False), ("qlora-13b", {"L4"}, False), ("full-sharded", {"A100-40GB", "A100"}, True)],
)
def test_a_task_lands_on_the_hardware_that_it_is_written_for(task, gpus, sharded):
    best = orchestrator.plan(TASKS / f"{task}.yaml").candidates[0]
    assert (best.gpu in gpus, best.sharded) == (True, sharded)


@pytest.mark.parametrize(
    ("task", "template", "taught"),
    [
        ("chat", "gemma4", "Does it click only when you pedal"),
        ("tools", "qwen3_5_think", "<function=track_order>"),
        ("reasoning", "gptoss", "analysis<|message|>Twelve months cost"),
    ],
)
def test_a_current_task_passes_its_checks_and_its_rows_fit_the_familys_template(tmp_path, task, template, taught):
    job = TASKS / f"{task}.yaml"
    assert orchestrator.check(job).findings == ()
    settings = [f"model={chat_model(tmp_path, template)}", "data.holdout=0", "evaluation=null"]
    checked = orchestrator.check(job, settings)
    assert (checked.errors, checked.data.train_rows, checked.notes) == ([], 24, ())
    previews = orchestrator.data_preview(job, settings, rows=24)
    spans = (span for preview in previews for sequence in preview.sequences for span in sequence)
    assert taught in "".join(span.text for span in spans if span.use == "trained")


def test_a_task_takes_the_users_model_and_data(tmp_path):
    data = write_rows(tmp_path / "rows.jsonl")
    job, _ = orchestrator.init(tmp_path, task="GRPO-gsm8k", model="Qwen/Qwen2.5-0.5B", data=data)
    plan = orchestrator.plan(job)
    assert (plan.model, plan.method, plan.train_rows, plan.eval_rows) == ("Qwen/Qwen2.5-0.5B", "grpo", 24, 3)
    assert "did you mean dpo" in mistakes_of(orchestrator.init, tmp_path, task="dpoo")[0].fix


def test_init_points_at_the_users_data_from_the_jobs_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "my rows: 1.jsonl")
    job, _ = orchestrator.init("jobs/a.yaml", model="Qwen/Qwen2.5-3B", data="my rows: 1.jsonl")
    plan = orchestrator.plan(job)
    assert (plan.model, plan.train_rows + plan.eval_rows) == ("Qwen/Qwen2.5-3B", 27)


def test_init_overwrites_nothing_unless_forced(tmp_path):
    (tmp_path / "job.yaml").write_text("mine")
    assert "--force" in mistakes_of(orchestrator.init, tmp_path)[0].fix
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    assert len(orchestrator.init(tmp_path, force=True)) == 3


def test_every_key_is_described():
    assert [key for key in job_keys() if not description(key)] == []


def test_the_committed_schema_is_current():
    assert json.loads((TASKS / "job.schema.json").read_text()) == orchestrator.job_schema()


@pytest.mark.parametrize(
    ("change", "valid"),
    [
        ({}, True),
        ({"resources": {"gpus": [4090, "t4"], "ram": "32GiB"}, "limits": {"deadline": "8h"}}, True),
        ({"train": {"stpes": 1}}, False),
        ({"train": {"steps": 0}}, False),
        ({"tuning": "dora"}, False),
        ({"data": {}}, False),
    ],
)
def test_the_schema_judges_a_job_as_we_do(change, valid):
    job = YAML(typ="safe").load(TASKS / "quickstart.yaml") | change
    assert jsonschema.Draft202012Validator(orchestrator.job_schema()).is_valid(job) == valid

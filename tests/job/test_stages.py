import pytest

from orchestrator.job.load import load_job
from tests.support.jobs import mistakes_of, write_job

JOB = """\
name: support
train: {epochs: 2, seed: 3, args: {weight_decay: 0.1}}
limits: {budget: 5}
output: {merge: true, hub_repo: tuned, gguf: q8_0}
stages:
  - name: sft
  - name: dpo
    train: {steps: 7, seed: null, args: {beta: 0.2}}
    limits: {budget: 2}
"""


def stages_of(tmp_path, *overrides, text=JOB):
    return [stage.job for stage in load_job(write_job(tmp_path, text), overrides).stages]


def test_a_stage_overrides_single_keys_and_only_the_last_has_the_output(tmp_path):
    sft, dpo = stages_of(tmp_path)
    assert (sft.name, sft.train.epochs, sft.train.seed, sft.train.args) == ("support-sft", 2, 3, {"weight_decay": 0.1})
    assert (dpo.train.epochs, dpo.train.steps, dpo.train.seed) == (None, 7, 0)
    assert dpo.train.args == {"weight_decay": 0.1, "beta": 0.2}
    assert (sft.output.merge, sft.output.hub_repo, sft.output.gguf, dpo.output.gguf) == (False, None, None, "q8_0")
    assert (dpo.output.merge, dpo.output.hub_repo, dpo.output.dir) == (True, "tuned", "out/support")


def test_set_goes_before_every_stage_but_a_budget_or_an_output_is_the_pipelines(tmp_path):
    sft, dpo = stages_of(tmp_path, "train.steps=3", "stages.sft.lora.rank=4", "limits.budget=9", "output.dir=there")
    assert (sft.train.steps, dpo.train.steps, sft.lora.rank, dpo.lora.rank) == (3, 3, 4, 16)
    assert (dpo.limits.budget, sft.output.dir, dpo.output.dir) == (2, None, "there")


@pytest.mark.parametrize(
    ("stages", "line", "key", "words"),
    [
        ("\n  - {name: a}\n  - name: b\n    train: {stepz: 3}", 6, "stages.b.train.stepz", "did you mean steps"),
        ("\n  - {name: a}\n  - {name: b, data: {train: gone.jsonl}}", 5, "stages.b.data.train", "no file matches"),
        ("\n  - {name: a}\n  - {name: b, data: {train: null}}", 5, "stages.b.data.train", "is missing"),
        ("\n  - {name: a}\n  - {name: a}", 5, "stages.name", "two stages"),
        (" [{name: a.b}]", 3, "stages.name", "can't name a stage"),
        (" [{model: gpt2}]", 3, "stages.model", "same for all stages"),
        (" [{limits: {deadline: 2h}}]", 3, "stages.limits.deadline", "same for all stages"),
        (" [{output: {hub_repo: mine}}, {}]", 3, "stages.output.hub_repo", "for the last stage"),
        (" [sft, dpo]", 3, "stages", "takes a list of stages"),
        (" [{}, {}]\ntrain: {seed: many}", 4, "train.seed", "many"),
        (" [{}, {}]\ntrain: {micro_batch: 5}", 4, "train.micro_batch", "does not divide"),
        (" [{}]\nsweep: {seeds: [1, 2]}", 4, "sweep", "as well as stages"),
        (" []\ngate: {metrics: loss}", 4, "gate", "has no stages"),
    ],
)
def test_a_mistake_is_reported_once_and_where_it_was_written(tmp_path, stages, line, key, words):
    (mistake,) = mistakes_of(stages_of, tmp_path, text=f"stages:{stages}")
    assert (mistake.line, mistake.key, words in str(mistake)) == (line, key, True)


@pytest.mark.parametrize("override", ["stages.grpo.train.steps=1", "stage=grpo", "stages.sft.model=gpt2"])
def test_an_override_for_no_stage_or_for_all_is_refused(tmp_path, override):
    (mistake,) = mistakes_of(stages_of, tmp_path, override)
    assert mistake.file == "--set"

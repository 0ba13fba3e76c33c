import pytest
from pydantic import Field

import orchestrator
from orchestrator.job.load import load_job, override_job
from orchestrator.job.spec import Train, job_keys
from orchestrator.submit import bundle
from orchestrator.workflows.sweeps.runner import SweepRunner
from orchestrator.workflows.sweeps.trials import expand_trials, read_grid_option
from tests.support.jobs import mistakes_of, write_job


def settings(folder, block="", *grid):
    return expand_trials(load_job(write_job(folder, f"sweep: {{{block}}}")), read_grid_option(grid))


def test_a_grid_is_every_combination_and_the_flag_replaces_a_key(tmp_path):
    found = settings(tmp_path, "grid: {lora: {rank: [4, 8]}, tuning: [lora]}, seeds: [0, 1]", "tuning=lora, qlora")
    assert len(found) == 8
    assert found[1] == {"lora.rank": "4", "tuning": "qlora", "train.seed": "0"}


@pytest.mark.parametrize(
    ("typed", "values"),
    [
        ("k=1e-4,2e-4", ("1e-4", "2e-4")),
        ("k=[8, 16]", ("8", "16")),
        ("k=8,8,16,", ("8", "16")),
        ("k=[q_proj,v_proj],all-linear", ('["q_proj", "v_proj"]', "all-linear")),
        ("k='a,b',acme/model", ("a,b", "acme/model")),
    ],
)
def test_values_are_read_as_people_type_them(typed, values):
    assert read_grid_option([typed]) == {"k": values}


def test_more_samples_keep_the_earlier_ones_and_stay_in_their_range(tmp_path):
    draws = "random: {train.learning_rate: {min: 1e-5, max: 1e-3, log: true}, lora.rank: {min: 1, max: 3}}"
    few, many = (settings(tmp_path, f"{draws}, samples: {count}") for count in (3, 100))
    rates = [float(each["train.learning_rate"]) for each in many]
    assert few == many[:3]
    assert {each["lora.rank"] for each in many} == {"1", "2", "3"}
    assert 1e-5 <= min(rates) <= max(rates) <= 1e-3
    assert 35 < sum(rate < 1e-4 for rate in rates) < 65


def test_a_job_with_a_sweep_survives_being_stored(tmp_path):
    block = "sweep: {grid: {lora.targets: [[a, b], c]}, random: {lora.dropout: {min: 0.0, max: 1}}}"
    job = load_job(path := write_job(tmp_path, block)).job
    assert override_job(job, path, ()).job.sweep == job.sweep


@pytest.mark.parametrize(
    ("block", "grid", "place", "said"),
    [
        ("", [], None, "nothing to vary"),
        ("", ["lora.rank"], "--grid", "is not KEY=A,B"),
        ("", ["lora.rank="], "--grid", "has no values"),
        ("", ["lora.rank=8", "lora.rank=4"], "--grid", "is repeated"),
        ("", ["lora.rank=8,many"], "--grid", "'many' is not a number"),
        ("", ["lora.rnak=8,16"], "--grid", "did you mean rank?"),
        ("", ["limits.budget=1,2"], "--grid", "the same for all trials"),
        ("grid: {lora.rank: [0, 8]}", [], 3, "too small"),
        ("grid: {train.seed: [1]}, seeds: [2]", [], 3, "varied twice"),
        ("grid: {lora.rank: {min: 1, max: 4}}", [], 3, "move it to sweep.random"),
        ("random: {lora.rank: {min: 4, max: 1}}", [], 3, "holds nothing"),
        ("random: {lora.rank: [4, 8]}, samples: 101, seeds: [0, 1]", [], 3, "202 trials"),
        ("metric: reward", ["lora.rank=4,8"], 3, "choose from loss"),
    ],
)
def test_a_mistake_is_placed_where_it_was_made(office, block, grid, place, said):
    job = write_job(office.folder, f"sweep: {{{block}}}\ncheckpoint: {{store: store}}")
    (mistake,) = mistakes_of(orchestrator.sweep, job, grid=grid)
    assert place in {mistake.file, mistake.line}
    assert said in str(mistake)
    assert orchestrator.runs() == []


def test_editing_the_job_file_of_a_script_does_not_repeat_its_trials(office):
    (folder := office.folder / "script").mkdir()
    (folder / "train.py").write_text("print(1)")
    text = "command: python train.py\ncheckpoint: {store: ../store}\nsweep: {grid: {env.RATE: [%s]}}"
    (job := folder / "job.yaml").write_text(text % "1, 2")
    orchestrator.sweep(job)
    job.write_text(text % "1, 2, 3")
    assert [each.work for each in orchestrator.sweep_plan(job).trials] == ["running", "running", "new"]


def test_a_key_that_a_later_release_adds_makes_no_trial_look_new(office, monkeypatch):
    def keys(*overrides):
        sweep = orchestrator.sweep(office.job, overrides, grid={"lora.rank": [4, 8]})
        office.finish()
        return sorted(run.id for run in sweep.runs)

    before = keys()
    monkeypatch.setattr(bundle, "job_keys", lambda: job_keys() | {"train.new": Field(False)})
    monkeypatch.setattr(Train, "new", False, raising=False)
    assert (keys(), keys("train.seed=7") == before) == (before, False)


def test_a_sweep_that_raises_holds_no_other_up(office, monkeypatch):
    first, second = (orchestrator.sweep(office.job, grid={"lora.rank": [rank]}).id for rank in (4, 8))
    advance = SweepRunner._advance
    monkeypatch.setattr(
        SweepRunner, "_advance", lambda self, sweep: 1 / 0 if sweep.id == first else advance(self, sweep)
    )
    office.pass_time(minutes=60)
    assert orchestrator.sweep_status(second).state == "succeeded"

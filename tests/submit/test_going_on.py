"""A run as another's model, more steps for a finished run, and new code, on simulated clouds."""

import io
import zipfile
from pathlib import Path

import pytest

import orchestrator
from orchestrator.base.errors import OrchestrateError
from orchestrator.control.local_client import LocalClient
from orchestrator.state.database import Database
from orchestrator.store.manifests import upload_files
from orchestrator.store.opening import open_store
from orchestrator.store.records import CheckpointRef
from orchestrator.store.run_store import OPTIMIZER, USER_CODE, RunStore
from tests.support.command import run
from tests.support.jobs import ROWS, SMALL_MODEL, mistakes_of, write_job, write_rows
from tests.support.team import Team
from tests.support.training import REWARDS

GRPO = {"grpo.rewards": "rewards.py:says_is", "grpo.generations": 2}


def trained(office, *arguments):
    run = orchestrator.launch(office.job, *arguments)
    office.finish()
    return orchestrator.status(run.id)


@pytest.mark.parametrize("spelling", ["{id}", "run:{id}", "first", "run:first"])
def test_a_run_starts_from_anothers_adapter_without_a_delivered_copy(office, spelling):
    first = trained(office, {"name": "first", "lora.rank": 4})
    (office.folder / "out" / "first" / "adapter_model.safetensors").unlink()
    settings = {"model": spelling.format(id=first.id)}
    assert orchestrator.plan(office.job, settings).settings.lora.rank == 4
    assert orchestrator.check(office.job, settings).errors == []
    assert orchestrator.ledger(office.job, settings) == orchestrator.ledger(office.job, {"model": f"run:{first.id}"})
    second = trained(office, settings)
    assert (second.state, second.starts_from, second.model) == ("succeeded", first.id, f"run:{first.id}")
    assert open_store(second.store).get("bundle/adapter/files/adapter_model.safetensors").decode() == first.id


def test_a_base_that_was_stored_by_its_config_alone_is_sized_with_its_towers(office):
    first = trained(office, {"model": "google/gemma-4-E2B-it", "train.steps": 20})
    whole = orchestrator.ledger(office.job, {"model": first.id})

    def as_in_format_1(stored):
        model = stored.workload.model
        model = model.but(shape=model.shape.but(weights=None), model_type="", architecture="")
        return stored.but(workload=stored.workload.but(model=model))

    Database().update(first.id, as_in_format_1)
    assert orchestrator.ledger(office.job, {"model": first.id}).parameters == whole.parameters > 5e9


def test_a_run_without_a_result_is_refused_as_a_model(office):
    going = orchestrator.launch(office.job)
    assert "still going" in mistakes_of(orchestrator.launch, office.job, {"model": going.id})[0].problem
    assert "no run has" in mistakes_of(orchestrator.launch, office.job, {"model": "run:other"})[0].problem
    office.finish()
    store = open_store(going.store)
    store.delete_many(store.list("attempts/"))
    assert "no longer in its store" in mistakes_of(orchestrator.launch, office.job, {"model": going.id})[0].problem


def test_a_job_that_is_named_after_its_model_does_not_start_from_its_own_last_run(office):
    name = SMALL_MODEL.partition("/")[2]
    trained(office, {"name": name})
    assert "is not a folder" in mistakes_of(orchestrator.plan, office.job, {"model": name})[0].problem


def test_a_resume_keeps_the_run_that_a_name_meant_at_the_launch(office):
    first = trained(office, {"name": "first"})
    second = orchestrator.launch(office.job, {"model": "first"})
    orchestrator.cancel(second.id)
    trained(office, {"name": "first", "train.seed": 1})
    assert orchestrator.resume(second.id).starts_from == first.id


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({}, "train it further with a higher --set train.steps"),
        ({"train.steps": 100}, "it counts those that are done"),
        ({"train.steps": 200, "train.seed": 1}, "can't change"),
    ],
)
def test_a_finished_run_goes_on_only_for_more_steps_of_the_same(office, settings, words):
    first = trained(office)
    open_store(first.store).put("attempts/0001/checkpoints/0000000100/files/optimizer.pt", b"")
    assert words in str(mistakes_of(orchestrator.resume, first.id, settings)[0])
    assert len(orchestrator.runs()) == 1


@pytest.fixture
def paused(office):
    (office.folder / "rewards.py").write_text(REWARDS)
    run = orchestrator.launch(office.job, GRPO)
    office.pass_time(minutes=12)
    orchestrator.cancel(run.id)
    office.finish()
    return run


def stored_reward(run):
    with zipfile.ZipFile(io.BytesIO(open_store(run.store).get(USER_CODE))) as archive:
        return archive.read("rewards.py").decode()


def test_new_code_is_checked_and_may_bring_nothing_else_along(office, paused):
    def refusal():
        return str(mistakes_of(orchestrator.resume, paused.id, new_code=True)[0])

    assert "the code is as run" in refusal()
    (office.folder / "rewards.py").write_text("def says_is(:")
    assert "is not valid Python" in refusal()
    (office.folder / "rewards.py").write_text(REWARDS + "# mended\n")
    write_rows(office.folder / "rows.jsonl", ROWS[1:])
    assert "the data changed" in refusal()
    assert stored_reward(paused) == REWARDS


def test_new_code_that_the_record_never_heard_of_is_taken_back(office, paused, monkeypatch):
    def refuse(*_):
        raise OrchestrateError("cut off")

    (office.folder / "rewards.py").write_text(REWARDS + "# mended\n")
    with monkeypatch.context() as patch, pytest.raises(OrchestrateError, match="cut off"):  # noqa: PT012
        patch.setattr(LocalClient, "submit", refuse)
        orchestrator.resume(paused.id, new_code=True)
    orchestrator.resume(paused.id, as_launched=True)
    assert stored_reward(paused) == REWARDS


def test_a_stage_that_was_finished_with_new_code_is_not_trained_again(office):
    (office.folder / "rewards.py").write_text(REWARDS)
    office.job.write_text(office.job.read_text() + "stages: [{name: sft}, {name: grpo}]")
    settings = {f"stages.grpo.{key}": value for key, value in GRPO.items()}
    office.fate_of = lambda job: "user_error" if job.method == "grpo" else None
    grpo = orchestrator.pipeline(office.job, settings).stages[1]
    office.finish()
    office.fate_of = lambda job: None
    (office.folder / "rewards.py").write_text(REWARDS + "# mended\n")
    orchestrator.resume(grpo.id, new_code=True)
    office.finish()
    assert stored_reward(grpo).endswith("# mended\n")
    assert [stage.work for stage in orchestrator.pipeline_plan(office.job, settings).stages] == ["finished"] * 2


def with_optimizer_state(finished):
    """Give a simulated run the last checkpoint that a real trainer leaves."""
    store = open_store(finished.store)
    checkpoint = CheckpointRef(attempt=1, step=finished.step)
    upload_files(
        store, checkpoint.prefix, {OPTIMIZER: Path(__file__)}, finished.step, RunStore(store).task().fingerprint
    )


def test_more_steps_need_a_store_that_the_remote_controller_can_reach(office, monkeypatch):
    team = Team(office, monkeypatch)
    team.serve()
    first = orchestrator.launch(team.job, {"checkpoint.store": "mine"}, remote=False)
    office.restart()
    office.database = Database()
    office.finish()
    with_optimizer_state(orchestrator.status(first.id))
    (mistake,) = mistakes_of(orchestrator.resume, first.id, {"train.steps": 120}, remote=True)
    assert "the remote controller can't reach" in mistake.problem


def test_going_on_from_a_colleagues_run_is_asked_for_by_name_and_leaves_their_result_alone(office, monkeypatch):
    team = Team(office, monkeypatch)
    team.serve()
    first = orchestrator.launch(team.job)
    office.finish()
    job = office.database.get(first.id).job.changed("output.hub_repo", "ada/best")
    office.database.update(first.id, lambda run: run.but(workload=run.workload.but(job=job)))
    office.look()
    first = orchestrator.status(first.id)
    with_optimizer_state(first)
    job = write_job(team.be("bob"), "train: {steps: 10, max_length: 64}")

    assert "is not a folder" in mistakes_of(orchestrator.plan, job, {"model": "support"})[0].problem
    shown = run("launch", job, "--dry-run", "--set", "model=run:support").stdout
    assert f"It starts from run {first.id} (support, launched by ada)" in shown

    further = orchestrator.resume(first.id, {"train.steps": 120})
    assert (further.launched_by, Path(further.output_dir).is_relative_to(job.parent)) == ("bob", True)
    assert office.database.get(further.id).job.output.hub_repo is None

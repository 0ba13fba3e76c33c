import json
import shutil

import pytest

import orchestrator
from orchestrator.market.provider import Account
from orchestrator.market.settings import Settings
from orchestrator.results.delivery import deliver, run_id_in
from orchestrator.store.manifests import upload_folder
from orchestrator.store.records import CheckpointRef, EndReason
from orchestrator.store.run_store import result_prefix
from orchestrator_providers.local import Local
from tests.support.jobs import mistakes_of
from tests.support.office import Cloud, Trainee
from tests.support.world import World


@pytest.fixture
def world(tmp_path):
    world = World(tmp_path)
    world.look()
    world.save(10)
    world.save(20)
    return world


def test_an_unfinished_run_gives_the_adapter_of_its_newest_whole_checkpoint(world, tmp_path):
    world.store.store.put(CheckpointRef(attempt=1, step=20).prefix + "files/optimizer.pt", b"torn")
    assert deliver(world.run, world.store.store, tmp_path / "to") == 10
    assert sorted(path.name for path in (tmp_path / "to").iterdir()) == [
        "adapter_model.safetensors",
        "orchestrate.json",
    ]


def test_a_later_result_replaces_only_the_earlier_one(world, tmp_path):
    deliver(world.run, world.store.store, tmp_path / "out")
    (tmp_path / "out" / "notes.txt").write_text("mine")
    world.end(EndReason.SUCCEEDED)
    world.look()
    assert [(tmp_path / "out" / name).read_text() for name in ("adapter_model.safetensors", "notes.txt")] == [
        "step 100",
        "mine",
    ]


def test_a_folder_of_the_users_is_left_alone_and_the_run_still_succeeds(world, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "adapter_model.safetensors").write_text("mine")
    world.end(EndReason.SUCCEEDED)
    run = world.look()
    assert (run.state, run.delivered, "orchestrate fetch" in run.message) == ("succeeded", False, True)
    assert (tmp_path / "out" / "adapter_model.safetensors").read_text() == "mine"


def test_a_file_that_the_user_edited_is_kept_beside_the_new_one(world, tmp_path):
    deliver(world.run, world.store.store, tmp_path / "out")
    (tmp_path / "out" / "adapter_model.safetensors").write_text("edited")
    deliver(world.run, world.store.store, tmp_path / "out")
    assert (tmp_path / "out" / "adapter_model.safetensors.yours").read_text() == "edited"


def test_an_unfinished_adapter_does_not_replace_a_finished_one(world, tmp_path):
    unfinished = world.run
    world.end(EndReason.SUCCEEDED)
    world.look()
    assert "--to" in mistakes_of(deliver, unfinished, world.store.store, tmp_path / "out")[0].fix


def test_an_edited_file_behind_a_linked_subfolder_is_kept(world, tmp_path):
    (tmp_path / "result" / "sub").mkdir(parents=True)
    (tmp_path / "result" / "sub" / "a.txt").write_text("trained")
    world.end(EndReason.SUCCEEDED)
    upload_folder(world.store.store, result_prefix(1), tmp_path / "result", 100, world.run.fingerprint)
    world.look()
    (tmp_path / "out" / "sub").rename(tmp_path / "elsewhere")
    (tmp_path / "out" / "sub").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere" / "a.txt").write_text("edited")
    deliver(world.run, world.store.store, tmp_path / "out")
    assert [path.read_text() for path in sorted((tmp_path / "elsewhere").iterdir())] == ["trained", "edited"]


@pytest.mark.slow
def test_a_rehearsal_never_replaces_or_shadows_a_real_result(office):
    office.clouds["local"] = Cloud(office, Local(Account(Settings(), {}, "owner")).offers().offers)
    folder, runs = office.folder / "out" / "support", []
    for rehearse in (True, False, True):
        runs.append(orchestrator.launch(office.job, rehearse=rehearse).id)
        office.pass_time(minutes=60)
    assert (run_id_in(folder), run_id_in(folder.with_name("support-rehearsal"))) == (runs[1], runs[2])
    assert orchestrator.status(runs[2]).output_dir == f"{folder}-rehearsal"
    assert orchestrator.fetch("support", office.folder / "copy").id == runs[1]
    assert "is a rehearsal" in mistakes_of(orchestrator.fetch, runs[2], folder)[0].problem


@pytest.mark.slow
def test_the_later_launch_wins_the_folder_and_only_one_run_claims_it(office):
    folder = office.folder / "out" / "support"
    first = orchestrator.launch(office.job).id
    office.pass_time(minutes=60)
    slow = orchestrator.launch(office.job, ["train.steps=300"]).id
    office.pass_time(minutes=2)
    quick = orchestrator.launch(office.job).id
    office.pass_time(minutes=120)
    first, slow, quick = map(orchestrator.status, (first, slow, quick))
    assert (slow.ended_at > quick.ended_at, run_id_in(folder)) == (True, quick.id)
    assert (slow.delivered, slow.output_dir) == (True, f"{folder}-{slow.id}")
    assert (first.delivered, first.replaced_by) == (False, quick.id)
    assert f"fetch {first.id}" in orchestrator.why(first.id).command


@pytest.mark.slow
def test_an_adapter_whose_base_was_trained_again_is_refused_until_the_base_is_back(office, tiny_model, monkeypatch):
    def upload(trainee, prefix):
        """A whole model that differs from the last in a few bytes that a digest does not read, or an adapter."""
        shutil.rmtree(folder := office.folder / ".scratch", ignore_errors=True)
        shutil.copytree(tiny_model, folder)
        if trainee.task.job.tuning == "full":
            (folder / "more.safetensors").write_bytes(bytes(70_000) + trainee.task.run_id.encode() + bytes(2**23))
        else:
            config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "base_model_name_or_path": trainee.task.model}
            (folder / "adapter_config.json").write_text(json.dumps(config))
        upload_folder(trainee.run.store, prefix, folder, trainee.beat.step, trainee.task.fingerprint)

    def train(name, model, *more):
        run = orchestrator.launch(office.job, [f"model={model}", f"output.dir=out/{name}", *more]).id
        office.finish()
        return orchestrator.status(run)

    monkeypatch.setattr(Trainee, "_upload", upload)
    first = train("sft", tiny_model, "tuning=full")
    names = ("out/dpo", f"run:{train('dpo', 'out/sft').id}")
    assert all(orchestrator.plan(office.job, [f"model={name}"]).candidates for name in names)
    way_back = f"orchestrate fetch {first.id} --to {office.folder / 'out/sft'}"
    assert way_back in str(train("sft", tiny_model, "tuning=full").events)
    for name in names:
        (mistake,) = mistakes_of(orchestrator.plan, office.job, [f"model={name}"])
        assert ("has changed since the adapter" in mistake.problem, way_back in mistake.fix) == (True, True)
    orchestrator.fetch(first.id, office.folder / "out/sft")
    assert all(orchestrator.plan(office.job, [f"model={name}"]).candidates for name in names)

"""Ordinary histories in which files could go that must not."""

import json
import shutil
from pathlib import Path

import pytest

import orchestrator
from orchestrator import BadInput, OrchestrateError
from orchestrator.control.process import service
from orchestrator.store.manifests import delete_folder, upload_folder
from orchestrator.store.records import EndReason
from orchestrator.store.run_store import OPTIMIZER, result_prefix
from orchestrator.submit import training_further
from tests.support.command import run, run_json
from tests.support.stored_runs import cancelled, come_back_after, files_of, keep_for, kinds_of, store_of, succeeded

pytestmark = pytest.mark.slow

LAST_CHECKPOINT = "attempts/0001/checkpoints/0000000100/"


def replace_folder(office, run_id, prefix, *names):
    folder = office.folder / "replacement"
    shutil.rmtree(folder, ignore_errors=True)
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("12345678")
    delete_folder(store_of(office, run_id), prefix)
    upload_folder(store_of(office, run_id), prefix, folder, 100, office.database.get(run_id).fingerprint)


@pytest.mark.parametrize("is_launched_with_it", [True, False])
def test_never_holds_for_a_run_though_the_controller_reads_another_config(office, monkeypatch, is_launched_with_it):
    monkeypatch.chdir(office.folder)

    def use_the_named_config(is_named):
        monkeypatch.setenv("ORCHESTRATE_CONFIG", "named.yaml" if is_named else "")

    use_the_named_config(is_launched_with_it)
    keep_for("never")
    run_id = succeeded(office)
    use_the_named_config(not is_launched_with_it)
    come_back_after(office, days=100)
    assert run_json("gc", "--yes")["freed_bytes"] == 0
    assert "checkpoints" in kinds_of(office, run_id)
    use_the_named_config(is_launched_with_it)
    keep_for("90d")
    use_the_named_config(not is_launched_with_it)
    come_back_after(office, hours=1)
    assert "checkpoints" not in kinds_of(office, run_id)


def test_a_service_reads_the_config_of_the_shell_that_installed_it(office, monkeypatch):
    monkeypatch.chdir(office.folder)
    monkeypatch.setenv("ORCHESTRATE_CONFIG", "named.yaml")
    monkeypatch.setattr(service, "service_file", lambda: office.folder / "unit")
    assert str(office.folder / "named.yaml") in Path(service.install(start=False).file).read_text()


def test_a_run_is_not_trained_further_without_the_rows_that_expired_while_it_was_copied(office, monkeypatch):
    run_id = succeeded(office)
    replace_folder(office, run_id, LAST_CHECKPOINT, "adapter_model.safetensors", OPTIMIZER)
    copy_folder = training_further.copy_folder
    monkeypatch.setattr(
        training_further, "copy_folder", lambda *call: (copy_folder(*call), come_back_after(office, days=31))
    )
    with pytest.raises(BadInput, match=f"the checkpoints and rows of run {run_id} expired"):
        orchestrator.resume(run_id, ["train.steps=200"])
    assert [status.id for status in orchestrator.runs()] == [run_id]
    assert {path.parts[0] for path in stored_files(office)} == {run_id}


def stored_files(office):
    store = office.folder / "store"
    return [path.relative_to(store) for path in store.rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    ("result", "is_spared"),
    [
        (["scores.json", "training_args.bin"], False),
        (["model.onnx"], True),
        (["checkpoint/rng_state.pth"], False),
        (["checkpoint/rng_state.pth", "checkpoint/model.safetensors"], True),
    ],
)
def test_a_commands_checkpoints_stay_if_its_result_lacks_their_weights(office, result, is_spared):
    run_id = succeeded(office)
    office.database.update(run_id, lambda run: run.but(workload=run.workload.but(job=run.job.but(command="train"))))
    replace_folder(office, run_id, LAST_CHECKPOINT, "model.safetensors", "rng_state.pth")
    replace_folder(office, run_id, result_prefix(1), *result)
    come_back_after(office, days=100)
    inventory = run_json("gc", "--yes")
    assert (inventory["due_bytes"], inventory["stores"][0]["largest"][0]["expires_at"]) == (0, None)
    assert ("checkpoints" not in kinds_of(office, run_id)) == is_spared
    removal = run("rm", run_id, "--yes", expect=0 if is_spared else 2).output
    assert is_spared or "has its weights only in its checkpoints" in removal


def test_an_older_copy_of_the_database_removes_nothing_of_a_run_that_has_gone_on_since(office):
    run_id = cancelled(office)
    backup = office.database.get(run_id)
    orchestrator.resume(run_id)
    office.finish()
    office.database.update(run_id, lambda _: backup)
    before = files_of(office, run_id)
    with pytest.raises(OrchestrateError, match="orchestrate recover"):
        orchestrator.rm(run_id)
    assert (files_of(office, run_id), orchestrator.status(run_id).removed_at) == (before, None)


def test_an_only_result_on_a_disk_that_is_not_mounted_is_not_given_up(office):
    run_id = succeeded(office)
    shutil.rmtree(orchestrator.status(run_id).output_dir)
    (office.folder / "store").rename(office.folder / "unmounted")
    (office.folder / "store").mkdir()
    assert "mount its disk" in run("rm", run_id, "--yes", expect=2).output
    assert orchestrator.rm(run_id, force=True).freed_bytes == 0


def test_a_name_means_the_one_run_of_it_that_is_not_removed_yet(office):
    first, second = cancelled(office), cancelled(office)
    orchestrator.rm(second)
    assert [removed.id for removed in orchestrator.rm("support").runs] == [first]


RATES = {"train.learning_rate": [f"{number}e-4" for number in range(1, 5)]}


def test_a_sweep_is_refused_in_a_few_lines_however_many_trials_it_has(office):
    sweep = orchestrator.sweep(office.job, ["sweep.early_stop=false"], grid=RATES)
    with pytest.raises(BadInput) as going:
        orchestrator.rm(sweep.id)
    assert [mistake.problem for mistake in going.value.mistakes] == [f"{sweep.id} is still going"]
    office.finish()
    status = orchestrator.sweep_status(sweep.id)
    with pytest.raises(BadInput) as ended:
        orchestrator.rm(sweep.id)
    (mistake,) = ended.value.mistakes
    assert mistake.problem == f"the results of 3 trials that {sweep.id} did not choose exist only in the store"
    assert f"{status.best}, stays in {status.output_dir}" in mistake.fix
    shutil.rmtree(status.output_dir)
    with pytest.raises(BadInput, match=f"the result of run {status.best} exists only in the store") as lost:
        orchestrator.rm(sweep.id)
    assert "stays in" not in str(lost.value)
    assert run("rm", sweep.id, "--force", "--yes").output.count("Forced") == 2


def test_a_sweep_chooses_the_best_of_the_trials_that_are_not_removed(office):
    office.loss_of = lambda job: job.train.learning_rate * 1000
    sweep = orchestrator.sweep(office.job, ["sweep.parallel=1", "sweep.early_stop=false"], grid=RATES)
    office.pass_time(minutes=30)
    best, next_best, *_ = orchestrator.runs()
    assert best.state == "succeeded"
    orchestrator.rm(best.id, force=True)
    office.finish()
    status = orchestrator.sweep_status(sweep.id)
    assert (status.best, status.delivered) == (next_best.id, True)
    assert f"The best is {next_best.id}" in json.dumps(office.alerts())
    orchestrator.rm(next_best.id)
    assert orchestrator.sweep_status(sweep.id).best == next_best.id


def test_a_sweep_whose_only_success_was_removed_says_so(office):
    sweep = orchestrator.sweep(office.job, ["sweep.parallel=1"], grid=RATES)
    office.pass_time(minutes=28)
    office.fate_of = lambda job: EndReason.USER_ERROR
    orchestrator.rm(orchestrator.runs()[0].id, force=True)
    office.finish()
    status = orchestrator.sweep_status(sweep.id)
    assert (status.state, status.best) == ("failed", None)
    assert status.message == "The trials that succeeded were removed, so none was chosen."


def test_a_forced_run_whose_machine_has_just_succeeded_unseen_is_removed_all_the_same(office):
    run_id = orchestrator.launch(office.job).id
    office.pass_time(minutes=1)
    office.pass_time(minutes=40, watched=False)
    (removed,) = orchestrator.rm(run_id, force=True).runs
    assert (removed.problem, kinds_of(office, run_id), office.machines) == (None, {"records"}, {})

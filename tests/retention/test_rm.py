"""`orchestrate rm`."""

import shutil
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest

import orchestrator
from orchestrator import BadInput, OrchestrateError
from orchestrator.reports.html import as_html
from orchestrator.retention import deleting
from orchestrator.retention.contents import kind_of
from orchestrator.retention.requests import RemoveRuns
from orchestrator.state.database import Database
from orchestrator.store.base import StoreUnavailable
from orchestrator.store.folder import FolderStore
from orchestrator.store.manifests import StoredFolder, is_complete
from orchestrator.store.records import EndReason, Hold, Outcome
from orchestrator.store.run_store import RunStore
from orchestrator.web.routes import page_at
from tests.support.command import run, run_json
from tests.support.jobs import write_rows
from tests.support.stored_runs import cancelled, come_back_after, files_of, kinds_of, store_of, succeeded
from tests.support.team import Team
from tests.support.training import PAIRS
from tests.support.world import Crash, World

pytestmark = pytest.mark.slow

WEIGHTS = "adapter_model.safetensors"
RATES = {"train.learning_rate": ["1e-4", "2e-4"]}


def refusal(*references, **options):
    with pytest.raises(BadInput) as refused:
        orchestrator.rm(references, **options)
    return str(refused.value)


def is_only_a_record(office, run_id):
    return kinds_of(office, run_id) == {"records"} and len(files_of(office, run_id)) == 3


def test_the_files_go_and_the_record_the_costs_and_the_delivered_result_stay(office):
    run_id, neighbour = succeeded(office), succeeded(office, "name=other")
    before, theirs, report = files_of(office, run_id), files_of(office, neighbour), run_json("report")
    removed = run_json("rm", run_id, "--yes")
    left = files_of(office, run_id)
    assert removed["freed_bytes"] == sum(size for key, size in before.items() if key not in left) > 10_000
    assert is_only_a_record(office, run_id)
    assert files_of(office, neighbour) == theirs
    assert run_json("report") == report
    status = orchestrator.status(run_id)
    assert (status.state, status.removed_at, status.usd > 0) == ("succeeded", office.now, True)
    assert Path(status.output_dir, WEIGHTS).read_text() == run_id
    assert run_json("rm", run_id)["freed_bytes"] == 0


def test_it_asks_first(office, monkeypatch):
    run_id = succeeded(office)
    before = files_of(office, run_id)
    assert "pass --yes" in run("rm", run_id, expect=2).output
    assert "pass --yes" in run("rm", run_id, "--force", expect=2).output
    monkeypatch.setattr(
        "orchestrator.cli.views.storage.sys", SimpleNamespace(stdin=SimpleNamespace(isatty=lambda: True))
    )
    monkeypatch.setattr("typer.confirm", lambda question, err: False)
    assert "Nothing was removed." in run("rm", run_id, expect=1).output
    assert (files_of(office, run_id), orchestrator.status(run_id).removed_at) == (before, None)


def test_every_command_that_needs_its_files_says_when_it_was_removed(office):
    run_id = succeeded(office)
    orchestrator.rm(run_id)
    when = f"removed on {office.now:%Y-%m-%d at %H:%M}"
    for command in (
        ["fetch", run_id],
        ["fetch", run_id, "--step", "100"],
        ["logs", run_id],
        ["metrics", run_id],
        ["resume", run_id],
        ["resume", run_id, "--set", "train.steps=200"],
        ["resume", office.folder / "store" / run_id],
        ["try", run_id, "Hello"],
        ["chat", run_id],
        ["eval", run_id],
        ["serve", run_id],
        ["publish", run_id, "--repo", "acme/support"],
        ["export", "gguf", run_id, "--to", office.folder / "gguf"],
        ["launch", office.job, "--set", f"model=run:{run_id}", "--yes"],
    ):
        assert when in run(*command, expect=2).output, command
    for command in (["status", run_id], ["why", run_id], ["report", "--format", "html"]):
        assert when in run(*command).output, command
    for path in (f"/runs/{run_id}", f"/runs/{run_id}/logs"):
        assert when in as_html(page_at(office.database, path, {})), path
    assert Path(orchestrator.status(run_id).output_dir, WEIGHTS).exists()


SPOILED = {
    "no longer holds it": shutil.rmtree,
    f"lacks {WEIGHTS}": lambda folder: (folder / WEIGHTS).unlink(),
    f"has a changed {WEIGHTS}": lambda folder: (folder / WEIGHTS).write_text("x" * (folder / WEIGHTS).stat().st_size),
}


@pytest.mark.parametrize("fault", SPOILED)
def test_a_result_whose_delivered_copy_is_not_whole_is_refused_until_the_advice_is_followed(office, fault, monkeypatch):
    monkeypatch.chdir(office.folder)
    run_id = succeeded(office)
    SPOILED[fault](Path(orchestrator.status(run_id).output_dir))
    problem = refusal(run_id)
    assert fault in problem
    run(*problem.split("`")[1].split()[1:])
    assert orchestrator.rm(run_id).freed_bytes


def test_a_result_that_another_has_replaced_or_that_is_only_a_link_into_the_store_is_refused(office):
    first, second = succeeded(office), succeeded(office)
    assert f"holds the result of run {second}" in refusal(first)
    delivered = Path(orchestrator.status(second).output_dir, WEIGHTS)
    delivered.unlink()
    delivered.symlink_to(office.folder / "store" / second / "attempts/0001/result/files" / WEIGHTS)
    assert "only in the store" in refusal(second)
    assert orchestrator.rm(first, force=True).freed_bytes


def test_a_published_result_may_go_only_while_the_hub_has_its_commit(office, hub):
    run_id = succeeded(office)
    url = orchestrator.publish(run_id, "acme/support").url
    shutil.rmtree(orchestrator.status(run_id).output_dir)
    hub.down = True
    assert f"{url} could not be read" in refusal(run_id)
    hub.down = False
    commits = hub.folder / "models/acme/support.commits"
    history = commits.read_text()
    commits.write_text("Super-squash\n")
    assert f"{url} has no commit of this run" in refusal(run_id)
    commits.write_text(history)
    shown = []
    orchestrator.rm(run_id, review=shown.extend)
    assert [run.result_at for run in shown] == [url]
    assert (hub.folder / "models/acme/support" / WEIGHTS).exists()


def test_what_changes_while_the_user_is_asked_is_not_lost(office):
    replaced = succeeded(office)
    assert "just been replaced" in refusal(replaced, review=lambda _: succeeded(office))
    resumed = cancelled(office, "name=resumed")
    with pytest.raises(OrchestrateError, match="resumed meanwhile"):
        orchestrator.rm(resumed, force=True, review=lambda _: (orchestrator.resume(resumed), office.finish()))
    settings = [f"model=run:{resumed}", "name=child"]
    assert "starts from it" in refusal(resumed, review=lambda _: orchestrator.launch(office.job, settings))
    assert not any(run.removed_at for run in orchestrator.runs())


def test_one_refusal_keeps_all_and_a_name_of_several_runs_is_not_guessed(office):
    fine, going = succeeded(office), orchestrator.launch(office.job).id
    assert f"run {going} is still going" in refusal(fine, going)
    assert "is the name of 2 runs" in refusal("support", force=True)
    assert "no run has the id or name" in refusal(fine, "")
    assert not any(run.removed_at for run in orchestrator.runs())


def test_a_forced_live_run_loses_its_machine_before_any_file(office, monkeypatch):
    run_id = orchestrator.launch(office.job).id
    office.pass_time(minutes=12)
    machines_at_deletes = []
    delete_keys = deleting._delete_keys
    monkeypatch.setattr(
        deleting, "_delete_keys", lambda *call: (machines_at_deletes.append(len(office.machines)), delete_keys(*call))
    )
    assert run_json("rm", run_id, "--force", "--yes")["freed_bytes"] > 10_000
    assert set(machines_at_deletes) == {0}
    office.pass_time(minutes=30)
    assert is_only_a_record(office, run_id)
    status = orchestrator.status(run_id)
    assert (status.state, status.usd > 0, len(office.launched)) == ("cancelled", True, 1)


def test_files_stay_while_a_machine_cannot_be_deleted_and_go_when_it_has(office, monkeypatch):
    run_id = orchestrator.launch(office.job, ["train.steps=5000"]).id
    office.pass_time(minutes=12)
    with monkeypatch.context() as stuck:
        stuck.setattr(office.clouds["aws"], "terminate", lambda name: None)
        stuck.setattr(next(iter(office.machines.values())), "work", lambda: False)
        assert "may still be billed" in run("rm", run_id, "--force", "--yes", expect=1).output
    assert "checkpoints" in kinds_of(office, run_id)
    office.finish()
    assert (office.machines, is_only_a_record(office, run_id)) == ({}, True)


def test_a_run_that_another_starts_from_or_is_to_score_goes_only_with_that(office):
    first = succeeded(office)
    second = succeeded(office, "name=second", f"model=run:{first}")
    assert f"run {second} starts from it" in refusal(first)

    def while_it_scores(evaluation):
        assert f"run {evaluation.id} has yet to score it" in refusal(second)

    orchestrator.evaluate(
        second,
        scorers=["exact_match"],
        rent=True,
        rehearse=False,
        follow=while_it_scores,
        overrides=["checkpoint.store=store"],
    )
    assert len(orchestrator.rm([first, second]).runs) == 2


def test_a_run_that_was_trained_further_or_on_has_its_own_copies(office):
    first = succeeded(office)
    second = orchestrator.launch(office.job, ["name=second", f"model=run:{first}"]).id
    theirs = files_of(office, second)
    orchestrator.rm(first, force=True)
    assert theirs.items() <= files_of(office, second).items()
    office.finish()
    assert orchestrator.status(second).state == "succeeded"


def test_a_sweep_is_refused_until_it_has_chosen_and_forcing_it_ends_it(office):
    sweep = orchestrator.sweep(office.job, ["sweep.parallel=1"], grid=RATES)
    office.pass_time(minutes=30)
    done = next(run.id for run in orchestrator.runs() if run.state == "succeeded")
    assert f"{sweep.id} has yet to choose" in refusal(done)
    removed = orchestrator.rm(sweep.id, force=True)
    office.finish()
    assert (orchestrator.sweep_status(sweep.id).state, office.machines) == ("cancelled", {})
    assert [is_only_a_record(office, run.id) for run in removed.runs] == [True, True]
    again = orchestrator.sweep(office.job, grid=RATES)
    office.finish()
    assert (again.reused, orchestrator.sweep_status(again.id).delivered) == ((), True)


def test_a_sweep_goes_on_without_a_trial_that_was_forced_out(office):
    sweep = orchestrator.sweep(office.job, ["sweep.parallel=2", "sweep.budget=5"], grid=RATES)
    office.pass_time(minutes=12)
    out, other = (run.id for run in orchestrator.runs())
    orchestrator.rm(out, force=True)
    office.finish()
    assert (orchestrator.sweep_status(sweep.id).best, is_only_a_record(office, out)) == (other, True)


def test_a_sweep_does_not_take_the_trials_that_an_earlier_one_has_paid_for(office):
    orchestrator.sweep(office.job, grid=RATES)
    office.finish()
    later = orchestrator.sweep(office.job, grid={"train.learning_rate": ["1e-4", "3e-4"]})
    office.finish()
    (removed,) = orchestrator.rm(later.id, force=True).runs
    assert removed.id not in later.reused


def test_a_pipeline_goes_as_a_whole_and_is_then_trained_anew(office):
    write_rows(office.folder / "pairs.jsonl", PAIRS)
    office.job.write_text(office.job.read_text() + "stages: [{name: sft}, {name: dpo, data: {train: pairs.jsonl}}]\n")
    pipeline = orchestrator.pipeline(office.job)
    sft, dpo = (stage.id for stage in pipeline.stages)
    assert f"{pipeline.id} is still going" in refusal(sft)
    office.finish()
    assert f"name it by its id: {pipeline.id}" in refusal("support")
    assert f"run {dpo} starts from it" in refusal(sft)
    assert refusal(pipeline.id).startswith(f"the result of run {sft} exists only in the store")
    assert [run.id for run in orchestrator.rm(pipeline.id, force=True).runs] == [sft, dpo]
    assert "was removed on" in run("status", pipeline.id).output
    again = orchestrator.pipeline(office.job)
    office.finish()
    assert {stage.id for stage in again.stages}.isdisjoint({sft, dpo})
    assert orchestrator.pipeline_status(again.id).state == "succeeded"


def test_a_schedule_keeps_its_last_good_run_and_the_run_that_it_starts_from(office):
    base = succeeded(office, "name=base")
    orchestrator.schedule_add("nightly", office.job, [f"model=run:{base}"], cron="0 13 * * *", tz="UTC")
    assert "the schedule nightly starts each night from it" in refusal(base)
    office.pass_time(hours=2)
    champion = orchestrator.runs()[-1].id
    assert "it is the last good run of the schedule nightly" in refusal(champion)
    orchestrator.schedule_remove("nightly")
    assert len(orchestrator.rm([base, champion]).runs) == 2


def test_a_run_that_another_computer_has_taken_over_stays_whatever_is_forced(office):
    run_id = cancelled(office)
    RunStore(store_of(office, run_id)).claim("theirs")
    before = files_of(office, run_id)
    assert "another computer has taken" in refusal(run_id, force=True)
    assert (files_of(office, run_id), orchestrator.status(run_id).removed_at) == (before, None)


def test_nothing_is_deleted_that_is_not_the_runs_own(office):
    run_id, neighbour = succeeded(office), succeeded(office, "name=other")
    folder, precious = office.folder / "store" / run_id, office.folder / "precious"
    precious.mkdir()
    (precious / "weights").write_text("mine")
    (folder / "notes.txt").write_text("mine")
    (folder / "attempts/0001/linked").symlink_to(precious)
    (folder / "attempts/0001/weights").symlink_to(precious / "weights")
    (folder / "attempts/0001/.partial-1").write_text("of a writer that was killed")
    orchestrator.rm(run_id)
    assert [path.read_text() for path in (folder / "notes.txt", precious / "weights")] == ["mine", "mine"]
    assert [path.name for path in (folder / "attempts/0001").iterdir()] == ["linked"]
    for wrong in (office.folder / "store", office.folder / "store" / run_id):
        office.database.update(neighbour, lambda stored, wrong=wrong: stored.but(store_url=wrong.as_uri()))
        with pytest.raises(OrchestrateError, match=f"does not hold run {neighbour}"):
            orchestrator.rm(neighbour, force=True)
    assert {kind_of(key) for key in ("attempts/0001/../../x/a", "attempts//a", "bundle/./a", "bundle/")} == {"other"}


def test_a_store_that_cannot_be_read_is_an_error_and_a_folder_deleted_by_hand_is_not(office):
    run_id = succeeded(office)
    (office.folder / "store").rename(office.folder / "unmounted")
    assert "Nothing was removed" in run("rm", run_id, "--yes", "--force", expect=1).output
    (office.folder / "store").mkdir()
    assert run_json("rm", run_id, "--yes")["freed_bytes"] == 0
    assert orchestrator.status(run_id).removed_at


@pytest.mark.parametrize("finisher", ["rm", "gc", "controller"])
def test_cut_off_at_any_write_it_leaves_no_broken_manifest_and_is_finished_later(office, monkeypatch, finisher):
    for writes in range({"rm": 0, "gc": 1, "controller": 2}[finisher], 100, 3):
        run_id = succeeded(office)
        store, fingerprint = store_of(office, run_id), office.database.get(run_id).fingerprint
        with monkeypatch.context() as dying:
            die_after(writes, dying)
            try:
                orchestrator.rm(run_id)
                break
            except Crash:
                assert orchestrator.status(run_id).removed_at
        prefixes = [key.removesuffix("manifest.json") for key in store.list("") if key.endswith("/manifest.json")]
        assert all(is_complete(StoredFolder(store, prefix, fingerprint)) for prefix in prefixes)
        if finisher == "controller":
            come_back_after(office, seconds=1)
        else:
            run(finisher, *([run_id] if finisher == "rm" else []), "--yes")
        assert kinds_of(office, run_id) == {"records"}
        assert not store.list("attempts/")
    assert 10 < writes < 90


def die_after(writes, monkeypatch):
    left = iter(range(writes))
    write, delete_many = FolderStore._write, FolderStore.delete_many

    def survive():
        if next(left, None) is None:
            raise Crash

    def one_by_one(store, keys):
        for key in keys:
            survive()
            delete_many(store, [key])

    monkeypatch.setattr(FolderStore, "_write", lambda *call: (survive(), write(*call)))
    monkeypatch.setattr(FolderStore, "delete_many", one_by_one)


def test_a_store_that_fails_midway_is_reported_and_the_other_runs_still_go(office, monkeypatch):
    first, second = succeeded(office), succeeded(office, "name=second")
    delete_many = FolderStore.delete_many

    def refusing(store, keys):
        if first in store.url:
            raise StoreUnavailable("access is denied")
        delete_many(store, keys)

    monkeypatch.setattr(FolderStore, "delete_many", refusing)
    removed = run_json("rm", first, second, "--yes", expect=1)
    assert [run["problem"] for run in removed["runs"]] == ["access is denied", None]


@pytest.mark.parametrize("has_its_mark", [True, False])
def test_its_costs_and_its_removal_survive_recovery_on_a_new_computer(office, home, monkeypatch, has_its_mark):
    run_id, kept = succeeded(office), cancelled(office)
    orchestrator.rm(run_id)
    before = orchestrator.status(run_id)
    spent = office.database.month(100, office.now).spent
    new_home = office.folder / "new"
    new_home.mkdir()
    monkeypatch.setenv("ORCHESTRATE_HOME", str(new_home))
    store = ["--store", office.folder / "store"]
    if has_its_mark:
        shutil.copy(home / "owner", new_home)
    else:
        assert run_json("recover", *store)["runs"] == []
    recovered = run("recover", *store, *([] if has_its_mark else ["--all"])).output
    assert "Recovered 2 runs" in recovered
    assert f"Run {run_id} was removed on" in recovered
    after = orchestrator.status(run_id)
    assert (after.usd, after.state, after.removed_at) == (before.usd, "succeeded", before.removed_at)
    assert Database().month(100, office.now).spent == pytest.approx(spent)
    if not has_its_mark:
        assert "another computer has taken" in refusal(kept, force=True)


def test_with_a_remote_controller_the_whole_team_sees_who_removed_it(office, monkeypatch):
    team = Team(office, monkeypatch)
    team.serve()
    done = orchestrator.launch(team.job).id
    office.finish()
    assert "has not got it" in refusal(done)
    orchestrator.fetch(done)
    assert orchestrator.rm(done).freed_bytes
    going = orchestrator.launch(team.job, ["name=long", "train.steps=5000"]).id
    office.pass_time(minutes=12)
    team.be("bob")
    assert "name it by its id" in refusal("long", force=True)
    assert orchestrator.rm(going, force=True).freed_bytes
    team.serve()
    assert "by ada" in run("fetch", done, expect=2).output
    assert "by bob" in run("logs", going, expect=2).output
    assert (office.machines, kinds_of(office, done), kinds_of(office, going)) == ({}, {"records"}, {"records"})
    assert all(office.database.get(run_id).removed.is_done for run_id in (done, going))


def test_a_machine_that_has_been_passed_on_is_left_to_the_trial_that_has_it(office):
    office.machines_wait = True
    sweep = orchestrator.sweep(office.job, ["sweep.parallel=1"], grid=RATES)
    while not any(run.current and run.current.rental.inherited for run in office.database.all()):
        office.pass_time(minutes=1)
    first, second = (run.id for run in orchestrator.runs())
    assert f"run {second} is taking over its machine" in refusal(first)
    office.pass_time(minutes=3)
    orchestrator.rm(first, force=True)
    assert len(office.machines) == 1
    office.finish()
    assert (orchestrator.status(second).state, len(office.launched), office.machines) == ("succeeded", 1, {})
    assert orchestrator.sweep_status(sweep.id).delivered


def test_a_failed_machine_that_is_held_is_refused_and_forcing_it_ends_the_hold(tmp_path):
    world = World(tmp_path, limits={"hold_on_failure": "15m"})
    world.live(1)
    until = world.now + timedelta(minutes=15)
    heartbeat = world.beat(is_last=True, hold=Hold(until=until, unconfirmed_until=until))
    world.store.write_outcome(1, Outcome(at=world.now, reason=EndReason.USER_ERROR, heartbeat=heartbeat))
    assert (world.live(1).state, len(world.cloud.running)) == ("failed", 1)
    with pytest.raises(BadInput, match="still has a machine"):
        RemoveRuns(runs={"run": 0}).apply(world.database, world.now)
    RemoveRuns(runs={"run": 0}, force=True).apply(world.database, world.now)
    assert (world.live(1).settled, world.cloud.running) == (True, {})

"""Sweeps and schedules under a remote controller."""

import shutil
from datetime import timedelta

import pytest

import orchestrator
from orchestrator.market.hosting import ControllerHost
from tests.support.command import run_json
from tests.support.jobs import ROWS, mistakes_of, write_rows

GRID = ("--grid", "train.learning_rate=1e-4,3e-4")


def add(team, *overrides, **rules):
    return orchestrator.schedule_add("nightly", team.job, overrides, **{"cron": "0 2 * * *", "tz": "UTC", **rules})


def test_a_sweeps_best_comes_to_whoever_started_it_and_a_colleague_pays_for_no_trial_again(team, office):
    office.loss_of = lambda job: 1 + job.train.learning_rate
    sweep = run_json("sweep", team.job, *GRID, "--yes")
    assert (sweep["state"], sweep["delivered"]) == ("succeeded", True)
    assert (team.job.parent / "out/support/adapter_model.safetensors").read_text() == sweep["best"]

    work = team.be("bo")
    assert not orchestrator.sweep_status(sweep["id"]).delivered
    for name in ("job.yaml", "rows.jsonl"):
        shutil.copy(team.job.with_name(name), work)
    again = run_json("sweep", "job.yaml", *GRID, "--yes")
    assert (again["best"], again["usd"], len(office.launched)) == (sweep["best"], 0, 2)
    assert (work / "out/support/adapter_model.safetensors").read_text() == sweep["best"]


def test_a_colleague_cancels_a_sweep_and_it_goes_on_when_it_is_started_again(team, office):
    sweep = run_json("sweep", team.job, *GRID, "--yes", "--detach")
    office.pass_time(minutes=12)
    team.be("bo")
    assert run_json("cancel", sweep["id"])["state"] == "cancelled"
    team.be("ada")
    again = run_json("sweep", team.job, *GRID, "--yes")
    assert {each["id"] for each in again["runs"]} == {each["id"] for each in sweep["runs"]}
    assert all(status.attempts[-1].resumed_from > 0 for status in orchestrator.runs())


def test_nights_run_and_are_pushed_with_the_laptop_gone_and_with_its_owners_secrets(team, office, monkeypatch):
    pushed = []
    monkeypatch.setattr("orchestrator.results.publication.check_access", lambda *_, **__: None)
    monkeypatch.setattr(
        "orchestrator.results.publication.push",
        lambda _, __, environment, **___: pushed.append(environment["HF_TOKEN"]),
    )
    monkeypatch.setenv("HF_TOKEN", "the token of ada")
    added = add(team, "output.hub_repo=acme/support")
    assert (added.controller, added.added_by, added.warnings) == ("remote", "ada", ())
    assert "copy of the job's 2 local files" in added.notes[-1]
    monkeypatch.delenv("HF_TOKEN")
    shutil.rmtree(office.folder / "ada")
    work = team.be("bo")
    office.pass_time(hours=20)
    team.serve()
    office.pass_time(hours=24)

    nights = orchestrator.schedule_history("nightly")
    assert [(night.state, night.published) for night in nights] == [("passed", True)] * 2
    assert pushed == ["the token of ada"] * 2
    assert {status.launched_by for status in orchestrator.runs()} == {"ada"}
    assert orchestrator.fetch(nights[-1].run).dir == str(work / "out/support")


def test_a_colleague_runs_pauses_and_removes_a_schedule(team, office):
    add(team)
    team.be("bo")
    night = run_json("schedule", "run", "nightly", "--yes")
    assert (night["state"], orchestrator.status(night["run"]).launched_by) == ("passed", "bo")
    assert orchestrator.schedule_pause("nightly").paused
    office.pass_time(hours=24)
    assert len(orchestrator.schedule_history("nightly")) == 1
    orchestrator.schedule_remove("nightly")
    assert (orchestrator.schedule_list(), list(team.store.glob("controller/files/*"))) == ([], [])


def test_edited_files_count_once_the_schedule_is_replaced(team, office):
    add(team, skip_unchanged=True)
    office.pass_time(hours=20)
    write_rows(team.job.with_name("rows.jsonl"), ROWS[:-1])
    office.pass_time(hours=24)
    add(team, skip_unchanged=True, replace=True)
    office.pass_time(hours=24)
    assert [night.state for night in orchestrator.schedule_history("nightly")] == ["passed", "skipped", "passed"]
    assert len(list(team.store.glob("controller/files/*"))) == 1


def test_data_above_the_job_file_travels_with_it(team, office):
    team.job.with_name("rows.jsonl").rename(team.job.parent.parent / "rows.jsonl")
    add(team, "data.train=../rows.jsonl")
    shutil.rmtree(office.folder / "ada")
    team.be("bo")
    office.pass_time(hours=20)
    assert [night.state for night in orchestrator.schedule_history("nightly")] == ["passed"]


def test_a_schedule_that_could_not_start_on_the_controller_is_refused(team):
    (absolute,) = mistakes_of(add, team, f"data.train={team.job.with_name('rows.jsonl')}")
    (unset,) = mistakes_of(add, team, "secrets=WANDB_API_KEY")
    assert "would lead nowhere on the remote controller" in absolute.problem
    assert "WANDB_API_KEY is not set" in unset.problem
    assert orchestrator.schedule_list() == []


def test_files_that_were_changed_in_the_store_are_not_trained_on(team, office):
    add(team)
    (rows,) = team.store.glob("controller/files/*/files/rows.jsonl")
    write_rows(rows, ROWS[:-1])
    office.pass_time(hours=20)
    (night,) = orchestrator.schedule_history("nightly")
    assert (night.state, "damaged in the store" in night.reason, office.launched) == ("not_started", True, [])


class Host(ControllerHost):
    def __init__(self, team):
        self.team, self.wishes = team, []

    def start(self):
        if not self.team.controller:
            self.team.serve()

    def wake_at(self, moment):
        self.wishes.append(moment)


@pytest.fixture
def host(team, office, monkeypatch):
    monkeypatch.setattr(Host, "__abstractmethods__", frozenset())
    host = Host(team)
    monkeypatch.setattr(office.clouds["aws"], "controller_host", lambda store_url: host)
    team.controller.mailbox.set_host("aws")
    return host


def test_a_hosted_controller_leaves_when_idle_and_the_next_command_or_due_time_brings_it_back(team, office, host):
    due = add(team).next[0]
    assert not team.controller.leave_if_idle()
    office.pass_time(minutes=6)
    assert team.controller.leave_if_idle()
    assert host.wishes == [due]
    team.stop()
    assert orchestrator.schedule_list()[0].warnings == ()
    assert team.controller is None, "reading starts nothing"

    orchestrator.launch(team.job)
    office.pass_time(minutes=10)
    assert not team.controller.leave_if_idle(), "a run is going"
    office.pass_time(until=due - timedelta(minutes=10))
    assert not team.controller.leave_if_idle(), "a night is near"


def test_a_command_starts_a_hosted_controller_that_has_died_with_a_run_going(team, office, host, caplog):
    orchestrator.launch(team.job)
    team.stop()
    office.pass_time(minutes=5)
    orchestrator.runs()
    assert "Nothing has come from the remote controller" in caplog.text
    assert team.controller


def test_a_program_stays_executable_in_a_schedules_copy(team, office):
    for name, mode in {"train.sh": 0o755, "notes.txt": 0o644}.items():
        team.job.with_name(name).write_text("#!/bin/sh\n")
        team.job.with_name(name).chmod(mode)
    team.job.write_text("name: own\ncommand: ./train.sh\nresources: {vram: 8GiB}\n")
    office.pass_time(until=add(team).next[0] + timedelta(seconds=1), watched=False)
    office.look()
    (folder,) = office.folder.glob("server1/schedule-files/*")
    assert [path.name for path in folder.iterdir() if path.stat().st_mode & 0o100] == ["train.sh"]


def test_a_removed_night_does_not_come_back_under_the_next_controller(team, office):
    office.pass_time(until=add(team).next[0] + timedelta(minutes=8))
    team.serve()
    office.finish()
    orchestrator.schedule_remove("nightly")
    team.serve()
    assert office.database.query("SELECT * FROM nights") == []


def test_a_schedule_whose_controller_has_left_for_good_can_move_to_this_computer(team, office):
    launched = orchestrator.launch(team.job)
    office.finish()
    add(team)
    team.controller.publisher.publish(has_left=True)
    team.stop()
    orchestrator.schedule_remove("nightly")
    add(team, remote=False)
    team.serve()
    assert (office.database.query("SELECT * FROM schedules"), office.database.has(launched.id)) == ([], True)
    assert [schedule.name for schedule in orchestrator.schedule_list()] == ["nightly"]


def write_mix(team):
    write_rows(team.job.with_name("notes.jsonl"), [{"text": f"note {n}"} for n in range(60)])
    return "data.train=[{path: rows.jsonl, weight: 2}, {path: notes.jsonl, weight: 1}]"


def test_every_source_of_a_mix_travels_with_its_schedule(team, office):
    added = add(team, write_mix(team))
    assert "copy of the job's 3 local files" in added.notes[-1]
    shutil.rmtree(office.folder / "ada")
    team.be("bo")
    office.pass_time(hours=20)
    (night,) = orchestrator.schedule_history("nightly")
    assert night.state == "passed"
    (rows,) = team.store.rglob(f"{night.run}/bundle/train.jsonl")
    assert [line[2:6] for line in rows.read_text().splitlines()] == ["prom"] * 24 + ["text"] * 12


def test_a_sweep_varies_the_weight_of_one_source(team, office):
    office.loss_of = lambda job: 1 / job.data.sources[1].weight
    sweep = run_json("sweep", team.job, "--set", write_mix(team), "--grid", "data.train.notes.weight=1,4", "--yes")
    compared = orchestrator.compare([run["id"] for run in sweep["runs"]])
    assert [run.settings for run in compared.runs] == [{"data.train.notes.weight": weight} for weight in "41"]
    sizes = {len(rows.read_text().splitlines()) for rows in team.store.rglob("bundle/train.jsonl")}
    assert sizes == {36, 72}

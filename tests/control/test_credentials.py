"""A run or a schedule uses the accounts that it was created with, whatever commands come later."""

import os

import pytest

import orchestrator
from orchestrator.control.process.credentials import KEPT_S, Credentials
from orchestrator.market.accounts import Accounts
from orchestrator.market.binding import Binding
from tests.support.office import Cloud
from tests.support.world import World

MINE = {"RUNPOD_API_KEY": "my-runpod-key", "AWS_PROFILE": "mine", "API": "my-api-secret", "PATH": "/mine"}
THEIRS = {
    "RUNPOD_API_KEY": "their-runpod-key",
    "API": "their-api-secret",
    "ORCHESTRATE_OFFLINE": "1",
    "PATH": "/theirs",
    "AWS_ACCESS_KEY_ID": "THEIRS",
    "AWS_SECRET_ACCESS_KEY": "their-aws-key",
    "GITHUB_TOKEN": "their-token",
}


def binding_of(environment):
    return Binding.of(Accounts(environment), ["runpod"], "s3://bucket/run", ["API"])


def test_another_shells_logins_and_switches_never_take_the_place_of_its_own():
    binding, credentials = binding_of(MINE), Credentials()
    credentials.hear(THEIRS)
    environment = credentials.of_schedule("nightly", binding)
    assert (environment, binding.lacking(environment)) == (
        {"AWS_PROFILE": "mine", "PATH": "/theirs"},
        ("RUNPOD_API_KEY",),
    )
    for shell in (MINE, THEIRS):
        credentials.hear(shell)
        assert credentials.of_schedule("nightly", binding) == MINE | {"PATH": "/theirs"}
    assert "my-" not in binding.model_dump_json()


def test_the_controllers_file_adds_accounts_and_replaces_none():
    file = {name: value for name, value in THEIRS.items() if name.startswith(("AWS", "RUNPOD", "GITHUB"))}
    environment = Credentials(file, file).of_schedule("nightly", binding_of(MINE))
    assert environment == {"AWS_PROFILE": "mine", "GITHUB_TOKEN": "their-token"}
    with_logins_in_files = Credentials(file | {"HOME": "/theirs"}, file).of_schedule(
        "nightly", binding_of({"HOME": "/mine"})
    )
    assert with_logins_in_files == {"HOME": "/mine", "GITHUB_TOKEN": "their-token"}


def test_a_schedule_of_the_first_release_keeps_to_the_first_keys_that_it_gets():
    for credentials in (Credentials(), Credentials(MINE)):
        credentials.hear(MINE)
        credentials.hear(THEIRS)
        environment = credentials.of_schedule("nightly", None)
        assert (environment.items() >= MINE.items(), "AWS_ACCESS_KEY_ID" in environment) == (True, False)
        assert "ORCHESTRATE_OFFLINE" not in environment


def test_the_secrets_of_what_is_over_are_forgotten():
    now = [0.0]
    credentials = Credentials(clock=lambda: now[0])
    credentials.hear(MINE | {"SLACK_TOKEN": "for-alerts"}, launched=["run"])
    for seconds, needed, is_kept in ((1, [], True), (KEPT_S, ["run"], True), (1, [], False)):
        now[0] += seconds
        credentials.forget_all_but(needed, ["SLACK_TOKEN"])
        assert ("my-runpod-key" in repr(vars(credentials))) == is_kept
    assert credentials.for_alerts == {"SLACK_TOKEN": "for-alerts"}


def test_after_a_restart_a_run_waits_for_its_own_key(tmp_path):
    world = World(tmp_path, THEIRS, secrets=["API"])
    world.cloud.variables = ("RUNPOD_",)
    world.database.update("run", lambda run: run.but(binding=binding_of(MINE)))
    assert (world.live(1).attempts, "RUNPOD_API_KEY that it was launched with" in world.run.message) == ((), True)
    world.credentials.hear(MINE)
    world.live(1)
    (request,) = world.cloud.requests
    assert (request.caller_environment["RUNPOD_API_KEY"], request.secrets) == (
        "my-runpod-key",
        {"API": "my-api-secret"},
    )
    assert b"binding" not in world.store.store.get("control/0001/run.json")
    world.restart(THEIRS)
    world.cloud.running.clear()
    assert len(world.live(10).attempts) == 1, "another account's list says nothing of its machine"


@pytest.mark.slow
def test_a_night_waits_and_says_so_sooner_than_bill_another_account(office, monkeypatch):
    monkeypatch.setattr(Cloud, "variables", ("RUNPOD_",))
    monkeypatch.setenv("RUNPOD_API_KEY", "my-runpod-key")
    orchestrator.schedule_add("nightly", office.job, cron="0 2 * * *", tz="UTC")
    office.credentials.hear(os.environ | THEIRS)
    office.pass_time(until=orchestrator.schedule_next("nightly")[0])
    office.pass_time(minutes=10)
    (night,) = orchestrator.schedule_history("nightly")
    assert (night.state, "RUNPOD_API_KEY that the schedule was added with" in night.reason) == ("due", True)
    assert (office.launched, "Schedule nightly is waiting" in str(office.alerts())) == ([], True)
    office.credentials.hear(dict(os.environ))
    office.finish()
    assert orchestrator.schedule_history("nightly")[0].state == "passed"


@pytest.mark.slow
def test_a_resume_gives_a_run_that_shells_keys(office, monkeypatch):
    monkeypatch.setattr(Cloud, "variables", ("RUNPOD_",))
    monkeypatch.setenv("RUNPOD_API_KEY", "my-old-key")
    run = orchestrator.launch(office.job).id
    monkeypatch.setenv("RUNPOD_API_KEY", "my-new-key")
    office.credentials.hear(dict(os.environ))
    office.pass_time(minutes=2)
    assert f"orchestrate resume {run}" in orchestrator.status(run).message
    orchestrator.resume(run)
    office.controller.hear_command()
    office.finish()
    assert orchestrator.status(run).state == "succeeded"

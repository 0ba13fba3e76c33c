"""Letters, terms, versions and secrets."""

import gzip
import hashlib
import json
import os
import socket
from contextlib import suppress
from datetime import timedelta

import pytest
from nacl.public import PrivateKey

import orchestrator
from orchestrator.base.errors import BadInput, OrchestrateError
from orchestrator.base.masking import Masker
from orchestrator.control.client import Needs
from orchestrator.control.process import publisher
from orchestrator.control.process.clock import Clock
from orchestrator.control.process.sealed_credentials import SealedCredentials, lent_environment, load_key
from orchestrator.control.process.standby import stand_by
from orchestrator.control.process.worker_pools import WorkerPools
from orchestrator.control.remote import client, mailbox
from orchestrator.control.remote.mailbox import Mailbox
from orchestrator.control.remote.records import PROTOCOL, Head, Letter
from orchestrator.control.remote.secrets import has_a_login, logins_to_send, seal
from orchestrator.control.requests import CancelRun
from orchestrator.daemon.remote import REQUESTS, RemoteController
from orchestrator.market.accounts import Accounts
from orchestrator.state.database import Database
from orchestrator.store.aws_session import LOGIN_VARIABLES
from tests.fakes.aws import ACCOUNT
from tests.support.command import run
from tests.support.jobs import mistakes_of, write_job

TEAM_KEY = "team_key: a-key-that-is-long-enough-to-pass\n"


@pytest.fixture
def letters(monkeypatch):
    """Every letter that is sent."""
    sent, send = [], Mailbox.send
    monkeypatch.setattr(Mailbox, "send", lambda box, letter: (sent.append(letter), send(box, letter)))
    return sent


def unpacked(team):
    for value in team.stored_bytes():
        yield value
        with suppress(OSError, EOFError):
            yield gzip.decompress(value[1:])


def test_a_launch_that_no_controller_answers_says_so_within_a_minute_and_rents_nothing_later(team, office):
    team.stop()
    began = office.now
    assert "Nothing was rented, and nothing will be" in run("launch", team.job, "--yes", expect=1).stderr
    assert (office.now - began).total_seconds() < 60
    assert [path.name for path in team.store.iterdir()] == ["controller"], "no data was sent either"
    team.serve()
    office.pass_time(hours=1)
    assert (office.launched, orchestrator.runs()) == ([], [])


def test_a_controller_that_dies_after_its_greeting_leaves_no_launch_for_the_next(team, office, monkeypatch):
    greet = client.RemoteClient.greet
    monkeypatch.setattr(client.RemoteClient, "greet", lambda remote: (greet(remote), team.stop()))
    assert "may or may not" in run("launch", team.job, "--yes", expect=1).stderr
    team.serve()
    office.pass_time(hours=1)
    assert (office.launched, orchestrator.runs()) == ([], [])


def test_a_launch_that_arrives_after_it_was_given_up_is_not_applied(team, office, monkeypatch):
    held, send = [], Mailbox.send
    monkeypatch.setattr(Mailbox, "send", lambda box, it: held.append(it) if it.kind == "AddRun" else send(box, it))
    assert "may or may not" in run("launch", team.job, "--yes", expect=1).stderr
    send(team.controller.mailbox, held[0])
    office.pass_time(hours=1)
    assert (office.launched, orchestrator.runs()) == ([], [])


def test_a_controller_that_is_replaced_during_a_launch_is_asked_again(team, office, monkeypatch):
    def replace_once(*arguments):
        monkeypatch.setattr(client, "seal", seal)
        team.serve()
        return seal(*arguments)

    monkeypatch.setattr(client, "seal", replace_once)
    orchestrator.launch(team.job)
    office.finish()
    assert len(office.launched) == len(orchestrator.runs()) == 1


def test_repeated_letters_change_nothing_even_under_another_controller(team, office, letters):
    launched = orchestrator.launch(team.job)
    office.pass_time(minutes=12)
    orchestrator.cancel(launched.id)
    office.finish()
    orchestrator.resume(launched.id)
    for _ in range(2):
        for letter in letters.copy():
            team.controller.mailbox.send(letter)
        office.pass_time(minutes=1)
        team.serve()
    office.finish()
    assert (orchestrator.status(launched.id).state, len(office.launched)) == ("succeeded", 2)


def test_a_cancel_waits_for_the_next_controller_and_never_hits_a_later_resume(team, office):
    launched = orchestrator.launch(team.job)
    office.pass_time(minutes=7)
    team.stop()
    assert "The request waits there" in run("cancel", launched.id, expect=1).stderr
    team.serve()
    office.finish()
    assert orchestrator.status(launched.id).state == "cancelled"
    orchestrator.resume(launched.id)
    client.RemoteClient().submit(CancelRun(run=launched.id, resumes=0))
    office.finish()
    assert orchestrator.status(launched.id).state == "succeeded"


def test_a_controller_that_has_been_overtaken_launches_nothing(team, office):
    orchestrator.launch(team.job)
    office.pass_time(minutes=12)
    first = team.controller
    second = team.serve()
    office.preempt()
    team.controller = first
    office.pass_time(minutes=5)
    assert (first.publisher.is_overtaken, len(office.launched)) == (True, 1)
    team.controller = second
    office.finish()
    assert (orchestrator.status("support").state, len(office.launched)) == ("succeeded", 2)


def test_a_long_history_stays_whole_for_old_and_new_readers_and_the_store_keeps_few_parts(team, office, monkeypatch):
    monkeypatch.setattr(publisher, "MOST_ROWS", 0)
    monkeypatch.setattr(publisher, "ROWS_OF_A_RUN", 0)
    monkeypatch.setattr(publisher, "MOST_PARTS", 5)
    for _ in range(3):
        orchestrator.launch(team.job)
        while office.database.needs_controller():
            office.pass_time(minutes=3)
            assert [each.step for each in orchestrator.runs()] == [each.last_step for each in office.database.all()]
    seen = [(each.id, each.state, each.usd) for each in orchestrator.runs()]
    team.serve()
    team.be("bo")
    assert [(each.id, each.state, each.usd) for each in orchestrator.runs()] == seen
    assert len(list(team.store.glob("controller/parts/*/*"))) <= 7
    assert len(list(team.store.glob("controller/live/terms/*"))) == 1


def test_the_last_copy_serves_with_a_warning_while_the_store_is_away_and_a_damaged_one_is_fetched_anew(
    team, office, caplog
):
    launched = orchestrator.launch(team.job)
    team.store.rename(away := team.store.with_name("away"))
    assert orchestrator.status("support").id == launched.id
    assert "as this computer last saw them" in caplog.text
    away.rename(team.store)
    (copy,) = (office.folder / "ada/state/remote").glob("*/state.db")
    for path in copy.parent.glob("state.db*"):
        path.unlink()
    copy.write_bytes(b"not a database" * 100)
    assert orchestrator.status("support").id == launched.id


def test_a_command_and_a_controller_of_different_releases_say_which_to_upgrade(team, office, monkeypatch):
    launched = orchestrator.launch(team.job)
    with monkeypatch.context() as newer_command:
        newer_command.setattr(client, "PROTOCOL", PROTOCOL + 1)
        newer_command.setattr(mailbox, "PROTOCOL", PROTOCOL + 1)
        (mistake,) = mistakes_of(orchestrator.launch, team.job)
        assert ("older release" in mistake.problem, "upgrade orchestrate there" in mistake.fix) == (True, True)
        assert orchestrator.cancel(launched.id).phase in {"cancelling", None}, "reading and cancelling go on working"
    monkeypatch.setattr(mailbox, "PROTOCOL", PROTOCOL - 1)
    with pytest.raises(OrchestrateError, match="Upgrade orchestrate here"):
        orchestrator.runs()


def test_the_protocol_rises_with_any_change_to_what_is_sent():
    """An older controller drops a field that it does not know. After a release, raise PROTOCOL with the digest."""
    fields = set()
    for model in (*REQUESTS, Head, Letter):
        schema = model.model_json_schema(mode="serialization")
        for name, definition in {model.__name__: schema, **schema.get("$defs", {})}.items():
            fields |= {f"{name}.{field}" for field in definition.get("properties", ())}
    assert (PROTOCOL, hashlib.sha256(json.dumps(sorted(fields)).encode()).hexdigest()[:12]) == (1, "f7c4e511bb51")


def test_an_unknown_or_damaged_letter_holds_up_no_other(team, office):
    box = team.controller.mailbox
    box.store.put("live/letters/0-damaged", b"Pnot gzip")
    box.send(Letter(id="0-unknown", kind="Teleport", request={}))
    orchestrator.launch(team.job)
    ((answer,),) = office.database.query("SELECT document FROM answers WHERE request = '0-unknown'")
    assert ("upgrade orchestrate there" in answer, box.listing().letters) == (True, [])


def test_secrets_are_never_in_the_clear_and_are_dropped_after_the_run(team, office, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "planted-and-needed")
    monkeypatch.setenv("BANK_PASSWORD", "planted-and-private")
    orchestrator.launch(team.job, {"secrets": "WANDB_API_KEY"})
    office.pass_time(minutes=7)
    files = [path.read_bytes() for path in office.folder.glob("*/**/*.db*") if path.is_file()]
    assert not any(b"planted" in value for value in (*unpacked(team), *files))
    (request,) = team.requests
    assert (request.secrets["WANDB_API_KEY"], "BANK_PASSWORD" in request.caller_environment) == (
        "planted-and-needed",
        False,
    )
    office.pass_time(hours=1)
    assert office.database.query("SELECT key FROM secrets") == []


def test_a_run_whose_secrets_were_sealed_for_a_lost_key_waits_until_it_is_resumed(team, office, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "planted-and-needed")
    launched = orchestrator.launch(team.job, {"secrets": "WANDB_API_KEY"})
    office.pass_time(minutes=12)
    team.key = PrivateKey.generate()
    team.serve(WANDB_API_KEY="of-the-controller")
    office.preempt()
    office.pass_time(minutes=10)
    assert f"orchestrate resume {launched.id}" in orchestrator.status(launched.id).message
    orchestrator.resume(launched.id)
    office.finish()
    assert [request.secrets["WANDB_API_KEY"] for request in team.requests] == ["planted-and-needed"] * 2


def test_only_the_logins_that_the_work_needs_are_sent_and_those_in_files_are_read(tmp_path):
    (tmp_path / ".runpod").mkdir()
    (tmp_path / ".runpod/config.toml").write_text('apikey = "in-a-file"')
    (tmp_path / "aws").write_text("[work]\naws_access_key_id = AKIA1\naws_secret_access_key = lasting\n")
    profile = {"AWS_PROFILE": "work", "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "aws"), "AWS_REGION": "eu-north-1"}
    environment = {"HOME": str(tmp_path), "GH_TOKEN": "unused", "HF_TOKEN": "unused", "MINE": "named", **profile}
    needs = Needs(("runpod",), ("s3://bucket/runs",), ("MINE",))
    others = {"RUNPOD_API_KEY": "in-a-file", "AWS_REGION": "eu-north-1", "MINE": "named"}
    keys = {"AWS_ACCESS_KEY_ID": "AKIA1", "AWS_SECRET_ACCESS_KEY": "lasting"}
    assert logins_to_send(Accounts(environment), needs) == others | keys
    assert logins_to_send(Accounts(environment | keys | {"AWS_SESSION_TOKEN": "for an hour"}), needs) == others


def test_the_controller_lends_runs_its_store_and_none_of_its_other_secrets():
    kept = {"PATH": "/bin", "AWS_SECRET_ACCESS_KEY": "its role"}
    own = kept | {"RUNPOD_API_KEY": "x", "HF_TOKEN": "x", "WEBHOOK": "x", "ORCHESTRATE_CONTROLLER_KEY": "x"}
    assert lent_environment(own, "s3://bucket/runs", ["WEBHOOK"]) == kept


def test_the_controllers_keys_for_the_store_give_way_to_the_launchers_login(team):
    own = {"ORCHESTRATE_S3_ACCESS_KEY_ID": "of the server", "ORCHESTRATE_S3_SECRET_ACCESS_KEY": "lasting"}
    credentials = SealedCredentials(team.office.database, team.key, own, own, lambda: team.office.now)
    sent = {"AWS_ACCESS_KEY_ID": "of ada", "AWS_SECRET_ACCESS_KEY": "hers"}
    credentials.keep(["nightly"], seal(sent, (), credentials.public_key))
    assert credentials._environment(("nightly",), None, ()) == sent


@pytest.mark.parametrize("keys", [{}, {"ORCHESTRATE_S3_ACCESS_KEY_ID": "a", "ORCHESTRATE_S3_SECRET_ACCESS_KEY": "b"}])
def test_a_controller_that_would_lend_machines_the_whole_store_needs_a_team_key(keys, aws, runpod, home, tmp_path):
    with (home / "config.yaml").open("a") as settings:
        settings.write(f"store: s3://orchestrate-{ACCOUNT}/runs\ncontroller: remote\n")
    own = Accounts(dict(os.environ) | keys)
    RemoteController(Database(), own, PrivateKey.generate(), Clock(), WorkerPools()).take_over("team")
    job = write_job(tmp_path, "resources: {providers: runpod}")
    if keys:
        assert mistakes_of(orchestrator.dry_run, job)[0].key == "team_key"
    else:
        assert orchestrator.dry_run(job).plan.candidates


def test_a_copied_config_does_not_count_as_a_login_for_aws(aws, monkeypatch):
    assert has_a_login(Accounts(), "aws")
    for name in LOGIN_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    assert not has_a_login(Accounts(), "aws")


def test_the_controllers_key_is_private_and_lasts(tmp_path):
    key = load_key({}, path := tmp_path / "controller.key")
    assert (load_key({}, path), path.stat().st_mode & 0o777) == (key, 0o600)
    assert load_key({"ORCHESTRATE_CONTROLLER_KEY": path.read_text()}, tmp_path / "none") == key
    assert "32 bytes" in mistakes_of(load_key, {"ORCHESTRATE_CONTROLLER_KEY": "short"}, path)[0].problem


def test_with_a_team_key_whoever_can_only_write_the_store_reads_nothing_and_orders_nothing(team, office):
    launched = orchestrator.launch(team.job, {"name": "confidential"})
    with pytest.raises(BadInput, match="team_key"):
        team.serve(TEAM_KEY)
    team.serve(TEAM_KEY, ORCHESTRATE_OLD_TEAM_KEY="")
    assert "is missing" in mistakes_of(orchestrator.runs)[0].problem
    stranger = Mailbox(team.store.as_uri(), Accounts())
    stranger.send(Letter(id="1", kind="CancelRun", request={"run": launched.id}))
    office.finish()
    team.be("bo", team.settings + TEAM_KEY)
    assert orchestrator.status("confidential").state == "succeeded"
    for path in team.store.glob("controller/*/**/*"):
        assert not path.is_file() or path.name == "claim" or path.read_bytes().startswith(b"L")


def test_a_store_that_is_open_to_machines_needs_a_team_key_before_anything_is_rented(runpod, hub, home, tmp_path):
    with (home / "config.yaml").open("a") as settings:
        settings.write("store: hf://buckets/acme/orchestrate\ncontroller: remote\n")
    (mistake,) = mistakes_of(orchestrator.launch, write_job(tmp_path, "resources: {providers: runpod}"))
    assert (mistake.key, runpod.alive()) == ("team_key", [])


@pytest.mark.parametrize(
    ("settings", "words", "problem"),
    [
        ("controller: remote", ["status"], "store: is not set"),
        ("", ["controller", "--serve"], "store: is not set"),
        ("controller: remot", ["status"], "remote"),
        ("team_key: short", ["status"], "at least 24 characters"),
        ("", ["controller", "--until-idle"], "add --serve"),
    ],
)
def test_mistakes_in_the_settings_are_named(home, settings, words, problem):
    (home / "config.yaml").write_text(settings)
    assert problem in run(*words, expect=2).stderr


def test_a_second_controller_with_another_key_stands_by_while_the_first_holds_secrets(team, office, monkeypatch):
    def second():
        clock = Clock(lambda: office.now, lambda: office.now.timestamp())
        return RemoteController(Database(), Accounts(), PrivateKey.generate(), clock, WorkerPools())

    assert second().rival() is None
    monkeypatch.setenv("WANDB_API_KEY", "planted-and-needed")
    orchestrator.launch(team.job, {"secrets": "WANDB_API_KEY"})
    assert second().rival() == socket.gethostname()

    office.steps_a_minute = 0
    dies_at = office.now + timedelta(minutes=10)

    def sleep(seconds):
        if office.now >= dies_at:
            team.stop()
        office.pass_time(seconds=seconds)

    stand_by(second().mailbox, lambda: office.now.timestamp(), sleep)
    assert timedelta(minutes=2) <= office.now - dies_at <= timedelta(minutes=4)


def test_a_controller_with_the_key_does_not_stand_by_for_one_without(team, office, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "planted-and-needed")
    orchestrator.launch(team.job, {"secrets": "WANDB_API_KEY"})
    first, team.key = team.controller, PrivateKey.generate()
    team.serve()
    assert first.rival() is None


def test_a_standby_takes_over_from_an_idle_controller_in_time_for_a_waiting_command(team, office):
    box, began = team.controller.mailbox, office.now
    team.stop()
    box.send(Letter(id="1"))
    stand_by(box, lambda: office.now.timestamp(), lambda seconds: office.pass_time(seconds=seconds))
    assert (office.now - began).total_seconds() < client.ANSWER_LIMIT_S


def test_a_config_with_a_team_key_is_not_sent_along_with_a_work_folder():
    assert Masker({}).finds_a_secret(TEAM_KEY)

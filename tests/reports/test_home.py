import shlex
from datetime import timedelta

import pytest
from typer.testing import CliRunner

import orchestrator
from orchestrator.cli.app import build_app
from orchestrator.control.clients import Clients
from orchestrator.control.local_client import LocalClient
from orchestrator.control.remote.mailbox import Mailbox
from orchestrator.market.provider import Machine
from orchestrator.reports.html import as_html
from orchestrator.reports.page import Cards, Table
from orchestrator.run.events import WaitReason
from orchestrator.state.database import Database
from orchestrator.store.base import StoreUnavailable
from orchestrator.store.readings import Activity, History, MachineReading, Readings
from orchestrator.store.records import EndReason, Hold
from orchestrator.web.routes import NAVIGATION, page_at
from orchestrator.workflows.schedules import advice
from orchestrator.workflows.sweeps.record import Sweeps
from tests.support import morning
from tests.support.command import run
from tests.support.morning import job_file, launch
from tests.support.office import Cloud
from tests.support.team import Team

NOTHING, UNKNOWN = "Nothing is billing.", "What is billing is not known."
ELSEWHERE = {"rehearsal": False, "job_file": "/another/project/tickets.yaml"}
RATES = ["train.learning_rate=1e-4,2e-4,3e-4,4e-4,5e-4"]


@pytest.fixture
def office(office, monkeypatch):
    morning.prepare(office, monkeypatch)
    office.steps_a_minute = 20
    return office


@pytest.fixture
def team(office, monkeypatch):
    team = Team(office, monkeypatch)
    team.serve()
    return team


def home(path="/", clients=None):
    clients = clients or Clients()
    oversight = clients.oversight()
    return page_at(clients.view(refreshed=False), path, {}, oversight)


def billing(clients=None):
    return home(clients=clients).blocks[0].lines[0]


def cards(path="/"):
    return [card for block in home(path).blocks if isinstance(block, Cards) for card in block.cards]


def titles():
    return [" ".join(cell.text for cell in card.title[:2]) for card in cards()]


def type_in(command):
    run(*shlex.split(command)[1:])


def fail(office, name, *settings, fate="user_error"):
    run_id = launch(office, name, *settings, fate=fate)
    office.finish()
    return run_id


def test_a_machine_is_billing_from_its_launch_until_it_is_confirmed_as_gone(office, monkeypatch):
    assert [line.value for line in home().blocks[0].lines] == [
        NOTHING,
        "Nothing is running.",
        "Nothing needs attention.",
    ]
    launch(office, "tickets", "resources.providers=runpod")
    office.pass_time(minutes=7)
    bills, running, _ = home().blocks[0].lines
    rental = office.database.unsettled()[0].latest.rental
    assert (bills.value, running.hint) == (f"1 machine is billing ${rental.usd_per_hour:.2f}/h.", "tickets (40%).")
    with monkeypatch.context() as patch:
        patch.setattr(Cloud, "machines", lambda cloud: [Machine(name, "running") for name in office.launched])
        office.pass_time(minutes=30)
    office.set_clock(office.now + timedelta(days=30))
    assert (billing().value, billing().hint, billing().tone) == (bills.value, "1 should be gone.", "bad")
    assert [card.command for card in cards()] == ["orchestrate gc --yes"]
    office.finish()
    assert (billing().value, cards()) == (NOTHING, [])


def test_without_a_controller_billing_is_known_only_if_nothing_was_left_to_do(office, monkeypatch):
    monkeypatch.setattr(LocalClient, "is_listening", lambda client: False)
    launch(office, "tickets")
    assert (billing().value, titles()) == (UNKNOWN, ["No controller is running"])
    office.pass_time(minutes=2)
    assert "The records here have 1 machine" in billing().hint
    office.finish()
    assert (billing().value, titles()) == (NOTHING, [])


def test_a_run_that_another_computer_has_taken_over_may_be_billing_there(office):
    run_id = fail(office, "tickets")
    office.database.update(run_id, lambda run: run.but(state="stopped", cause="adopted"))
    assert (billing().value, cards()) == (UNKNOWN, [])


@pytest.mark.parametrize("was_read_before", [False, True])
def test_team_state_that_cannot_be_read_is_never_taken_for_nothing(team, office, monkeypatch, was_read_before):
    def refuse(mailbox):
        raise StoreUnavailable("the store is down")

    office.look()
    clients = Clients()
    if was_read_before:
        assert billing(clients).value == NOTHING
    with monkeypatch.context() as patch:
        patch.setattr(Mailbox, "head", refuse)
        office.set_clock(office.now + timedelta(minutes=1))
        assert billing(clients).value == UNKNOWN
        assert "the store is down" in str(home("/runs", clients).blocks[0])
    office.set_clock(office.now + timedelta(minutes=1))
    assert billing(clients).value == NOTHING


@pytest.mark.parametrize(("is_busy", "minutes"), [(True, 5), (False, 70)])
def test_a_remote_controller_that_has_fallen_silent_leaves_billing_unknown(team, office, is_busy, minutes):
    if is_busy:
        orchestrator.launch(team.job)
    office.pass_time(minutes=2)
    assert billing().value.startswith("1 machine is billing" if is_busy else NOTHING)
    team.stop()
    office.set_clock(office.now + timedelta(minutes=minutes))
    assert (billing().value, [card.command for card in cards()]) == (UNKNOWN, ["orchestrate controller --serve"])


def test_a_hosted_controller_that_is_up_is_billing(team, office):
    office.look()
    team.controller.mailbox.set_host("aws")
    assert billing().value == "Only the hosted controller is billing."


def test_a_held_machine_is_billing_and_comes_before_newer_failures(office):
    run_id = fail(office, "tickets")
    fail(office, "ranker")
    until = office.now + timedelta(minutes=10)

    def held(run):
        attempt = run.latest.with_rental(cleanup="pending", hold="open", kept_until=until, billed_until=None)
        heartbeat = attempt.heartbeat.but(hold=Hold(until=until, unconfirmed_until=until))
        return run.replacing(attempt.but(heartbeat=heartbeat, assignment=attempt.assignment.but(hold_s=3600)))

    office.database.update(run_id, held)
    assert (billing().hint, titles()) == ("1 is held after a failure.", ["tickets failed", "ranker failed"])
    assert cards()[0].command == f"orchestrate exec {run_id} -- nvidia-smi"


def test_a_failure_has_the_cause_and_the_command_of_why(office):
    run_id = fail(office, "tickets", fate="diverged")
    why, (card,) = orchestrator.why(run_id), cards()
    assert (card.text, card.evidence, card.command) == (why.summary, morning.EVIDENCE["diverged"], why.command)
    assert (card.title[0].link, home().blocks[0].lines[2].hint) == (f"/runs/{run_id}", "tickets (diverged).")


def test_of_a_traceback_the_error_is_shown(office):
    office.evidence = {"user_error": "the command exited with status 1\nTraceback:\n  File t.py\nKeyError: 'answer'\n"}
    fail(office, "tickets")
    assert cards()[0].evidence == "the command exited with status 1\nKeyError: 'answer'"


@pytest.mark.parametrize(
    ("answer", "stays"),
    [
        (lambda office, run_id: orchestrator.resume(run_id), False),
        (lambda office, run_id: launch(office, "tickets"), False),
        (lambda office, run_id: run("rm", run_id, "--yes", "--force"), False),
        (lambda office, run_id: office.set_clock(office.now + timedelta(days=7, minutes=1)), False),
        (lambda office, run_id: office.set_clock(office.now + timedelta(days=6)), True),
        (lambda office, run_id: launch(office, "ranker"), True),
        (lambda office, run_id: office.database.add(rehearsed(office, run_id).but(**ELSEWHERE)), True),
        (lambda office, run_id: (orchestrator.cancel(launch(office, "tickets")), office.finish()), True),
        (lambda office, run_id: office.database.add(rehearsed(office, run_id)), True),
    ],
    ids=[
        "resumed",
        "launched again",
        "removed",
        "old",
        "not so old",
        "another job",
        "another project",
        "given up",
        "only rehearsed",
    ],
)
def test_a_failure_needs_attention_until_it_is_answered_or_old(office, monkeypatch, answer, stays):
    monkeypatch.setattr(LocalClient, "pause", lambda client, seconds=0: office.pass_time(minutes=1))
    run_id = fail(office, "tickets")
    office.pass_time(minutes=1)
    answer(office, run_id)
    assert titles() == ["tickets failed"] * stays


def rehearsed(office, run_id):
    ending = {"state": "succeeded", "cause": EndReason.SUCCEEDED, "verdict": "", "delivered": True}
    return office.database.get(run_id).but(id="rehearse", rehearsal=True, created_at=office.now, **ending)


def test_runs_of_a_job_that_fail_alike_are_one_item_which_no_success_beside_them_hides(office):
    for seed, fate in enumerate(("diverged", "diverged", "diverged", None)):
        launch(office, "tickets", f"train.seed={seed}", fate=fate)
    office.finish()
    (card,) = cards()
    assert card.text.endswith("So did 2 more of this name.")


def test_a_run_that_stops_long_after_its_last_machine_is_found(office):
    for cloud in office.clouds.values():
        cloud.sold_out = True
    launch(office, "tickets", "resources.market=spot", "limits.max_wait=8d")
    office.pass_time(minutes=2)
    assert cards() == []
    office.set_clock(office.now + timedelta(days=9))
    office.finish()
    assert titles() == ["tickets stopped"]


def test_runs_that_are_held_up_by_the_same_thing_are_one_item(office):
    reason = WaitReason(kind="credentials", text="waiting for RUNPOD_API_KEY", subjects=("RUNPOD_API_KEY",))
    for name in ("tickets", "ranker"):
        office.database.update(launch(office, name), lambda run: run.but(waiting=reason))
    (card,) = cards()
    assert (card.text, card.evidence) == ("It is held up. The same goes for 1 more run.", reason.text)


def test_a_live_run_has_its_pace_and_needs_attention_if_it_wastes_its_gpu_or_cannot_save(office):
    def report(**changes):
        office.database.update(run_id, lambda run: run.with_attempt(1, heartbeat=run.latest.heartbeat.but(**changes)))

    run_id = launch(office, "tickets", "limits.budget=2")
    office.pass_time(minutes=7)
    report(tokens_per_second=4200, loss=1.25)
    table = next(block for block in home().blocks if isinstance(block, Table))
    row = dict(zip(table.header, table.rows[0], strict=True))
    assert (row["tokens/s"], row["loss"], row["budget left"].startswith("$1.9"), cards()) == ("4,200", "1.25", True, [])
    activity = Activity(seconds=900, gpu_percents=(8,), gpu_gib=9)
    report(
        readings=Readings(latest=MachineReading(), history=History(began_at=office.now, every_s=10), activity=activity)
    )
    assert cards()[0].text.startswith("The GPU was busy for only 8%")
    report(unsaved="the store is full")
    assert home().blocks[0].lines[2].hint == "tickets (not saving)."


def test_a_result_that_did_not_reach_its_folder_needs_attention_until_it_is_fetched(office, monkeypatch):
    monkeypatch.chdir(office.folder)
    run_id = launch(office, "tickets")
    (office.folder / "out").write_text("a file")
    office.pass_time(minutes=90)
    (card,) = cards()
    assert (run_id in card.command, "the result is not in" in card.evidence) == (True, True)
    type_in(card.command)
    assert cards() == []


def test_a_sweeps_failed_trials_are_one_item_until_it_is_run_again(office):
    job = job_file(office, "rates", "disk_full")
    orchestrator.sweep(job, grid=RATES)
    office.finish()
    (card,) = cards()
    assert (titles(), card.text.partition(".")[0]) == (["Sweep rates failed"], "Of 5 trials, 5 failed")
    assert card.evidence == morning.EVIDENCE["disk_full"]
    office.pass_time(minutes=1)
    orchestrator.sweep(job_file(office, "rates"), grid=RATES)
    assert cards() == []


def test_a_sweep_whose_job_raises_is_mended_by_running_it_again(office, monkeypatch):
    monkeypatch.setattr(LocalClient, "pause", lambda client, seconds=0: office.pass_time(minutes=1))
    office.fate_of = lambda job: "user_error"
    grid = {"lora.rank": [8, 16], "env.SAYS": ["a, b: c"]}
    first = orchestrator.sweep(office.job, ["sweep.budget=7"], grid=grid)
    office.finish()
    office.pass_time(minutes=1)
    office.fate_of = lambda job: None
    type_in(f"{cards()[0].command} --yes")
    old, new = Sweeps(office.database).newest(2)
    assert (old.id, new.state, new.budget, cards()) == (first.id, "succeeded", 7, [])
    assert [trial.settings for trial in new.trials] == [trial.settings for trial in old.trials]


def test_a_sweep_that_only_takes_up_diverged_trials_has_mended_nothing(office):
    office.fate_of = lambda job: "diverged"
    for _ in range(2):
        orchestrator.sweep(office.job, grid=["lora.rank=8,16"])
        office.finish()
        office.pass_time(minutes=1)
    assert titles() == ["Sweep support failed"]


@pytest.mark.parametrize("workflow", ["sweep", "pipeline", "night"])
def test_a_run_that_fails_anew_after_its_workflow_is_over_speaks_for_itself(office, workflow):
    office.fate_of = lambda job: "disk_full"
    if workflow == "sweep":
        orchestrator.sweep(office.job, grid=["lora.rank=8,16"])
    elif workflow == "pipeline":
        orchestrator.pipeline(morning.staged_job(office))
    else:
        orchestrator.schedule_add("nightly", office.job, cron="0 2 * * *", tz="UTC")
        night(office)
        orchestrator.schedule_pause("nightly")
    office.finish()
    office.set_clock(office.now + timedelta(days=8))
    assert cards() == []
    failed = office.database.all()[0]
    orchestrator.resume(failed.id)
    office.finish()
    assert [card.title[0].link for card in cards()] == [f"/runs/{failed.id}"]
    (last_night,) = (block for block in home().blocks if isinstance(block, Table))
    assert [(str(row[1]), row[2].hint) for row in last_night.rows] == [(failed.id, "disk full")]


def test_a_failed_evaluation_is_mended_by_scoring_again_and_not_by_training(office):
    trained = office.database.get(fail(office, "tickets"))
    job = trained.job.changed("evaluation.tasks", ("gsm8k",))
    office.database.add(trained.but(workload=trained.workload.but(job=job, evaluates="k3f9x2ab"), overrides=None))
    assert cards()[0].command == "orchestrate eval k3f9x2ab --task gsm8k --rent"


def test_a_trial_that_diverges_is_an_answer_and_needs_nobody(office):
    office.fate_of = lambda job: "diverged" if job.train.learning_rate > 4e-4 else None
    orchestrator.sweep(office.job, grid=RATES)
    office.finish()
    assert (len(office.database.all()), cards()) == (5, [])


@pytest.mark.parametrize("kind", ["sweep", "pipeline"])
def test_a_workflow_of_the_same_name_with_another_folder_hides_no_failure(office, kind):
    def start(folder, rank):
        settings = [f"output.dir={folder}", f"lora.rank={rank}"]
        if kind == "sweep":
            orchestrator.sweep(office.job, settings, grid=RATES)
        else:
            orchestrator.pipeline(morning.staged_job(office), settings)
        office.finish()
        office.pass_time(minutes=1)

    office.fate_of = lambda job: "disk_full"
    start("ours", 8)
    (failure,) = titles()
    office.fate_of = lambda job: None
    start("theirs", 4)
    assert titles() == [failure]
    start("ours", 8)
    assert titles() == []


def test_a_failed_pipeline_is_one_item_with_the_cause_of_its_stage(office):
    job = morning.staged_job(office)
    office.fate_of = lambda job: "disk_full" if job.method == "dpo" else None
    pipeline = orchestrator.pipeline(job)
    office.finish()
    (card,) = cards()
    assert (titles(), card.text) == (["Pipeline support failed"], "Stage dpo: The machine's disk filled up.")
    office.pass_time(minutes=1)
    orchestrator.pipeline_resume(pipeline.id)
    assert cards() == []


@pytest.mark.parametrize("cause", ["disk_full", "budget"])
def test_the_commands_of_a_pipelines_item_bring_it_to_its_end(office, monkeypatch, cause):
    monkeypatch.setattr(LocalClient, "pause", lambda client, seconds=0: office.pass_time(minutes=1))
    office.fate_of = lambda job: "disk_full" if cause == "disk_full" else None
    office.steps_a_minute = 1
    orchestrator.pipeline(morning.staged_job(office), ["limits.budget=0.3"] if cause == "budget" else [])
    office.finish()
    stage = orchestrator.pipeline_status("support").stages[0]
    assert orchestrator.why(stage.id).command == cards()[0].command
    office.fate_of, office.steps_a_minute = lambda job: None, 20
    for _ in range(2):
        office.pass_time(minutes=1)
        for card in cards():
            CliRunner().invoke(build_app(), [*shlex.split(card.command)[1:], "--yes"])
        office.finish()
    assert (orchestrator.pipeline_status("support").state, cards()) == ("succeeded", [])


def night(office):
    office.pass_time(until=(office.now + timedelta(days=1)).replace(hour=3, minute=0))


def test_a_schedule_needs_attention_until_a_night_is_published(office):
    orchestrator.schedule_add("my nights", office.job, cron="0 2 * * *", tz="UTC", missed="skip")
    office.pass_time(hours=20, watched=False)
    office.look()
    assert (titles(), cards()[0].command) == (["Schedule my nights missed"], "orchestrate schedule run 'my nights'")

    office.fate_of = lambda job: "user_error"
    night(office)
    (card,) = cards()
    assert (titles(), card.evidence) == (["Schedule my nights failed"], morning.EVIDENCE["user_error"])
    assert card.text.endswith("Nothing was published for 2 nights in a row.")

    office.fate_of, office.loss_of = lambda job: None, lambda job: 3.0
    night(office)
    assert (titles(), "no better than the base" in cards()[0].text) == (["Schedule my nights held by the gate"], True)

    office.loss_of = lambda job: 1.0
    night(office)
    (last_night,) = (block for block in home().blocks if isinstance(block, Table))
    assert (cards(), [str(row[2]) for row in last_night.rows]) == ([], ["passed"])


@pytest.mark.parametrize("answer", ["fetch", "pause"])
def test_a_held_night_is_answered_by_a_look_at_it_or_by_a_pause(office, monkeypatch, answer):
    monkeypatch.chdir(office.folder)
    office.loss_of = lambda job: 3.0
    orchestrator.schedule_add("nightly", office.job, cron="0 2 * * *", tz="UTC")
    night(office)
    (card,) = cards()
    type_in(card.command if answer == "fetch" else "orchestrate schedule pause nightly")
    assert cards() == []


def test_a_schedule_that_no_controller_will_fire_needs_attention_and_hides_no_machine(office, monkeypatch):
    orchestrator.schedule_add("nightly", office.job, cron="0 2 * * *", tz="UTC")
    monkeypatch.setattr(advice, "is_installed", lambda: False)
    monkeypatch.setattr(advice, "presence", lambda kind: None)
    assert (billing().value, [card.command for card in cards()]) == (NOTHING, ["orchestrate controller install"])


def test_with_hundreds_of_failures_it_stays_short_and_opens_only_what_it_shows(office, monkeypatch):
    failed = office.database.get(fail(office, "tickets"))
    with office.database.transaction():
        for number in range(299):
            job = failed.job.but(name=f"job-{number}")
            office.database.add(failed.but(id=f"r{number}", workload=failed.workload.but(job=job)))
    opened, parse = [], Database._parse
    monkeypatch.setattr(Database, "_parse", lambda database, text: opened.append(text) or parse(database, text))
    html = as_html(home(), NAVIGATION)
    assert (html.count("<article"), len(opened) <= 15) == (5, True)
    assert all(text in html for text in ("300 things need attention", "295 more need", "290 more have ended"))
    assert len(cards("/attention")) == 200
    path, _, state = home("/attention").blocks[-1].links[0].link.partition("?state=")
    assert "of 300 runs" in as_html(page_at(office.database, path, {"state": state}), NAVIGATION)


def test_a_trial_that_its_sweep_gave_up_is_stopped_early_on_every_page_and_in_the_terminal(office):
    office.steps_a_minute = 2
    sweep_id, trial = morning.sweep_with_a_loser(office)
    pages = (
        page_at(office.database, path, {}) for path in ("/runs", f"/runs/{trial}", f"/sweeps/{sweep_id}", "/costs")
    )
    commands = (["status"], ["status", trial], ["status", sweep_id], ["why", trial], ["compare"], ["report"])
    for shown in (*map(as_html, pages), *(run(*command).stdout for command in commands)):
        about_it = [line for line in shown.splitlines() if trial in line and "<title" not in line and "<h1" not in line]
        assert "stopped early" in " ".join(shown.split())
        assert not any("cancelled" in line for line in about_it)

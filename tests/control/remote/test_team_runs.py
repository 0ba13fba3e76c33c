"""Runs, as people on several computers see and change them."""

import shutil
from urllib.request import urlopen

import pytest

import orchestrator
from orchestrator.base.errors import NoOffer
from orchestrator.control.clients import Clients
from orchestrator.control.exec_keys import own_exec_key, team_exec_key
from orchestrator.market.accounts import Accounts
from orchestrator.store.commands import signer_of
from orchestrator.store.records import EndReason
from tests.support.command import run, run_json
from tests.support.jobs import mistakes_of, write_job
from tests.support.office import OFFERS, Cloud

WEIGHTS = "out/support/adapter_model.safetensors"


def test_a_colleague_fetches_the_run_of_a_wiped_laptop_after_two_preemptions_and_a_new_controller(team, office):
    launched = orchestrator.launch(team.job)
    shutil.rmtree(office.folder / "ada")
    work = team.be("bo")
    office.pass_time(minutes=12)
    office.preempt()
    team.serve()
    office.pass_time(minutes=14)
    office.preempt()
    office.finish()

    (status,) = run_json("status")["runs"]
    assert (status["state"], status["launched_by"], status["controller"]) == ("succeeded", "ada", "remote")
    assert [each["end_reason"] for each in status["attempts"]] == ["preempted", "preempted", "succeeded"]
    assert (status["delivered"], office.machines) == (False, {})
    assert not (office.folder / "ada").exists(), "the controller has delivered to a path of another computer"
    assert f"orchestrate fetch {launched.id}" in run("status", "support", "-f").stdout
    assert orchestrator.why("support").command == f"orchestrate fetch {launched.id}"
    assert "step 100" in run("logs", "support").stdout
    assert orchestrator.fetch("support").dir == str(work / "out/support")
    assert (work / WEIGHTS).read_text() == launched.id
    team.serve()
    assert orchestrator.status("support").delivered, "a delivery outlasts a new copy of the state"
    assert run_json("report")["total_usd"] == pytest.approx(status["usd"], abs=1e-5)


def test_following_a_run_brings_its_result_to_the_computer_that_launched_it(team):
    done = run_json("launch", team.job, "--yes")
    assert (done["state"], done["delivered"]) == ("succeeded", True)
    assert (team.job.parent / WEIGHTS).read_text() == done["id"]


def test_a_result_that_cannot_be_delivered_fails_the_command_and_stays_in_the_store(team):
    launched = orchestrator.launch(team.job)
    (team.job.parent / "out/support").mkdir(parents=True)
    (team.job.parent / "out/support/notes.txt").write_text("mine")
    assert "holds files that are not from an earlier run" in run_json("status", launched.id, "-f", expect=1)["message"]
    assert orchestrator.fetch(launched.id, "elsewhere").finished


def test_a_colleague_never_gets_a_result_outside_the_folder_that_they_work_in(team, office, tmp_path):
    orchestrator.launch(team.job, {"output.dir": str(tmp_path / "of-ada")})
    office.finish()
    work = team.be("bo")
    assert orchestrator.fetch("support").dir == str(work / "out/support")


def test_a_colleague_cancels_and_resumes_with_their_own_secrets_and_the_launcher_keeps_the_folder(
    team, office, monkeypatch
):
    monkeypatch.setenv("WANDB_API_KEY", "the key of ada")
    launched = orchestrator.launch(team.job, {"secrets": "WANDB_API_KEY"})
    office.pass_time(minutes=12)
    team.be("bo")
    monkeypatch.delenv("WANDB_API_KEY")
    cancelled = run_json("cancel", launched.id)
    assert (cancelled["state"], cancelled["attempts"][0]["saved_step"]) == ("cancelled", cancelled["step"])
    assert "WANDB_API_KEY is not set" in mistakes_of(orchestrator.resume, launched.id)[0].problem
    monkeypatch.setenv("WANDB_API_KEY", "the key of bo")
    orchestrator.resume(launched.id)
    office.finish()
    assert [request.secrets["WANDB_API_KEY"] for request in team.requests] == ["the key of ada", "the key of bo"]
    team.be("ada")
    assert orchestrator.wait(launched.id).output_dir == str(team.job.parent / "out/support")


def test_the_controllers_monthly_budget_covers_everyone(team, office):
    team.serve("monthly_budget: 0.4\n")
    office.pass_time(minutes=1)
    orchestrator.launch(team.job)
    office.finish()
    work = team.be("bo", team.settings + "monthly_budget: 1000\n")
    plans = []
    orchestrator.launch(write_job(work, "train: {steps: 100, batch_size: 4}"), review=plans.append)
    assert "goes by its own, and has $0.40." in " ".join(plans[0].notes)
    office.finish()
    with pytest.raises(NoOffer, match=r"of the monthly budget of \$0\.40.*\n.*config.yaml of the remote controller"):
        orchestrator.launch(work / "job.yaml", {"train.steps": 5000})
    assert sum(status.usd for status in orchestrator.runs()) <= 0.4


def test_runs_here_and_remote_ones_are_listed_compared_and_reported_together(team, office):
    first = orchestrator.launch(team.job)
    office.pass_time(minutes=1)
    office.restart()
    own = orchestrator.launch(team.job, {"name": "own"}, remote=False)
    office.pass_time(minutes=1)
    last = orchestrator.launch(team.job, {"name": "last"})
    office.pass_time(hours=1)
    listed = [(status.id, status.controller, status.state) for status in orchestrator.runs()]
    assert listed == [
        (first.id, "remote", "succeeded"),
        (own.id, "here", "succeeded"),
        (last.id, "remote", "succeeded"),
    ]
    assert "you, here" in run("status").stdout
    by_name = orchestrator.search_runs(state="succeeded", provider="aws", sort="name", limit=2)
    assert ([status.id for status in by_name.runs], by_name.total) == ([last.id, own.id], 3)
    assert len(orchestrator.compare().runs) == len(orchestrator.report().runs) == 3
    with orchestrator.dashboard(0) as dashboard:
        page = urlopen(dashboard.url.replace("/?", "/runs?")).read().decode()
    assert all(word in page for word in (first.id, own.id, "ada"))
    team.be("bo")
    assert [status.id for status in orchestrator.runs()] == [first.id, last.id]


def test_remote_works_without_the_setting_and_the_run_is_found_afterwards(team):
    team.be("ada", f"store: {team.store}\n")
    launched = run_json("launch", team.job, "--remote", "--yes", "--detach")
    assert orchestrator.status(launched["id"]).controller == "remote"


def test_a_live_run_moves_to_the_remote_controller_and_back_without_a_new_machine(team, office):
    office.restart()
    launched = orchestrator.launch(team.job, remote=False)
    office.pass_time(minutes=7)
    assert orchestrator.resume(launched.id, remote=True).controller == "remote"
    office.pass_time(minutes=3)
    assert [status.controller for status in orchestrator.runs()] == ["remote"]
    assert orchestrator.resume(launched.id, remote=False).controller == "here"
    office.pass_time(hours=1)
    (status,) = orchestrator.runs()
    assert (status.state, status.delivered, len(office.launched), office.machines) == ("succeeded", True, 1, {})


def test_a_launch_says_who_replaces_a_lost_machine(team):
    def line(*options):
        plan = run_json("launch", team.job, "--dry-run", *options)["plan"]
        return [note for note in plan["notes"] if "lost machine" in note]

    (remote,), (here,) = line(), line("--here")
    assert "by the remote controller" in remote
    assert "by this computer" in here
    assert "controller --serve" in here
    on_demand = ("--here", "--set", "resources.market=on_demand")
    assert (line(*on_demand), line(*on_demand, "--set", "limits.deadline=5h")) == ([], [here])


def test_gc_sees_the_teams_machines_as_in_use(team, office):
    orchestrator.launch(team.job)
    office.pass_time(minutes=1)
    office.clouds["local"] = office.clouds["skypilot"]
    team.be("bo")
    assert "in_use" in [machine.verdict for machine in orchestrator.gc().machines]


def test_a_store_on_the_laptop_is_refused_for_a_remote_run(team):
    team.be("ada", "store: s3://bucket/runs\ns3: {endpoint: 'http://127.0.0.1:9'}\ncontroller: remote\n")
    (mistake,) = mistakes_of(orchestrator.launch, team.job, {"checkpoint.store": "mine"})
    assert "the remote controller can't reach" in mistake.problem


def test_a_failed_run_is_explained_on_any_computer(team, office):
    office.fate_of = lambda job: EndReason.USER_ERROR
    orchestrator.launch(team.job)
    office.finish()
    team.be("bo")
    assert orchestrator.why("support").cause == "user_error"


def test_a_name_means_ones_own_run_and_never_cancels_or_resumes_a_colleagues(team, office):
    of_ada = orchestrator.launch(team.job)
    office.finish()
    team.be("bo")
    of_bo = orchestrator.launch(team.job)
    team.be("ada")
    assert orchestrator.fetch("support").finished
    assert (team.job.parent / WEIGHTS).read_text() == orchestrator.status("support").id == of_ada.id
    team.be("cy")
    assert orchestrator.status("support").id == of_bo.id
    for command in (orchestrator.cancel, orchestrator.resume):
        assert mistakes_of(command, "support")[0].fix.endswith(of_bo.id)
    office.finish()
    assert orchestrator.status(of_bo.id).state == "succeeded"


def test_a_live_run_is_not_given_the_login_of_an_account_that_does_not_see_its_machine(team, office, monkeypatch):
    launched = orchestrator.launch(team.job, {"resources.providers": "runpod"})
    office.pass_time(minutes=7)
    team.be("bo")
    with monkeypatch.context() as other_account:
        other_account.setattr(Accounts, "provider", lambda *_: Cloud(office, OFFERS["runpod"]))
        assert "does not see the machine" in mistakes_of(orchestrator.resume, launched.id)[0].problem
    orchestrator.resume(launched.id)
    office.finish()
    assert (orchestrator.status(launched.id).state, len(office.launched)) == ("succeeded", 1)


def test_a_state_that_cannot_be_read_keeps_nobody_from_their_own_runs(team, office, caplog):
    office.restart()
    own = orchestrator.launch(team.job, remote=False)
    team.be("ada", team.settings + "team_key: this-is-not-the-key-of-the-team\n")
    assert orchestrator.cancel("support").id == own.id
    assert "The team's runs are left out" in caplog.text
    assert [each.id for each in orchestrator.report().runs] == [own.id]
    office.clouds["local"] = Cloud(office, ())
    inventory = orchestrator.gc()
    assert (list(inventory.unknown), "aws" in inventory.set_up) == (["the team's controller"], True)
    with orchestrator.dashboard(0) as served, urlopen(served.url.replace("/?", "/runs?")) as page:
        assert own.id in page.read().decode()


def test_colleagues_can_sign_commands_for_the_teams_machines_and_not_for_each_others_own(team, office):
    def signer(run_id):
        client, _ = Clients().find(run_id)
        return signer_of(client.exec_key())

    launched = orchestrator.launch(team.job)
    office.pass_time(minutes=1)
    (request,) = team.requests
    own_keys = []
    for name in ("ada", "bo"):
        team.be(name)
        assert signer(launched.id) == request.exec_signer
        own_keys.append(own_exec_key())
    assert len({request.exec_signer, *map(signer_of, own_keys)}) == 3
    assert team_exec_key("public", "a team key") not in {team_exec_key("public", None), team_exec_key("public", "new")}


def test_a_colleague_ends_a_hold_through_the_remote_controller(team, office):
    office.fate_of = lambda job: EndReason.USER_ERROR
    held = orchestrator.launch(team.job, ["limits.hold_on_failure=8h"])
    office.pass_time(minutes=10)
    team.serve()
    team.be("bo")
    office.pass_time(minutes=10)
    assert len(office.machines) == 1
    assert (run("cancel", held.id).exit_code, office.machines) == (0, {})

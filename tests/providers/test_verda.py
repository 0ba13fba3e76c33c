"""Verda's own traps: a project's credentials on each machine, and all that it bills until it is deleted."""

import json
from dataclasses import replace

import pytest

import orchestrator
from orchestrator.market.accounts import Accounts
from orchestrator.market.provider import Fault, ProviderError
from orchestrator.market.settings import load_settings, save_provider_settings, settings_path
from tests.fakes.fixtures import provider_of, request_to
from tests.fakes.verda import CLIENT_ID, CLIENT_SECRET, EMPTY_PROJECT
from tests.support.command import run
from tests.support.jobs import mistakes_of
from tests.support.processes import read_each, until

PROFILES = f"""\
[default]
verda_client_id = client-of-the-main-project
verda_client_secret = its-secret
[training]
verda_client_id = {CLIENT_ID}
verda_client_secret = {CLIENT_SECRET}
"""


def refusal_of(call, *arguments):
    with pytest.raises(ProviderError) as raised:
        call(*arguments)
    return raised.value


def offer_named(verda, name):
    return next(offer for offer in provider_of(verda).offers().offers if offer.id == f"verda:{name}")


def launched(verda, **changes):
    provider = provider_of(verda)
    provider.launch(request_to(verda, **changes))
    return provider


def remains(verda):
    with verda.lock:
        return [*verda.alive(), *verda.disks(), *(script["name"] for script in verda.scripts.values())]


def checks(result):
    found = orchestrator.doctor().checks
    return {check.subject: check.detail for check in found if check.result == result and "verda" in check.subject}


@pytest.fixture
def not_set_up(verda):
    save_provider_settings("verda", {"client_ids": []})
    verda.calls.clear()
    return verda


def test_credentials_that_setup_has_not_accepted_are_never_used(not_set_up):
    provider = provider_of(not_set_up)
    assert "setup verda" in provider.missing()
    assert {offer.price_source for offer in provider.offers().offers} == {"snapshot"}
    assert refusal_of(provider.launch, request_to(not_set_up)).fault is Fault.CREDENTIALS
    assert (not_set_up.calls, provider.saved_login()) == ([], {})


@pytest.mark.parametrize(
    ("add", "named"),
    [
        (lambda verda: verda.add_foreign("web"), "the machine web"),
        (lambda verda: verda.add_volume("data"), "the volume data"),
        (lambda verda: verda.add_volume("old", "deleted"), "the deleted volume old"),
        (lambda verda: verda.add_script("init"), "the startup script init"),
        (lambda verda: verda.other_products["clusters"].append({"hostname": "big"}), "the cluster big"),
        (lambda verda: verda.other_products["job-deployments"].append({"name": "api"}), "the job deployment api"),
    ],
)
def test_setup_refuses_a_project_that_holds_something_else(not_set_up, add, named):
    add(not_set_up)
    (mistake,) = mistakes_of(orchestrator.setup, "verda")
    assert named in mistake.problem
    assert provider_of(not_set_up).missing()


def test_setup_accepts_a_colleagues_machines_and_stores_no_secret(not_set_up):
    not_set_up.add_foreign("orchestrate-0ther000-run-1")
    for _ in range(2):
        run("setup", "verda")
    assert load_settings().providers["verda"]["client_ids"] == [CLIENT_ID]
    assert CLIENT_SECRET not in settings_path().read_text()


def test_setup_takes_a_saved_profile_only_by_its_name(not_set_up, tmp_path, monkeypatch):
    (tmp_path / "credentials").write_text(PROFILES)
    monkeypatch.setenv("VERDA_HOME", str(tmp_path))
    monkeypatch.delenv("VERDA_CLIENT_SECRET")
    assert "a project of its own" in run("setup", "verda", expect=2).stderr
    assert "training" in mistakes_of(orchestrator.setup, "verda", profile="trainig")[0].fix
    run("setup", "verda", "--profile", "training")
    # The user goes on working in the main project, in the same shell.
    monkeypatch.setenv("VERDA_CLIENT_ID", "client-of-the-main-project")
    monkeypatch.setenv("VERDA_CLIENT_SECRET", "its-secret")
    launched(not_set_up)
    (script,) = not_set_up.secrets()
    assert "its-secret" not in script["script"]


def test_setup_does_not_leave_a_project_in_which_machines_are_billed(verda, tmp_path, monkeypatch):
    (tmp_path / "credentials").write_text(f"{PROFILES}[new]\nverda_client_id={EMPTY_PROJECT}\nverda_client_secret=s")
    monkeypatch.setenv("VERDA_HOME", str(tmp_path))
    monkeypatch.delenv("VERDA_CLIENT_SECRET")
    provider = launched(verda)
    (machine,) = provider.machines()
    assert machine.name in mistakes_of(orchestrator.setup, "verda", profile="new")[0].problem
    run("setup", "verda", "--profile", "training")
    provider.terminate(machine.name)
    run("setup", "verda", "--profile", "new")
    assert load_settings().providers["verda"]["client_ids"] == [CLIENT_ID, EMPTY_PROJECT]


def test_a_wrong_secret_is_refused_and_not_shown(not_set_up, monkeypatch):
    monkeypatch.setenv("VERDA_CLIENT_SECRET", "planted-and-wrong")
    error = refusal_of(orchestrator.setup, "verda")
    assert (error.fault, "planted" in str(error)) == (Fault.CREDENTIALS, False)
    assert provider_of(not_set_up).missing()


def test_a_machine_that_was_added_later_stops_launches_and_doctor_says_so(verda, hub):
    provider = launched(verda)
    verda.add_foreign("web")
    error = refusal_of(provider.launch, request_to(verda, "run-2"))
    assert (error.fault, "the machine web" in str(error)) == (Fault.CREDENTIALS, True)
    provider.terminate("run-1")
    assert remains(verda) == ["web", "attached"]
    verda.balance = 0
    assert list(checks("failed")) == ["verda project", "verda balance"]


def test_offers_have_each_locations_price_and_each_markets_stock(verda):
    found = provider_of(verda).offers()
    offers = {offer.id.removeprefix("verda:"): (offer.usd_per_hour, offer.stock) for offer in found.offers}
    assert offers["1A100.22V:FIN-01:spot"] == (1.0, None)
    assert offers["2A100.44V:FIN-02:on_demand"] == (4.4, None)
    assert offers["1H100.80S.30V:FIN-02:spot"] == (2.75, None)
    assert offers["1H100.80S.30V:FIN-02:on_demand"] == (5.5, "none")
    assert {offer.instance for offer in found.offers} == {"1A100.22V", "2A100.44V", "1H100.80S.30V"}
    assert found.unknown_gpus == ("B300 SXM6 262GB",)
    assert "1B200.30V" in found.notes[0]


def test_a_price_in_euros_is_not_taken_for_dollars(verda):
    request = request_to(verda)
    verda.types[0]["currency"] = "eur"
    assert offer_named(verda, "1A100.22V:FIN-01:spot").usd_per_hour == 0
    assert refusal_of(provider_of(verda).launch, request).fault is Fault.UNSUPPORTED


def test_the_image_has_docker_and_a_driver_that_the_attempt_runs_on(verda):
    launched(verda)
    assert [instance["image"] for instance in verda.instances.values()] == ["24.04.cuda13.2.docker"]
    verda.types[0]["supported_os"] = ["ubuntu-24.04-cuda-12.8-open-docker"]
    assert offer_named(verda, "1A100.22V:FIN-01:spot").cuda == 12.8
    provider = launched(verda, name="run-2")
    assert refusal_of(provider.launch, request_to(verda, "run-3", stack="trl-vllm")).fault is Fault.UNSUPPORTED
    assert (len(verda.alive()), len(verda.keys)) == (2, 1)


def test_a_bundled_price_is_launched_where_there_is_stock_and_is_corrected(verda):
    bundled = provider_of(verda).bundled_offers().offers
    offer = next(offer for offer in bundled if offer.id == "verda:1H100.80S.30V:spot")
    (machine,) = launched(verda, offer=offer).machines()
    assert [instance["location_code"] for instance in verda.instances.values()] == ["FIN-02"]
    assert machine.usd_per_hour == 2.75 != offer.usd_per_hour


@pytest.mark.parametrize(("spot_price", "most_usd_per_hour"), [("1.2", 1.1), ("1.6", None)])
def test_nothing_is_rented_at_a_price_that_has_risen_too_far(verda, spot_price, most_usd_per_hour):
    request = request_to(verda, max_usd_per_hour=most_usd_per_hour)
    verda.types[0]["spot_price"] = spot_price
    assert f"now costs ${spot_price}0/h" in str(refusal_of(provider_of(verda).launch, request))
    assert remains(verda) == []


def test_a_refused_launch_leaves_no_script_with_the_secrets(verda):
    provider, request = provider_of(verda), request_to(verda)
    verda.balance = 0
    faults = [refusal_of(provider.launch, request).fault]
    verda.balance, verda.most_instances = 50, 0
    faults.append(refusal_of(provider.launch, request).fault)
    assert (faults, remains(verda)) == ([Fault.BALANCE, Fault.QUOTA], [])
    verda.most_instances = 1
    provider.launch(request)
    assert refusal_of(provider.launch, replace(request, name="run-2")).fault is Fault.BUSY


def test_a_gateways_503_is_not_taken_for_a_lack_of_capacity(verda):
    provider = provider_of(verda)
    verda.gateway_fails_next_create = verda.hides_new_machines = True
    assert refusal_of(provider.launch, request_to(verda)).fault is Fault.TRANSIENT
    assert refusal_of(provider.terminate, "run-1").fault is Fault.TRANSIENT
    assert len(verda.secrets()) == 1, "without its script, the machine could not delete itself"
    verda.hides_new_machines = False
    provider.terminate("run-1")
    assert remains(verda) == []


@pytest.mark.parametrize("market", ["spot", "on_demand"])
@pytest.mark.parametrize("refuses_named_volumes", [False, True])
def test_a_delete_leaves_nothing_not_even_in_the_trash(verda, market, refuses_named_volumes):
    verda.refuses_named_volumes = refuses_named_volumes
    launched(verda, offer=offer_named(verda, f"1A100.22V:FIN-01:{market}"))
    provider_of(verda).terminate("run-1")
    assert remains(verda) == []


def test_a_delete_that_is_refused_inside_a_207_does_not_count(verda):
    verda.first_status = "provisioning"
    provider = launched(verda)
    assert "provisioning" in str(refusal_of(provider.terminate, "run-1"))
    assert [machine.state for machine in provider.machines()] == ["running"]
    verda.set_status("running")
    provider.terminate("run-1")
    assert remains(verda) == []


def test_an_eviction_takes_the_volume_with_it_with_no_controller(verda):
    launched(verda)
    verda.take_away()
    assert verda.disks() == []


def test_a_machine_whose_volume_was_kept_is_not_deleted_until_that_is(verda):
    verda.ignores_the_volume_policy = True
    first = launched(verda)
    verda.take_away()
    for provider in (first, provider_of(verda)):
        assert [(machine.state, machine.keeps_its_disk) for machine in provider.machines()] == [("ended", True)]
    (volume,) = verda.volumes.values()
    volume["status"] = "detaching"
    assert [machine.verdict for machine in orchestrator.gc(delete=True).machines] == ["delete_failed"]
    volume["status"] = "detached"
    assert [machine.verdict for machine in orchestrator.gc(delete=True).machines] == ["deleted"]
    assert remains(verda) == []


@pytest.mark.parametrize(
    ("status", "expected"),
    [
        ("offline", ("ended", True, None)),
        ("installation_failed", ("ended", True, None)),
        ("no_capacity", ("ended", False, Fault.NO_CAPACITY)),
        ("from_the_future", ("running", False, None)),
    ],
)
def test_a_status_says_what_is_still_billed(verda, status, expected):
    provider = launched(verda)
    verda.set_status(status)
    assert [(machine.state, machine.is_still_billed, machine.refusal) for machine in provider.machines()] == [expected]
    provider.terminate("run-1")
    assert remains(verda) == []


def test_gc_finds_scripts_on_every_page_and_volumes_in_the_trash(verda):
    verda.largest_page = 2
    prefix = f"orchestrate-{Accounts().owner}-"
    for name in (*(f"orchestrate-0ther000-run-{number}" for number in range(4)), f"{prefix}a-1", f"{prefix}b-1.log"):
        verda.add_script(name)
    verda.add_volume(f"{prefix}c-1", "deleted")
    assert [machine.name for machine in orchestrator.gc(delete=True).machines] == ["a-1", "b-1", "c-1"]
    assert remains(verda) == [f"orchestrate-0ther000-run-{number}" for number in range(4)]


def test_a_token_is_kept_until_it_is_old_or_refused(verda):
    provider = provider_of(verda)
    verda.calls.clear()
    provider.machines()
    provider.machines()
    verda.tokens.clear()
    provider.machines()
    assert verda.calls.count("POST /v1/oauth2/token") == 2


def running(verda, **changes):
    """Boot a machine whose agent runs until the file `done` is in its folder."""
    verda.executes = True
    verda.stand_ins["python3"] = 'env > "$HOME/env.log"; until [ -e "$HOME/done" ]; do sleep 0.1; done'
    launched(verda, **changes)
    computer = verda.computers[-1]
    until(lambda: "ORCHESTRATE_SECRETS" in computer.log("env"))
    return computer


@pytest.mark.slow
@pytest.mark.parametrize("has_systemd", [True, False])
def test_a_machine_deletes_its_script_at_once_and_only_itself_at_the_end(verda, has_systemd):
    if not has_systemd:
        del verda.stand_ins["systemctl"]
    neighbours = [f"run-{number}" for number in range(10, 21)]
    provider, request = provider_of(verda), request_to(verda)
    for name in neighbours:
        provider.launch(replace(request, name=name))
    computer = running(verda)
    until(lambda: len(verda.secrets()) == len(neighbours))
    arguments = read_each(computer.processes(), lambda process: process.cmdline()).values()
    assert "planted" not in json.dumps([computer.log(), computer.log("env"), *arguments])
    verda.tokens.clear()
    (computer.folder / "done").touch()
    until(lambda: len(verda.alive()) == len(neighbours))
    assert [machine.name for machine in provider.machines()] == neighbours
    assert (verda.disks(), computer.log("shutdown")) == (["attached"] * len(neighbours), "")


@pytest.mark.slow
def test_a_rate_limit_does_not_leave_the_script_with_the_secrets_for_the_whole_run(verda):
    verda.throttles_next_script_delete = True
    running(verda)
    until(lambda: not verda.secrets())
    assert (len(verda.alive()), verda.throttles_next_script_delete) == (1, False)


@pytest.mark.slow
@pytest.mark.parametrize(("refuses_named_volumes", "disks"), [(False, []), (True, ["deleted"])])
def test_a_machine_keeps_trying_until_it_is_deleted(verda, refuses_named_volumes, disks):
    verda.first_status, verda.refuses_named_volumes = "provisioning", refuses_named_volumes
    computer = running(verda)
    (computer.folder / "done").touch()
    until(lambda: "PUT /v1/instances" in verda.calls)
    verda.set_status("running")
    until(lambda: not verda.alive())
    assert verda.disks() == disks


@pytest.mark.slow
def test_a_machine_that_has_rebooted_deletes_itself_and_does_not_train_again(verda):
    computer = running(verda)
    computer.power_off()
    (computer.folder / "env.log").unlink()
    unit = (computer.folder / "enabled.service").read_text()
    verda.boot(unit.partition("ExecStart=")[2].splitlines()[0].split(), {})
    until(lambda: not remains(verda))
    assert [machine.log("env") for machine in verda.computers] == ["", ""]


@pytest.mark.slow
def test_a_machine_that_is_being_shut_down_deletes_itself(verda):
    save_provider_settings("verda", {"linger_s": 600})
    computer = running(verda)
    read_each(computer.processes(), lambda process: process.terminate())
    assert until(lambda: not remains(verda))

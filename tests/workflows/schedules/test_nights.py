import csv
import io
import json
import os
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

import orchestrator
from orchestrator.base.errors import OrchestrateError
from orchestrator.state.database import Database
from orchestrator.store.records import EndReason
from orchestrator.workflows.schedules import nights
from orchestrator.workflows.schedules.record import Schedules
from orchestrator.workflows.schedules.scheduler import Scheduler
from tests.support.command import run, run_json
from tests.support.jobs import mistakes_of
from tests.support.world import Crash

pytestmark = pytest.mark.slow

BERLIN = ZoneInfo("Europe/Berlin")


def add(office, *overrides, **rules):
    return orchestrator.schedule_add("nightly", office.job, overrides, **{"cron": "0 2 * * *", "tz": "UTC", **rules})


def states():
    return [each.state for each in orchestrator.schedule_history("nightly")]


def published(office):
    return (office.folder / "out/support/adapter_model.safetensors").read_text()


def add_a_row(office):
    with (office.folder / "rows.jsonl").open("a") as rows:
        rows.write(
            json.dumps({"prompt": f"what happened at {office.now:%j %H}?", "completion": f"{office.now:%j}"}) + "\n"
        )


def test_thirty_nights(office, monkeypatch):
    """Berlin's clocks skip 02:30 on 28 March, which is night 13."""
    pushed = []
    monkeypatch.setattr("orchestrator.results.publication.check_access", lambda *_, **__: None)
    monkeypatch.setattr(
        "orchestrator.results.publication.push", lambda *_, message, **__: pushed.append(message[4:]) or "url"
    )
    rules = {"cron": "30 2 * * *", "tz": "Europe/Berlin", "finish_by": "07:00", "skip_unchanged": True}
    add(office, "output.hub_repo=acme/support", **rules, monthly_budget=10)
    preempted, unchanged, regressed, outage, broken = {3, 13, 24}, {6, 7}, {10: 1.3, 27: 2.4}, {17, 18, 19}, {22}
    for night in range(1, 31):
        day = datetime(2027, 3, 15, tzinfo=BERLIN) + timedelta(days=night)
        office.loss_of = lambda job, night=night: regressed.get(night, 1.2 - night / 200)
        if night not in unchanged:
            add_a_row(office)
        if night in broken:
            (office.folder / "rows.jsonl").rename(office.folder / "moved")
        if night in preempted:
            office.pass_time(until=day.replace(hour=3, minute=12) if night == 13 else day.replace(hour=2, minute=42))
            assert len(office.machines) == 1
            office.preempt()
        office.pass_time(until=day.replace(hour=12), watched=night not in outage)
        if night in broken:
            (office.folder / "moved").rename(office.folder / "rows.jsonl")
        office.restart()

    history = orchestrator.schedule_history("nightly")
    expected = dict.fromkeys(range(1, 31), "passed") | dict.fromkeys(unchanged, "skipped")
    expected |= (
        dict.fromkeys(regressed, "held") | dict.fromkeys(outage, "missed") | dict.fromkeys(broken, "not_started")
    )
    assert dict(enumerate(states(), 1)) == expected
    assert [each.due.isoformat()[11:] for each in history[11:14]] == [
        "02:30:00+01:00",
        "03:00:00+02:00",
        "02:30:00+02:00",
    ]
    assert "worse than" in history[9].reason
    assert "no better than the base model's 2" in history[26].reason
    assert "no file matches 'rows.jsonl'" in history[21].reason
    assert pushed == [each.run for each in history if each.state == "passed"]
    assert published(office) == history[-1].run
    assert (len(office.launched), office.machines) == (24 + len(preempted), {})

    digests = {each["key"][-5:]: each for each in office.alerts()}
    assert len(digests) == len(office.alerts()) == 30 - len(outage) + 1
    assert digests["03-21"]["title"] == "Schedules on 2027-03-21: 1 skipped"
    assert digests["04-03"]["title"] == "Schedules on 2027-04-03: 3 missed"
    assert "could not start: " in digests["04-06"]["body"]

    report = orchestrator.report(by="tag:schedule")
    rows = list(csv.DictReader(io.StringIO(orchestrator.render(report, "csv"))))
    assert [each.id for each in report.runs] == [each.run for each in history if each.run]
    assert len(rows) == len(office.launched)
    assert sum(float(row["usd"]) for row in rows) == pytest.approx(report.total_usd, abs=1e-9)
    assert report.total_usd == pytest.approx(sum(each.usd for each in history), abs=1e-4)
    # Each run trains for 20 minutes. A loss 7 minutes in costs the 3 since the checkpoint, at $0.36 or $0.37 an hour.
    assert report.split.training_usd == pytest.approx(24 * 20 / 60 * 0.36, rel=0.01)
    assert report.split.redone_usd == pytest.approx(len(preempted) * 3 / 60 * 0.36, rel=0.01)
    assert [(each.key, each.runs) for each in report.groups] == [("nightly", 24)]
    march, april = (orchestrator.report(since=month, until=month).total_usd for month in ("2027-03", "2027-04"))
    assert march + april == pytest.approx(report.total_usd, abs=1e-9)
    assert orchestrator.schedule_list()[0].month_usd == pytest.approx(april, rel=0.05)


@pytest.mark.parametrize("where", ["claim", "change", "put"])
@pytest.mark.parametrize("call", range(1, 4))
def test_a_crash_at_any_write_leaves_one_launch(office, monkeypatch, where, call):
    add(office)
    real, calls = getattr(Schedules, where), []

    def crashing(*arguments):
        result = real(*arguments)
        calls.append(where)
        if len(calls) == call:
            raise Crash
        return result

    monkeypatch.setattr(Schedules, where, crashing)
    end = office.now + timedelta(days=3)
    with pytest.raises(Crash):
        office.pass_time(until=end)
    office.restart()
    office.pass_time(until=end)
    assert (states(), len(office.launched), len(orchestrator.runs())) == (["passed"] * 3, 3, 3)


def test_of_two_controllers_that_prepare_the_same_night_one_starts_it(office, monkeypatch):
    add(office)
    office.set_clock(office.now + timedelta(hours=14))
    real, drafts = nights.draft_night, []

    def overtaken(schedules, schedule, night):
        drafts.append(draft := real(schedules, schedule, night))
        if len(drafts) == 1:
            nights.advance_night(night.schedule, night.due)
        return draft

    monkeypatch.setattr(nights, "draft_night", overtaken)
    office.finish()
    assert (len(drafts), states(), [each.id for each in orchestrator.runs()]) == (
        2,
        ["passed"],
        [drafts[1].night.runs[0]],
    )


@pytest.mark.parametrize(
    ("overlap", "expected"),
    [
        ("skip", ["passed", "skipped", "running"]),
        ("queue", ["passed", "running", "due"]),
        ("replace", ["failed", "failed", "running"]),
    ],
)
def test_overlap(office, overlap, expected):
    add(office, cron="*/20 * * * *", overlap=overlap)
    for _ in range(65):
        office.pass_time(minutes=1)
        assert len(office.machines) <= 1
    assert states() == expected


def test_a_night_replaces_a_run_that_was_taken_back_from_another_computer(office):
    add(office, cron="*/20 * * * *", overlap="replace")
    office.pass_time(minutes=30)
    (run,) = office.database.all()
    office.database.update(run.id, lambda stored: stored.but(parent=None))
    office.pass_time(minutes=15)
    assert states() == ["failed", "running"]


@pytest.mark.parametrize(
    ("rules", "expected"),
    [({}, "passed"), ({"missed": "skip"}, "missed"), ({"finish_by": "07:00"}, "missed")],
)
def test_after_an_outage_at_most_the_latest_night_runs(office, rules, expected):
    add(office, **rules)
    office.pass_time(days=3, watched=False)
    office.finish()
    assert states() == ["missed", "missed", expected]


@pytest.mark.parametrize("grid", [(), ["lora.rank=8,16"]])
def test_a_run_that_ended_during_an_outage_does_not_cost_the_next_night(office, grid):
    add(office, grid=grid)
    office.pass_time(hours=14, minutes=10)
    office.pass_time(days=1, watched=False)
    office.restart()
    office.finish()
    assert states() == ["passed", "passed"]


def test_finish_by_is_the_deadline_of_the_run(office):
    add(office, finish_by="5am", tz="Asia/Tokyo")
    office.pass_time(hours=6)
    assert orchestrator.runs()[0].deadline.isoformat() == "2027-03-15T20:00:00+00:00"


def test_the_monthly_budget_ends_the_month_and_the_next_begins_afresh(office):
    office.set_clock(office.now.replace(day=27))
    add(office, monthly_budget="$0.33")
    office.pass_time(days=5)
    history = orchestrator.schedule_history("nightly")
    assert states() == ["passed", "passed", "not_started", "not_started", "passed"]
    assert "is left of its monthly budget of $0.33" in history[2].reason
    assert sum(each.usd for each in history[:4]) <= 0.33


def test_a_pause_is_not_made_up_for(office):
    add(office)
    assert run_json("schedule", "pause", "nightly")["next"] == []
    office.pass_time(days=2)
    assert run_json("schedule", "resume", "nightly")["next"][0] == "2027-03-18T02:00:00Z"
    office.pass_time(days=1)
    assert (states(), len(office.alerts())) == (["passed"], 2)


def test_a_clock_that_was_a_year_ahead_does_not_silence_the_schedule(office):
    add(office, missed="skip")
    office.set_clock((now := office.now) + timedelta(days=365))
    office.look()
    office.set_clock(now)
    office.pass_time(days=1)
    assert states() == ["passed"]


def test_a_failed_run_publishes_nothing_and_is_tried_again_though_nothing_changed(office):
    add(office, skip_unchanged=True)
    office.fate_of = lambda job: EndReason.USER_ERROR
    office.pass_time(days=1)
    assert not (office.folder / "out").exists()
    office.fate_of = lambda job: None
    office.pass_time(days=2)
    assert states() == ["failed", "passed", "skipped"]


@pytest.mark.parametrize(
    ("fate", "second"),
    [(EndReason.USER_ERROR, "passed"), (EndReason.BUDGET, "passed"), (EndReason.DIVERGED, "skipped")],
)
def test_a_sweep_that_left_trials_unfinished_is_tried_again_though_nothing_changed(office, fate, second):
    add(office, grid=["lora.rank=8,16"], skip_unchanged=True)
    office.fate_of = lambda job: fate if job.lora.rank == 16 else None
    office.pass_time(days=1)
    office.fate_of = lambda job: None
    office.pass_time(days=2)
    assert states() == ["passed", second, "skipped"]


def test_a_push_that_fails_is_repeated_and_then_told(office, monkeypatch):
    def refuse(*_):
        tries.append(office.now)
        raise OrchestrateError("the Hub is down")

    tries = []
    monkeypatch.setattr(nights, "publish_run", refuse)
    add(office, "output.hub_repo=acme/support")
    office.pass_time(days=1)
    (night,) = orchestrator.schedule_history("nightly")
    assert (night.state, night.published, len(set(tries))) == ("passed", False, 4)
    assert "It was not published: the Hub is down" in office.alerts()[0]["body"]


def test_a_scheduled_sweep_is_gated_by_its_best_trial(office):
    office.loss_of = lambda job: 1 + job.lora.rank / 100
    add(office, grid=["lora.rank=16,8"])
    office.pass_time(days=2)
    first, second = orchestrator.schedule_history("nightly")
    assert (second.state, second.score, len(office.launched)) == ("passed", pytest.approx(1.08), 4)
    assert published(office) == second.run == orchestrator.sweep_status(second.sweep).best != first.run
    assert [each["key"][:6] for each in office.alerts()] == ["digest"] * 2


def test_a_sweep_that_runs_out_of_its_month_keeps_within_it_and_says_why(office):
    add(office, grid=["lora.rank=8,16,32"], monthly_budget=0.25)
    office.pass_time(days=1)
    (night,) = orchestrator.schedule_history("nightly")
    assert (night.state, "budget" in night.reason, night.usd <= 0.25) == ("failed", True, True), night.reason


def test_a_night_by_hand_is_gated_and_never_overlaps(office):
    add(office)
    assert "pass --yes" in run("schedule", "run", "nightly", expect=2).stderr
    assert run_json("schedule", "run", "nightly", "--yes", "--detach")["by_hand"]
    assert "under way" in mistakes_of(orchestrator.schedule_run, "nightly")[0].problem
    office.finish()
    assert "by hand  passed" in run("schedule", "history", "nightly").stdout


def test_removing_keeps_the_runs_and_replacing_keeps_the_history(office):
    add(office)
    office.pass_time(days=1)
    assert "--replace" in mistakes_of(add, office)[0].fix
    assert add(office, cron="0 13 * * *", replace=True).last.state == "passed"
    office.pass_time(minutes=65)
    assert "goes on, and will not be published" in run("schedule", "remove", "nightly").stdout
    office.pass_time(days=2)
    assert [each.state for each in orchestrator.runs()] == ["succeeded"] * 2
    assert (run_json("schedule", "list"), Database().needs_controller()) == ({"schedules": []}, False)


def test_replacing_loses_no_night_and_ends_no_pause(office):
    add(office)
    office.pass_time(hours=14, minutes=5, watched=False)
    add(office, monthly_budget=5, replace=True)
    office.finish()
    assert states() == ["passed"]
    orchestrator.schedule_pause("nightly")
    assert add(office, replace=True).paused


def test_replacing_keeps_the_monthly_budget_until_another_or_none_is_given(office):
    add(office, monthly_budget=5)
    assert add(office, cron="0 3 * * *", replace=True).monthly_budget == 5
    assert add(office, monthly_budget="7", replace=True).monthly_budget == 7
    assert add(office, monthly_budget="none", replace=True).monthly_budget is None


@pytest.mark.parametrize(
    ("loss", "overrides", "rules"), [(1, ["output.dir=elsewhere"], {}), (2.1, [], {"gate": False})]
)
def test_a_new_destination_or_gate_is_a_change(office, loss, overrides, rules):
    office.loss_of = lambda job: loss
    add(office, skip_unchanged=True)
    office.pass_time(days=1)
    add(office, *overrides, skip_unchanged=True, replace=True, **rules)
    office.pass_time(days=2)
    assert states()[1:] == ["passed", "skipped"]


def rehearse_a_night(office, **rules):
    office.clouds["local"] = office.clouds["aws"]
    add(office, rehearse=True, replace=True, **rules)
    office.pass_time(days=1)
    assert states()[-1] == "passed"


def test_a_rehearsed_night_neither_stands_for_a_real_one_nor_spends_its_budget(office):
    rehearse_a_night(office)
    assert add(office, skip_unchanged=True, replace=True).month_usd == 0
    office.pass_time(days=1)
    assert states() == ["passed", "passed"]


def test_a_rehearsed_night_does_not_lower_the_gate(office):
    add(office)
    office.pass_time(days=1)
    office.loss_of = lambda job: 1.8
    rehearse_a_night(office, gate=False)
    add(office, replace=True)
    office.pass_time(days=1)
    assert states()[-1] == "held"


def test_add_says_when_no_controller_will_fire_it(office, home):
    arguments = ("schedule", "add", "nightly", office.job, "--cron", "30 2 * * *", "--tz", "Europe/Berlin")
    assert "No controller will be alive to fire this schedule" in run(*arguments).stdout
    (home / "controller.once").touch()
    os.utime(home / "controller.once", (office.now.timestamp() - 60,) * 2)
    assert run_json(*arguments, "--replace")["warnings"] == []
    assert run_json("schedule", "next", "nightly", "--after", "2027-03-27T12:00", "--count", 2) == {
        "next": ["2027-03-28T03:00:00+02:00", "2027-03-29T02:30:00+02:00"]
    }


@pytest.mark.parametrize(
    ("overrides", "rules", "said"),
    [
        (["data.train=missing.jsonl"], {}, "no file matches"),
        (["data.holdout=0"], {}, "--no-gate"),
        ([], {"metric": "reward"}, "choose from loss"),
        ([], {"overlap": "maybe"}, "choose from skip, queue or replace"),
        ([], {"grid": ["lora.rank=0,8"]}, "--grid: lora.rank"),
        ([], {"monthly_budget": "0"}, "--monthly-budget"),
    ],
)
def test_a_schedule_that_could_never_run_is_refused(office, overrides, rules, said):
    assert said in str(mistakes_of(add, office, *overrides, **rules)[0])
    assert orchestrator.schedule_list() == []


def test_odd_numbers_and_bytes_end_in_no_traceback(office):
    for rules in ({"cron": "9" * 5000 + " 2 * * *"}, {"metric": "\udcff", "gate": False}):
        assert mistakes_of(add, office, **rules)
    assert add(office, finish_by="0.00001s").finish_by == "1s"
    assert orchestrator.schedule_history("nightly", count=10**30) == []


def test_a_schedule_that_raises_holds_no_other_up(office, monkeypatch):
    orchestrator.schedule_add("broken", office.job, cron="0 2 * * *", tz="UTC")
    add(office)
    claim = Scheduler._claim
    monkeypatch.setattr(
        Scheduler, "_claim", lambda self, one, now: 1 / 0 if one.name == "broken" else claim(self, one, now)
    )
    office.pass_time(until=orchestrator.schedule_next("nightly")[0] + timedelta(hours=1))
    assert states() == ["passed"]

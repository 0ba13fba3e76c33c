import re
from types import SimpleNamespace

import orchestrator
from orchestrator.market.provider import Machine
from orchestrator.state.database import Database
from tests.support.command import run, run_json
from tests.support.crowd import crowd
from tests.support.office import Cloud


def listed(*options):
    return re.findall(r"^\s*(r\d{3}) ", run("status", *options).stdout, flags=re.MULTILINE)


def test_a_program_gets_every_run_oldest_first_and_a_terminal_the_newest(office, monkeypatch):
    newest = crowd(office, 60)
    ids = [f"r{number:03}" for number in range(60)]
    assert listed() == ids
    monkeypatch.setattr(
        "orchestrator.cli.commands.runs.sys", SimpleNamespace(stdout=SimpleNamespace(isatty=lambda: True))
    )
    assert [status["id"] for status in run_json("status")["runs"]] == [*ids, newest.id]
    assert (listed(), listed("--page", 2), listed("--all")) == (ids[11:], ids[:11], ids)
    assert "50 of 61 runs, page 1 of 2. --page 2 shows the next" in run("status").stdout


def test_filters_sort_and_pages_go_together(office):
    crowd(office, 20)
    options = ("--name", "JOB-1", "--tag", "half=a", "--state", "succeeded", "--provider", "aws", "--model", "smol")
    assert listed(*options) == ["r004", "r010", "r016"]
    page = run_json("status", *options, "--sort", "-date", "--limit", 2, "--page", 2)
    assert ([status["id"] for status in page["runs"]], page["total"], page["pages"]) == (["r004"], 3, 2)
    assert "is --page 2" in run("status", *options, "--limit", 2, "--page", 9).stdout
    assert "No run passes these filters" in run("status", "--name", "%").stdout
    assert "--state: is for a list" in run("status", "job-1", "--state", "failed", expect=2).stderr
    assert "--all: has no pages" in run("status", "--all", "--page", 2, expect=2).stderr


def test_a_search_opens_only_the_runs_on_its_page(office, monkeypatch):
    crowd(office, 30)
    opened, parse = [], Database._parse
    monkeypatch.setattr(Database, "_parse", lambda database, text: (opened.append(text), parse(database, text))[1])
    assert orchestrator.search_runs(sort="name", limit=3).total == 31
    assert len(opened) == 3
    assert (orchestrator.status("job-2").id, len(opened)) == ("r029", 4)


def test_a_going_run_is_sorted_by_what_it_has_cost_so_far_and_a_refusal_is_no_provider(office):
    ended = crowd(office, 0)
    office.clouds["aws"].sold_out = True
    going = orchestrator.launch(office.job, ["train.steps=2000"])
    office.pass_time(minutes=3)
    assert [status.id for status in orchestrator.search_runs(sort="cost").runs] == [going.id, ended.id]
    office.pass_time(hours=1)
    assert [status.id for status in orchestrator.search_runs(sort="cost").runs] == [ended.id, going.id]
    assert orchestrator.status(going.id).attempts[0].provider == "aws"
    assert [status.id for status in orchestrator.search_runs(provider="aws").runs] == [ended.id]


def test_no_filter_hides_a_machine_that_may_still_be_billed(office, monkeypatch):
    launched = orchestrator.launch(office.job)
    monkeypatch.setattr(Cloud, "machines", lambda cloud: [Machine(name, "running") for name in office.launched])
    office.pass_time(minutes=60)
    assert f"The machine {launched.id}-1" in run("status", "--name", "another").stdout


def test_comparisons_and_reports_say_what_they_leave_out(office):
    crowd(office, 24)
    assert "This leaves out 5 older runs" in run("compare").stdout
    assert "report --all" in run("report").stdout
    assert "report --all" not in run("report", "--all").stdout
    assert "22 more are not drawn" in run("report", "--format", "html").stdout

import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import orchestrator
from orchestrator.reports.html import as_html
from orchestrator.reports.markdown import as_markdown
from orchestrator.reports.page import Page, Table, Text
from orchestrator.reports.run_pages import RunMetrics, run_page
from tests.support.command import run
from tests.support.jobs import write_job

PIECES = [*"\\`*_[]()<>|~#!&$@:-+=. \n1a", "<script>", "&amp;", "www.a.org", "http://a.org", ":smile:", "1.", "---"]


@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=12).map("".join).filter(str.strip))
def test_any_text_stays_text_in_markdown(text):
    page = Page(text, blocks=[Text(text), Table([text], [[text]])])
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(as_markdown(page))
    inline = [token.children for token in tokens if token.type == "inline"]
    assert [[(child.type, child.content) for child in children] for children in inline] == [
        [("text", " ".join(text.split()))]
    ] * 4


def test_text_stays_text_on_the_terminal_and_in_spreadsheets(nasty):
    _, sweep, text = nasty
    for arguments in (["report", "--by", "job"], ["compare"], ["status", sweep], ["schedule", "list"]):
        said = run(*arguments).stdout
        assert (text in said, "\x1b" in said) == (True, False)
    written = run("report", "--format", "csv").stdout
    header, *rows = csv.reader(io.StringIO(written))
    assert f"tag:{text}" in header
    assert {text, "'=1+1", "a;=1+1\n@x"} <= {cell for row in rows for cell in row}
    assert not [cell for row in rows for cell in row if cell.startswith(("=", "+", "-", "@"))]


def test_a_plan_has_every_provider_gpu_and_market_in_each_format(tmp_path):
    plan = orchestrator.plan(job := write_job(tmp_path, model="meta-llama/Llama-3.1-8B"))
    rows = list(csv.DictReader(io.StringIO(run("plan", job, "--format", "CSV").stdout)))
    assert [row["id"] for row in rows] == [offer.id for offer in (*plan.candidates, *plan.rejected)]
    assert float(rows[0]["usd_to_finish"]) == pytest.approx(plan.candidates[0].usd_to_finish, abs=1e-6)
    markdown = run("plan", job, "--format", "md").stdout
    for offer in plan.candidates:
        assert any(
            all(word in line for word in (f"| {offer.provider}", offer.gpu_variant, offer.market.replace("_", "-")))
            for line in markdown.splitlines()
        )
    assert f"| required | {plan.candidates[0].required_gib:.2f} GiB |" in markdown
    assert json.loads(run("plan", job, "--format", "json").stdout)["candidates"][0]["id"] == plan.candidates[0].id


@pytest.mark.parametrize("settings", [[], ["tuning=qlora"], ["tuning=full"], ["resources.providers=local"]])
def test_a_plans_page_marks_the_chosen_offer_and_gives_the_memory_on_that_one(tmp_path, settings):
    model = {} if "resources.providers=local" in settings else {"model": "meta-llama/Llama-3.1-8B"}
    plan = orchestrator.plan(write_job(tmp_path, **model), ["train.batch_size=32", *settings])
    chosen = plan.candidates[0]
    markdown = orchestrator.render(plan, "markdown")
    assert markdown.count("(chosen)") == markdown.count(f"| {chosen.hardware} (chosen) |") == 1
    assert f"## Memory on {chosen.label}" in markdown
    assert f"emory: **{chosen.required_gib:.1f} GiB**" in markdown
    assert plan.chosen_ledger.required_gib == chosen.required_gib


def test_the_chosen_offer_is_the_one_that_a_launch_takes(office):
    aws = office.clouds["aws"]
    aws.missing = lambda: "log in"
    plan = orchestrator.plan(office.job)
    launched = orchestrator.launch(office.job)
    office.pass_time(minutes=1)
    assert (plan.candidates[0].provider, plan.chosen) == ("aws", orchestrator.status(launched.id).attempts[0].id)
    assert "| machine.dev |" in next(line for line in orchestrator.render(plan, "md").split("\n") if "(chosen)" in line)


def test_an_offer_over_the_budget_is_listed_though_another_of_its_gpu_fits(office):
    dearest = orchestrator.plan(office.job).candidates[-1]
    budget = f"limits.budget={0.99 * dearest.usd_to_finish}"
    listed = run("plan", office.job, "--set", budget, "--format", "md").stdout.partition("Ruled out by your limits")[2]
    assert "| aws | L4 | north | on-demand | $0.90/h | the run would" in listed
    assert "L4  other offers are ruled out by limits.budget" in run("plan", office.job, "--set", budget).stdout


@pytest.mark.parametrize(
    ("setting", "expect"), [("resources.providers=local", 0), ("resources.gpus=T4", 0), ("limits.budget=0.0001", 3)]
)
def test_a_plan_with_one_offer_or_none_is_drawn_too(tmp_path, setting, expect):
    run("plan", write_job(tmp_path), "--set", setting, "--output", tmp_path / "plan.html", expect=expect)
    assert "<svg" in (tmp_path / "plan.html").read_text()


@pytest.mark.parametrize("format", ["html", "markdown", "csv", "json"])
def test_an_empty_report_is_a_whole_document(format):
    wanted = {"html": "</html>", "markdown": "no runs", "csv": '"run","name"', "json": '"runs": []'}
    assert wanted[format] in run("report", "--format", format).stdout


def test_the_output_files_ending_names_its_format(office):
    orchestrator.launch(office.job, ["name=Größe"])
    office.finish()
    run("report", "--output", office.folder / "costs.CSV")
    assert (office.folder / "costs.CSV").read_bytes().startswith(b'\xef\xbb\xbf"run"')
    assert "names no format" in run("report", "--output", office.folder / "costs.pdf", expect=2).stderr
    assert "can't be written" in run("report", "--output", office.folder / "no" / "costs.csv", expect=2).stderr
    assert "keep one of them" in run("report", "--json", "--format", "csv", expect=2).stderr


@pytest.mark.parametrize("losses", [(1, 3e38), (1, 1e300), (-1e308, 1e308), (1e20, 1e20 + 2e4)])
def test_a_run_whose_loss_blew_up_is_still_drawn(office, losses):
    run_id = orchestrator.launch(office.job).id
    office.finish()
    metrics = RunMetrics({1: [{"step": step, "loss": loss} for step, loss in enumerate(losses, 1)]})
    assert "time since the launch" in as_html(run_page(office.database.get(run_id), metrics, office.now))

import os
from urllib.error import HTTPError
from urllib.parse import quote
from urllib.request import urlopen

import pytest

import orchestrator
from orchestrator.reports.page import Curves, Links, Table
from orchestrator.web.routes import page_at
from orchestrator.workflows.sweeps.record import Sweeps
from tests.support.browser import CHROMIUM, NARROW, browser_page
from tests.support.command import run, run_json
from tests.support.crowd import crowd
from tests.support.hostile import NASTY
from tests.support.jobs import mistakes_of, write_job
from tests.support.office import JOB

needs_chromium = pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="chromium is not installed")


def blocks(page, kind):
    return [block for block in page.blocks if isinstance(block, kind)]


def ids_on(page):
    return [str(row[0]) for table in blocks(page, Table) for row in table.rows]


def links_on(page):
    return {link.text: link.link for block in blocks(page, Links) for link in block.links}


def answer(served, path):
    host, _, token = served.url.partition("/?")
    try:
        with urlopen(f"{host}{path}{'&' if '?' in path else '?'}{token}") as reply:
            return reply.status, reply.read().decode()
    except HTTPError as error:
        return error.code, error.read().decode()


def test_every_run_is_on_one_page_and_the_links_keep_the_filters(office):
    newest = crowd(office, 210)
    pages = [page_at(office.database, "/runs", {"page": str(number)}) for number in range(1, 7)]
    assert [run_id for page in pages for run_id in ids_on(page)] == [newest.id, *(f"r{n:03}" for n in range(210)[::-1])]
    assert links_on(pages[5]) == {"None of 211 runs": "", "First": "/runs", "Previous": "/runs?page=5"}
    filtered = links_on(page_at(office.database, "/runs", {"tag": "half=a\nhalf", "page": "2"}))
    assert "51 to 100 of 105 runs" in filtered
    assert filtered["Next"] == "/runs?tag=half%3Da&tag=half&page=3"


def test_sweeps_are_paged_and_found_by_their_trials(office):
    started = orchestrator.sweep(office.job, {"tags": {"team": "search"}}, grid=["lora.rank=8,16"])
    office.finish()
    sweeps = Sweeps(office.database)
    for number in range(24):
        sweeps.put(sweeps.get(started.id).but(id=f"sweep-0{number:02}", name="copy", cancelled=True))
    last = page_at(office.database, "/sweeps", {"page": "2", "tag": "team=search", "provider": "aws"})
    assert ids_on(last) == ["sweep-003", "sweep-002", "sweep-001", "sweep-000", started.id]
    assert blocks(last, Table)[0].rows[-1][-1] == orchestrator.sweep_status(started.id).summary
    assert ids_on(page_at(office.database, "/sweeps", {"state": "succeeded"})) == [started.id]
    assert ids_on(page_at(office.database, "/sweeps", {"tag": "team=other"})) == []
    assert ids_on(page_at(office.database, "/sweeps/sweep-02", {})) == [f"sweep-02{last}" for last in "3210"]
    assert "could mean 4 sweeps" in run("cancel", "sweep-02", expect=2).stderr


def test_old_nights_are_on_later_pages(office):
    orchestrator.schedule_add("hourly", office.job, cron="0 * * * *", tz="UTC")
    office.pass_time(hours=60, watched=False)
    office.look()
    pages = [page_at(office.database, "/schedules/one", {"name": "hourly", "page": number}) for number in "12"]
    assert [len(blocks(page, Table)[-1].rows) for page in pages] == [50, 10]
    assert links_on(pages[0])["Next"] == "/schedules/one?name=hourly&page=2"


def test_an_address_means_what_the_command_means(office):
    crowd(office, 12)
    odd = orchestrator.launch(office.job, {"name": "50%/żółw ?#"})
    sweep = orchestrator.sweep(office.job, {"name": "tuned"}, grid=["lora.rank=8,16"])
    staged = write_job(office.folder / "staged", JOB + "stages: [{name: a}, {name: b, train: {seed: 1}}]\n")
    pipeline = orchestrator.pipeline(staged, {"name": "staged"})
    office.finish()
    meant = {"job-1": "r010", odd.name: odd.id, odd.id[:6].upper(): odd.id, sweep.id[:8]: sweep.id}
    meant |= {"staged": pipeline.id, pipeline.id[:11]: pipeline.id}
    for reference, found in meant.items():
        assert run_json("status", reference)["id"] == found
        assert found in page_at(office.database, f"/runs/{quote(reference, safe='')}", {}).title
    for section, workflow in (("sweeps", sweep), ("pipelines", pipeline)):
        for reference in (workflow.name, workflow.id[:-2], workflow.id.partition("-")[2][:3]):
            assert workflow.id in page_at(office.database, f"/{section}/{reference}", {}).title
    assert "r010" in page_at(office.database, "/runs/job-1/logs", {}).title
    assert orchestrator.why(pipeline.id[:11]).id == pipeline.stages[-1].id
    assert ids_on(page_at(office.database, "/runs/r01", {})) == ["r011", "r010"]
    assert "newest 10" in mistakes_of(orchestrator.status, "r0")[0].fix
    assert "no sweep has the id 'tuned'" in mistakes_of(orchestrator.sweep_cancel, "tuned")[0].problem


def test_a_jobs_name_goes_before_the_start_of_a_sweeps_id(office):
    start = orchestrator.sweep(office.job, grid=["lora.rank=8,16"]).id[:8]
    named = orchestrator.launch(office.job, {"name": start})
    assert run_json("status", start)["id"] == named.id


def test_a_comparison_has_only_the_settings_that_differ_and_the_later_of_redone_steps(office):
    office.loss_of = lambda job: 1.0 if job.lora.rank == 8 else 1.5
    changes = ["lora.rank=8", "train.learning_rate=1e-3", "train.steps=120", "evaluation.scorers=exact_match"]
    lost = orchestrator.launch(office.job, changes)
    office.pass_time(minutes=12)
    office.preempt()
    plain = orchestrator.launch(office.job, ["name=other", "output.dir=other"])
    office.finish()
    page = page_at(office.database, "/compare", {"run": f"other\n{lost.id[:5]}"})
    ranking, settings, scores = blocks(page, Table)
    assert [str(row[1]) for row in ranking.rows] == [lost.id, plain.id]
    assert ranking.rows[1][ranking.header.index("time")] == "25m 00s"
    assert {row[0] for row in settings.rows} == {change.partition("=")[0] for change in changes}
    assert [row[1:] for row in scores.rows] == [["1", "0.5"], ["1.5", ""]]
    curve = blocks(page, Curves)[0].series[f"{lost.id} support"]
    assert [point.x for point in curve] == list(range(1, 121))
    assert "metric=exact_match" in links_on(page)["Rank by exact_match"]
    assert "Settings that differ" in run("compare", "other", lost.id).stdout


@pytest.mark.slow
def test_a_wrong_address_says_what_is_wrong(office):
    crowd(office, 8)
    answers = {
        "/runs?state=faild&name=kept": (400, 'value="kept"'),
        "/runs?page=0": (400, ">page: 0 is too small"),
        "/sweeps?sort=cost": (400, "not one of the choices"),
        "/runs/jbo-1": (404, "did you mean job-1?"),
        "/runs/%FF%00": (404, "no run has the id or name"),
        "/sweeps/none": (404, "no sweep has"),
        "/pipelines/none": (404, "no pipeline has"),
        "/compare": (400, "no run is picked"),
        "/compare?run=r001&metric=bleu": (400, "choose from loss"),
        "/compare?run=job-0&run=job-1&run=job-2": (200, "see the other 2"),
    }
    with orchestrator.dashboard(0) as served:
        for path, (status, said) in answers.items():
            code, text = answer(served, path)
            assert (path, code, said in text) == (path, status, True)


@pytest.mark.browser
@needs_chromium
def test_a_phone_without_javascript_finds_two_runs_and_compares_them(office):
    odd = orchestrator.launch(office.job, {"name": NASTY, "lora": {"rank": 8}, "output": {"dir": "odd"}})
    crowd(office, 60)
    with orchestrator.dashboard(0) as served, browser_page(java_script_enabled=False) as page:
        page.set_viewport_size(NARROW)
        page.goto(served.url.replace("/?", "/runs?"))
        assert not page.get_by_role("button", name="Compare").is_visible()
        page.fill("[name=name]", NASTY)
        with page.expect_navigation():
            page.press("[name=name]", "Enter")
        assert (page.locator("tbody tr").count(), page.input_value("[name=name]")) == (1, NASTY)
        page.get_by_label(f"Pick {odd.id}").check()
        page.fill("[name=name]", "job-2")
        page.get_by_text("More filters").click()
        page.fill("[name=tag]", "half=b")
        page.get_by_role("button", name="Search").click()
        page.get_by_role("link", name="started").click()
        assert page.locator("tbody tr a").all_inner_texts()[:2] == ["r005", "r011"]
        assert page.locator("main").bounding_box()["width"] <= NARROW["width"]
        page.get_by_label("Pick r005").check()
        page.get_by_role("button", name="Compare").click()
        page.wait_for_url("**/compare?*")
        assert set(page.locator("table").first.locator("a").all_inner_texts()) == {odd.id, "r005"}
        assert (
            page.locator("[data-label='lora.rank']").count() == page.locator(".narrow .series path.line").count() == 2
        )
        assert page.troubles == []


@pytest.mark.browser
@needs_chromium
def test_ticks_and_typing_outlast_a_refresh_and_ticks_go_to_the_next_page(office):
    crowd(office, 60)
    with orchestrator.dashboard(0) as served, browser_page() as page:
        page.goto(served.url.replace("/?", "/runs?"))
        page.get_by_label("Pick r058").check()
        page.fill("[name=name]", "half a wor")
        new = orchestrator.launch(office.job, {"name": "new"})
        page.get_by_label(f"Pick {new.id}").wait_for()
        assert (page.get_by_label("Pick r058").is_checked(), page.input_value("[name=name]")) == (True, "half a wor")
        page.get_by_role("link", name="Next").first.click()
        page.get_by_label("Pick r002").check()
        page.get_by_role("button", name="Compare").click()
        page.wait_for_url("**/compare?*")
        assert set(page.locator("table").first.locator("a").all_inner_texts()) == {"r002", "r058"}
        assert page.troubles == []


def test_what_may_be_a_secret_in_a_command_a_tag_or_a_setting_is_on_no_page(office):
    first = crowd(office, 1)
    for number in "12":
        job = first.job.but(command=f"t.py --api-key hunter{number}", tags={"wandb_key": f"hunter{number}"})
        job = job.changed("train.args", {"eos_token": f"<end{number}>", "hub_token": f"hunter{number}"})
        office.database.add(first.but(id=f"own{number}", workload=first.workload.but(job=job, model=None)))
    with orchestrator.dashboard(0) as served:
        pages = [answer(served, path) for path in ("/runs", "/runs/own1", "/costs", "/compare?run=own1&run=own2")]
    assert [(status, "hunter" in text) for status, text in pages] == [(200, False)] * 4
    assert "&lt;end2&gt;" in pages[-1][1]
    assert "hunter" not in run("compare", "own1", "own2").stdout

import os
from urllib.parse import urljoin

import pytest

import orchestrator
from orchestrator.control.local_client import LocalClient
from orchestrator.market.provider import Machine
from tests.support import morning
from tests.support.browser import CHROMIUM, NARROW, WIDE, browser_page
from tests.support.command import run
from tests.support.hostile import NASTY
from tests.support.office import Cloud

pytestmark = [
    pytest.mark.browser,
    pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="chromium is not installed"),
]

PAPER = {"width": 718, "height": 1040}
"""A4 within margins of a centimetre."""
CUT_OFF = """() => [...document.querySelectorAll("td, dd, .glance p, article p")].filter((cell) => {
    const frame = cell.closest(".table, main").getBoundingClientRect();
    return cell.getBoundingClientRect().right > Math.min(frame.right, innerWidth) + 1;
}).map((cell) => cell.textContent)"""
UNLABELLED = """() => [...document.querySelectorAll("thead th")].filter((name) => !name.textContent.trim()).length"""
SWATCHES = """() => [...document.querySelectorAll(".legend i")].map((swatch) => getComputedStyle(swatch))
    .map((style) => [style.printColorAdjust, style.backgroundColor])"""


def look_over(page, charts):
    for size in (NARROW, WIDE):
        page.set_viewport_size(size)
        assert page.evaluate("document.documentElement.scrollWidth") <= size["width"]
        assert page.locator("svg:visible").count() == charts
    assert page.locator("main script").count() == 0
    assert page.evaluate("getComputedStyle(document.body).fontSize") == "15px"
    assert page.troubles == []


def test_the_files_need_nothing_else_and_keep_text_as_text(nasty, office):
    run_id, _, text = nasty
    run("report", run_id, "--by", f"tag:{text}", "--output", report := office.folder / "report.html")
    run("plan", office.job, "--set", f"name={text}", "--output", plan := office.folder / "plan.html")
    with browser_page(offline=True) as page:
        page.goto(report.as_uri())
        look_over(page, charts=3)
        assert page.get_by_role("cell", name=text, exact=True).count() == 2
        timeline = page.locator(".wide.timeline")
        tips = timeline.locator("svg title").all_text_contents()
        assert any(tip.startswith("Attempt 1") and tip.endswith("preempted: 3m 00s of redone") for tip in tips)
        curve, lane = (timeline.locator(f".color-{number} path.line").first.bounding_box() for number in (4, 0))
        assert curve["y"] + curve["height"] < lane["y"] + lane["height"]
        assert curve["x"] == pytest.approx(lane["x"], abs=20)
        page.goto(plan.as_uri())
        look_over(page, charts=2)
        assert page.title() == f"Plan for {text}"
        assert page.locator(".wide.offers .dot").count() == 4
        assert page.asked == [report.as_uri(), plan.as_uri()]


def test_the_dashboard_leads_to_runs_logs_sweeps_and_schedules_and_keeps_up(nasty, office):
    run_id, sweep_id, text = nasty
    with orchestrator.dashboard(0) as served, browser_page() as page:
        page.goto(served.url)
        for link, charts in (("Costs", 2), ("job", 2), ("Runs", 0), (run_id, 1), ("Logs", 0)):
            page.get_by_role("link", name=link, exact=True).click()
            page.wait_for_load_state()
            look_over(page, charts)
        assert f"#2  step 100 {text}" in page.locator("pre").inner_text()
        for link in ("Sweeps", sweep_id, "Schedules", text):
            page.get_by_role("link", name=link, exact=True).click()
            page.wait_for_load_state()
            look_over(page, charts=0)
        assert page.get_by_role("cell", name="passed").count() == 1
        orchestrator.schedule_pause(text)
        page.get_by_text("none, while it is paused").wait_for()
        assert all(url.startswith(served.url.partition("?")[0]) for url in page.asked)


def test_no_page_loses_a_column_or_a_colour_on_a_phone_or_on_paper(office, monkeypatch):
    morning.prepare(office, monkeypatch)
    morning.past_weeks(office, days=0, runs_a_day=0)
    morning.launch(office, "intent-classifier-multilingual", "tags.team=search", "tags.ticket=SUPPORT-20417")
    paths = morning.morning(office).paths
    run("plan", office.job, "--output", plan := office.folder / "plan.html")
    with orchestrator.dashboard(0) as served, browser_page(color_scheme="dark") as page:
        page.goto(served.url)
        swatches = []
        for url in (*(urljoin(served.url, path) for path in paths.values()), plan.as_uri()):
            assert page.goto(url).ok
            for media, size in (("screen", NARROW), ("screen", WIDE), ("print", PAPER)):
                page.emulate_media(media=media)
                page.set_viewport_size(size)
                assert (url, size, page.evaluate(CUT_OFF)) == (url, size, [])
                assert page.evaluate("document.documentElement.scrollWidth") <= size["width"]
            assert page.evaluate(UNLABELLED) == 0
            assert page.evaluate("getComputedStyle(document.body).color") == "rgb(28, 35, 48)"
            swatches += page.evaluate(SWATCHES)
        assert {adjusted for adjusted, _ in swatches} == {"exact"}
        assert "rgba(0, 0, 0, 0)" not in {colour for _, colour in swatches}
        assert page.troubles == []

        page.goto(urljoin(served.url, "/costs"))
        against = page.locator("tr", has_text="on demand")
        total = page.locator("dl div", has_text="Total").locator(".value").inner_text()
        assert against.locator("[data-label='we paid']").inner_text() == total


def test_a_phones_first_screen_says_what_runs_what_failed_and_why_and_what_bills(office, monkeypatch):
    def in_sight(text):
        box = page.get_by_text(text).first.bounding_box()
        return box["y"] + box["height"] <= NARROW["height"] and box["x"] + box["width"] <= NARROW["width"]

    morning.prepare(office, monkeypatch)
    orchestrator.launch(morning.job_file(office, "nasty", "disk_full"), {"name": NASTY})
    morning.launch(office, "math-grpo", fate="user_error")
    morning.launch(office, "tickets")
    with monkeypatch.context() as patch:
        patch.setattr(Cloud, "machines", lambda cloud: [Machine(name, "running") for name in office.launched])
        office.pass_time(minutes=15)
    with browser_page() as page:
        page.set_viewport_size(NARROW)
        with orchestrator.dashboard(0) as served:
            page.goto(served.url)
            said = ("3 machines are billing", "2 should be gone", "tickets (20%)", "2 machines not deleted")
            causes = (morning.EVIDENCE["disk_full"], morning.EVIDENCE["user_error"])
            assert [text for text in (*said, *causes) if not in_sight(text)] == []
            assert page.get_by_role("link", name=NASTY).count() == 1
            with monkeypatch.context() as patch:
                patch.setattr(LocalClient, "is_listening", lambda client: False)
                page.reload()
                assert in_sight("What is billing is not known")
            office.finish()
            page.get_by_text("Nothing is billing").wait_for()
            assert page.troubles == []
        page.get_by_text("What is running and billing now is not known").wait_for()
        assert not page.get_by_text("Nothing is billing").is_visible()

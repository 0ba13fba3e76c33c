import os

import pytest

import orchestrator
from tests.support.browser import CHROMIUM, NARROW, WIDE, browser_page
from tests.support.command import run

pytestmark = [
    pytest.mark.browser,
    pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="chromium is not installed"),
]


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
        for link, charts in (("job", 2), ("Runs", 0), (run_id, 1), ("Logs", 0)):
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

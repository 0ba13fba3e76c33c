import os

import pytest

import orchestrator
from orchestrator.base.errors import OrchestrateError
from orchestrator.web import server
from tests.support.browser import CHROMIUM, NARROW, WIDE, browser_page
from tests.support.readings import pass_measured_time

pytestmark = [
    pytest.mark.browser,
    pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="chromium is not installed"),
]
# The page asks again after a tenth of a second, and not after three.
HURRY = "const later = setTimeout; setTimeout = (work, ms) => later(work, work.name === 'refresh' ? 100 : ms)"
SELECTED = "getSelection().toString()"
HOSTILE = "<script>alert(1)</script> OutOfMemory"


@pytest.fixture
def going(office):
    office.steps_a_minute = 1
    run_id = orchestrator.launch(office.job, {"limits": {"budget": 5, "deadline": "9h"}}).id
    office.pass_time(minutes=7)
    pass_measured_time(office, 3, [70, 90])
    return run_id


@pytest.fixture
def page(office):
    with orchestrator.dashboard(0) as served, browser_page() as page:
        page.add_init_script(HURRY)
        page.open = lambda path: page.goto(served.url.replace("/?", f"{path}?"))
        yield page


def figure(page, label):
    return page.locator("dl div", has=page.locator(f"dt:text-is('{label}')")).locator(".value")


def select(locator):
    locator.evaluate("node => getSelection().selectAllChildren(node)")


def test_a_selection_holds_only_its_own_figure_and_says_so(page, going, office):
    page.open(f"/runs/{going}")
    for size in (NARROW, WIDE):
        page.set_viewport_size(size)
        assert page.evaluate("document.documentElement.scrollWidth") <= size["width"]
        assert page.locator(".usage:visible .color-0 path.line").count() == 3
    page.get_by_text("All ").and_(page.locator("summary")).click()
    select(page.locator("h1"))
    office.pass_time(minutes=1)
    figure(page, "Step").get_by_text("6", exact=True).wait_for()
    assert (going in page.evaluate(SELECTED), page.locator("#held").is_visible()) == (True, False)

    select(figure(page, "Step"))
    office.pass_time(minutes=1)
    figure(page, "Time left").get_by_text("1h 33m").wait_for()
    assert (figure(page, "Step").inner_text(), page.evaluate(SELECTED)) == ("6", "6")
    assert "text is selected" in page.locator("#held:visible").inner_text()

    page.locator("h1").click()
    figure(page, "Step").get_by_text("7", exact=True).wait_for()
    assert not page.locator("#held").is_visible()
    assert page.locator("details pre").is_visible()
    assert page.troubles == []


def test_typing_and_ticks_survive_new_rows_and_an_error_that_passes(page, going, office, monkeypatch):
    def fail(*_):
        raise OrchestrateError("the store is away")

    page.open("/runs")
    page.get_by_label(f"Pick {going}").check()
    page.get_by_text("More filters").click()
    page.locator("[name=model]").press_sequentially("Smol")
    with monkeypatch.context() as patch:
        patch.setattr(server, "page_at", fail)
        page.get_by_text("Not up to date: the store is away").wait_for()
    newer = orchestrator.launch(office.job).id
    page.get_by_label(f"Pick {newer}").wait_for()
    page.keyboard.type("LM")
    assert page.locator("[name=model]:visible").input_value() == "SmolLM"
    assert [page.get_by_label(f"Pick {run_id}").is_checked() for run_id in (newer, going)] == [False, True]
    assert not page.locator("#stale").is_visible()


def test_a_log_opens_at_its_end_follows_and_can_be_searched(page, going, office):
    def log(*lines):
        (machine,) = office.machines.values()
        for line in lines:
            machine.streams["logs"].add(line)
        office.pass_time(minutes=1)

    def is_in_sight(text):
        line, box = page.locator("pre > span", has_text=text).bounding_box(), page.locator("pre").bounding_box()
        return box["y"] <= line["y"] and line["y"] + line["height"] <= min(box["y"] + box["height"], NARROW["height"])

    log(*["early"] * 300, HOSTILE, *(f"filler {number}" for number in range(2100)), "first end")
    page.set_viewport_size(NARROW)
    page.open(f"/runs/{going}/logs")
    assert is_in_sight("first end")
    page.get_by_role("searchbox").press_sequentially("outof")
    log(*["more"] * 50, "second end")
    page.get_by_text("second end").wait_for()
    assert is_in_sight("second end")

    page.locator("pre").evaluate("log => log.scrollTop = 0")
    log("third end")
    page.get_by_text("There are newer lines").wait_for()
    assert page.locator("pre").evaluate("log => log.scrollTop") == 0
    page.locator("pre").evaluate("log => log.scrollTop = log.scrollHeight")
    page.get_by_text("third end").wait_for()

    page.keyboard.type("memory\n")
    page.get_by_text("Found in 1 of").wait_for()
    assert page.locator("mark").inner_text() == "OutOfMemory"
    page.locator("pre a").click()
    page.get_by_role("link", name="All matches").wait_for()
    page.wait_for_load_state()
    assert is_in_sight(HOSTILE)
    assert page.evaluate("document.documentElement.scrollWidth") <= NARROW["width"]
    assert page.troubles == []

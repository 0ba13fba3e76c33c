import time
import tracemalloc
from types import SimpleNamespace

import pytest

import orchestrator
from orchestrator.reports.log_pages import LINES_AROUND, MOST_LINES, MOST_MATCHES, log_page
from orchestrator.reports.page import Log
from orchestrator.results import kept_streams
from tests.support.jobs import mistakes_of
from tests.support.readings import record_store_requests


@pytest.fixture
def logged(office):
    """Gives a function that has a run's machine print lines, and returns the run."""
    run_id = orchestrator.launch(office.job).id
    office.steps_a_minute = 0
    office.pass_time(minutes=6)
    (machine,) = office.machines.values()

    def log(lines):
        for line in lines:
            machine.streams["logs"].add(line)
        office.pass_time(minutes=1)
        return office.database.get(run_id)

    return log


def log_on(page):
    return next(block for block in page.blocks if isinstance(block, Log))


def test_a_search_finds_a_line_long_before_the_tail_and_leads_to_what_is_around_it(logged):
    run = logged("CUDA (error) 7*" if number == 300 else f"line {number}" for number in range(1, 3 * MOST_LINES + 1))
    end = log_page(run)
    assert [row.text for row in log_on(end).rows[:: MOST_LINES - 1]] == ["line 4001", "line 6000"]
    found = log_page(run, "cuda (ERROR")
    (row,) = log_on(found).rows
    assert log_on(found).pieces(row) == ["", "CUDA (error", ") 7*"]
    assert row.place.link == f"/runs/{run.id}/logs?q=cuda+%28ERROR&line=300"
    assert found.subtitle.startswith("Found in 1 of 6,000 lines")
    around = log_on(log_page(run, "cuda", "300"))
    assert (around.rows[around.marked].text, len(around.rows)) == (row.text, 2 * LINES_AROUND + 1)
    assert (end.refreshes, found.refreshes) == (True, False)


def test_a_search_of_a_large_log_counts_all_matches_in_bounded_memory(logged):
    for _ in range(30):
        run = logged(["loss " + "x" * 995] * 1000)
    tracemalloc.start()
    page = log_page(run, "loss")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 10e6
    assert "30,000 of 30,000 lines" in page.subtitle
    assert (len(log_on(page).rows), log_on(page).rows[-1].place.text) == (MOST_MATCHES, "30000 #1")


@pytest.mark.parametrize(("line", "problem"), [("3", "has no line 3"), ("0", "no line's"), ("x", "no line's")])
def test_a_line_that_is_not_there_is_named(logged, line, problem):
    (mistake,) = mistakes_of(log_page, logged(["one", "two"]), "", line)
    assert problem in str(mistake)


def test_an_open_log_asks_the_store_only_for_what_a_heartbeat_has_brought(logged, monkeypatch):
    for _ in range(3):
        run = logged(["x" * 1000] * 100)
    log_page(run)
    run = logged(["news"])
    requests = record_store_requests(monkeypatch)
    pages = [log_page(run) for _ in range(5)]
    assert requests == ["attempts/0001/logs/", "attempts/0001/logs/000003"]
    assert [len(log_on(page).rows) for page in pages] == [301] * 5


def test_a_log_goes_on_without_a_controller_and_skips_what_nobody_has_followed(logged, monkeypatch):
    run = logged(["first"])
    log_page(run)
    for _ in range(3):
        logged(["x" * 100] * MOST_LINES)
    logged(["last"])
    monkeypatch.setattr(kept_streams, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + 3600))
    requests = record_store_requests(monkeypatch)
    assert log_on(log_page(run)).rows[-1].text == "last"
    assert "attempts/0001/logs/000000" not in requests

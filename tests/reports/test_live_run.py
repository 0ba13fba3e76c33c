import io
import json
import math
import re
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from rich.console import Console
from rich.live import Live

import orchestrator
from orchestrator.base.masking import Masker
from orchestrator.cli.views.live import _RunView
from orchestrator.control.requests import RecordScores
from orchestrator.reports.html import as_html
from orchestrator.reports.page import Figures, Timeline, Usage
from orchestrator.results import kept_streams
from orchestrator.run.scores import paired_scores
from orchestrator.run.status import status_of
from orchestrator.store.base import StoreUnavailable
from orchestrator.store.folder import FolderStore
from orchestrator.store.records import Answer, Summary
from orchestrator.web.routes import NAVIGATION, page_at
from tests.support.command import run, run_json
from tests.support.readings import pass_measured_time, record_store_requests

LIMITS = {"limits": {"budget": 5, "deadline": "9h"}}


def start(office, settings=LIMITS):
    office.steps_a_minute = 1
    run_id = orchestrator.launch(office.job, settings).id
    office.pass_time(minutes=7)
    return run_id


def page_of(office, run_id):
    return page_at(office.database, f"/runs/{run_id}", {})


def figures_on(page):
    (block,) = (block for block in page.blocks if isinstance(block, Figures))
    return {figure.label: figure for figure in block.figures}


def charts_on(page):
    return {block.description.removesuffix(" over time"): block for block in page.blocks if isinstance(block, Usage)}


def followed(run_id, *, is_terminal, encoding="utf-8"):
    """Give what `status -f` shows at its first two looks."""
    output = io.TextIOWrapper(io.BytesIO(), encoding)
    screen = Console(file=output, width=100)
    live = Live(console=screen) if is_terminal else None
    view = _RunView(screen, live, 0)
    for _ in range(2):
        view.show(orchestrator.status(run_id))
    if live:
        screen.print(live.renderable)
    output.seek(0)
    return output.read()


def test_the_page_the_terminal_and_json_give_the_same_figures(office):
    run_id = start(office)
    pass_measured_time(office, 18, 90, 80)
    status = run_json("status", run_id)
    hourly = office.database.get(run_id).current.rental.usd_per_hour
    assert status["seconds_left"] == 60 * (100 - status["step"])
    assert status["usd_to_finish"] == pytest.approx(hourly * status["seconds_left"] / 3600, abs=0.01)
    assert status["budget_left_usd"] == pytest.approx(5 - status["usd"], abs=0.01)
    assert [status[key] for key in ("gpu_percent", "gpu_gib", "host_gib", "idle_gpu")] == [85, 18, 9, None]
    assert set(status["attempts"][0]["readings"]["history"]["gpu_percent"]) == {85}
    expected = {
        "Training loss": "0.432",
        "Tokens a second": "12,346",
        "Time left": "1h 20m",
        "Cost to finish": f"${status['usd_to_finish']:.2f}",
        "Budget left": f"${status['budget_left_usd']:.2f}",
        "Deadline": "in 8h 35m",
        "GPU use": "85%",
        "GPU memory": "18.0 GiB",
        "Host memory": "9.0 GiB",
    }
    page = page_of(office, run_id)
    assert {label: figures_on(page)[label].value for label in expected} == expected
    assert list(charts_on(page)) == ["GPU use", "GPU memory", "Host memory"]
    for text in (run("status", run_id).stdout, *(followed(run_id, is_terminal=is_on) for is_on in (True, False))):
        assert [value for value in expected.values() if value not in text] == []
        assert re.search(r"GPU use +▇{10,30}  85%, by GPU: 90, 80", text)
    assert re.search(
        r"Host memory +-{10,30}  9.0 GiB of 32.0 GiB", followed(run_id, is_terminal=False, encoding="ascii")
    )


def test_limits_that_the_pace_will_not_meet_stand_out(office):
    run_id = start(office, {"limits": {"budget": 0.5, "deadline": "1h"}})
    office.pass_time(minutes=3)
    figures = figures_on(page_of(office, run_id))
    assert "too little to finish" in figures["Budget left"].hint
    assert "too soon at this pace" in figures["Deadline"].hint


def test_an_idle_gpu_is_told_everywhere_and_once_in_plain_output(office):
    run_id = start(office)
    pass_measured_time(office, 12, 90, pause=(50, "saving"))
    idle = run_json("status", run_id)["idle_gpu"]
    assert (idle["cause"], idle["gpu_percent"]) == ("saving", pytest.approx(15, abs=2))
    shown = (
        as_html(page_of(office, run_id)),
        run("status", run_id).stdout,
        followed(run_id, is_terminal=True),
        followed(run_id, is_terminal=False),
    )
    assert [" ".join(text.split()).count(idle["text"]) for text in shown] == [1] * 4


def test_readings_that_are_old_say_so_and_those_of_a_lost_machine_stay_in_the_charts(office):
    run_id = start(office)
    pass_measured_time(office, 5, 90)
    office.pass_time(minutes=4)
    assert re.fullmatch(r"as of 3m \d\ds ago", figures_on(page_of(office, run_id))["GPU use"].hint)
    office.preempt()
    office.pass_time(minutes=15)
    assert orchestrator.status(run_id).gpu_percent is None
    assert "GPU use" not in figures_on(page_of(office, run_id))
    pass_measured_time(office, 3, 50)
    office.finish()
    page = page_of(office, run_id)
    first, second = charts_on(page)["GPU use"].curves
    assert (first[0].y, second[0].y, first[-1].x < second[0].x) == (90, 50, True)
    assert figures_on(page).keys().isdisjoint({"Time left", "Budget left", "Deadline", "GPU use"})


@pytest.mark.parametrize("percents", [(), (None,)])
def test_without_a_gpu_or_its_readings_there_is_host_memory_alone(office, percents):
    run_id = start(office)
    assert charts_on(page_of(office, run_id)) == {}
    pass_measured_time(office, 2, *percents)
    page = page_of(office, run_id)
    assert list(charts_on(page)) == ["Host memory"]
    assert ("nvidia-smi gives no figure" in as_html(page)) == bool(percents)
    assert "GPU" not in followed(run_id, is_terminal=True)


def test_the_page_has_tags_settings_and_answers_and_no_secret(office, monkeypatch):
    settings = {"tags": {"team": "search"}, "lora.rank": 48, "env": {"MIRROR": "launched-elsewhere-123"}}
    run_id = orchestrator.launch(office.job, settings | {"setup": "login --api-key typed-in-456 --user ann"}).id
    office.finish()
    heartbeat = office.database.get(run_id).latest.heartbeat
    summary = heartbeat.summary.but(answers=(Answer(prompt="Capital?", base="Lyon", tuned="Paris"),))
    office.database.update(run_id, lambda run: run.with_attempt(1, heartbeat=heartbeat.but(summary=summary)))
    monkeypatch.setenv("MIRROR_TOKEN", "launched-elsewhere-123")
    html = as_html(page_of(office, run_id), NAVIGATION)
    assert [
        text for text in ("team=search", ">lora.rank<", "lora.rank: 48", "train.seed: 0", "Paris") if text not in html
    ] == []
    assert ">train.seed<" not in html
    assert "login --api-key *** --user ann" in html
    assert not re.search("elsewhere-123|typed-in-456", html)


@pytest.mark.parametrize(
    ("key", "text", "shown"),
    [
        ("train.args.hub_token", "abc", "***"),
        (
            "setup",
            "pip install -i https://ann:pw@example.org/simple x",
            "pip install -i https://ann:***@example.org/simple x",
        ),
        ("command", "API_KEY='a b' python x.py --password=c", "API_KEY=*** python x.py --password=***"),
        (
            "command",
            "curl -H 'Authorization: Bearer abc' x?token=d&e",
            "curl -H 'Authorization: Bearer ***' x?token=***&e",
        ),
        (
            "setup",
            "wget 'https://x.org/a?X-Amz-Signature=f0&sig=e1'",
            "wget 'https://x.org/a?X-Amz-Signature=***&sig=***'",
        ),
        (
            "setup",
            f"git clone https://{'f0' * 10}@x.org/a ssh://git@x.org/b",
            "git clone https://***@x.org/a ssh://git@x.org/b",
        ),
        ("command", f"login hf_{'a' * 34}", "***"),
        ("command", "x.py --token $HF_TOKEN --max-tokens 5 --no-key --lr 1", None),
        ("secrets", '["HF_TOKEN"]', None),
    ],
)
def test_a_setting_is_shown_without_what_may_be_a_secret(key, text, shown):
    assert Masker({}).setting(key, text) == (shown or text)


def test_a_benchmarks_score_is_not_called_held_out(office):
    evaluation = {"tasks": ["gsm8k"], "scorers": ["exact_match"]}
    scored = orchestrator.launch(office.job, {"evaluation": evaluation}).id
    scored_later = orchestrator.launch(office.job).id
    office.finish()
    RecordScores(run=scored_later, scores=paired_scores(office.database.get(scored))).apply(office.database, office.now)
    for run_id in (scored, scored_later):
        labels = re.findall(r"(?m)^ +(\S.*?) +\S+ before training", run("status", run_id).stdout)
        assert labels == ["Held-out loss", "Held-out exact match", "Benchmark gsm8k"]


def timeline_on(page):
    return next(block for block in page.blocks if isinstance(block, Timeline))


def test_an_open_page_reads_each_step_once_and_nothing_of_a_run_at_rest(office, monkeypatch):
    run_id = start(office)
    office.pass_time(minutes=25)
    office.preempt()
    office.pass_time(minutes=15)
    page_of(office, run_id)
    office.pass_time(minutes=1)
    requests = record_store_requests(monkeypatch)
    pages = [page_of(office, run_id) for _ in range(5)]
    assert requests == ["attempts/0002/metrics/", "attempts/0002/metrics/000000"]
    steps = [attempt.last_step - attempt.resumed_from for attempt in office.database.get(run_id).attempts]
    assert [len(curve) for curve in timeline_on(pages[-1]).curves] == steps
    office.finish()
    page_of(office, run_id)
    requests.clear()
    monkeypatch.setattr(kept_streams, "time", SimpleNamespace(monotonic=lambda: math.inf))
    page_of(office, run_id)
    assert requests == []


def test_a_store_that_refuses_is_not_asked_at_each_refresh_and_the_curve_stays(office, monkeypatch):
    run_id = start(office)
    office.pass_time(minutes=5)
    curves = timeline_on(page_of(office, run_id)).curves
    office.pass_time(minutes=1)
    monkeypatch.setattr(FolderStore, "get", Mock(side_effect=StoreUnavailable("too many requests")))
    requests = record_store_requests(monkeypatch)
    *_, page = (page_of(office, run_id) for _ in range(5))
    assert len(requests) == 2
    assert "Its curve is incomplete: too many requests" in as_html(page)
    assert len(timeline_on(page).curves[0]) == len(curves[0])


def test_a_long_runs_curve_keeps_every_evaluation(office):
    run_id = start(office)
    (machine,) = office.machines.values()
    for step in range(1, 2001):
        machine.streams["metrics"].add(json.dumps({"step": step, "loss": 1} | ({} if step % 500 else {"eval_loss": 1})))
    office.pass_time(minutes=1)
    timeline = timeline_on(page_of(office, run_id))
    assert (len(timeline.curves[0]) <= 400, len(timeline.held_out)) == (True, 4)


def test_a_run_that_has_stopped_stepping_says_so_in_place_of_its_speed(office):
    run_id = start(office)
    pass_measured_time(office, 8, 90)
    office.steps_a_minute = 0
    pass_measured_time(office, 3, 0)
    assert orchestrator.status(run_id).no_step_for_s is None
    pass_measured_time(office, 9, 0)
    status = orchestrator.status(run_id)
    assert (status.no_step_for_s, status.tokens_per_second) == (720, None)
    assert figures_on(page_of(office, run_id))["No step for"].value == "12m 00s"
    for text in (run("status", run_id).stdout, followed(run_id, is_terminal=True)):
        assert re.search("No step for +12m", text)


def test_no_time_is_left_after_an_early_stop(office):
    run_id = start(office)
    office.pass_time(minutes=8)
    (machine,) = office.machines.values()
    office.steps_a_minute = 0
    machine.beat = machine.beat.but(phase="merging", summary=Summary(step=5, versions={}))
    office.pass_time(minutes=10)
    assert orchestrator.status(run_id).seconds_left == 0
    assert figures_on(page_of(office, run_id)).keys().isdisjoint({"Time left", "No step for"})


def test_a_faster_machine_that_is_still_starting_has_less_time_left(office):
    run_id = start(office)
    office.pass_time(minutes=25)
    office.preempt()
    office.pass_time(minutes=4)
    stored = office.database.get(run_id)
    faster = stored.with_attempt(2, prior_step_s=stored.attempts[0].prior_step_s / 4)
    assert faster.current.heartbeat is None
    assert status_of(faster, office.now).seconds_left == pytest.approx(15 * (100 - faster.last_step))

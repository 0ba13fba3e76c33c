"""The commands that rent nothing, and the ways in which `launch` refuses."""

import io
import json

import pytest
from rich.console import Console

from orchestrator.cli.views.tables import print_table
from orchestrator.submit import preflight
from tests.support.command import run
from tests.support.jobs import write_job
from tests.support.processes import orchestrate

OFFER_KEYS = {"id", "provider", "instance", "gpu", "gpu_count", "region", "zone", "tier", "market"}
OFFER_KEYS |= {"usd_per_hour", "price_source", "price_as_of"}


def test_json_has_the_promised_keys(tmp_path):
    job = write_job(tmp_path, model="meta-llama/Llama-3.1-8B")
    assert set(json.loads(run("offers", "--json").stdout)["offers"][0]) >= OFFER_KEYS
    ledger = json.loads(run("ledger", job, "--json").stdout)
    assert set(ledger) >= {
        "parameters",
        "trainable_parameters",
        "terms_gib",
        "dominant",
        "tensor_peak_gib",
        "required_gib",
        "remedies",
    }
    plan = json.loads(run("plan", job, "--json").stdout)
    assert set(plan["candidates"][0]) >= OFFER_KEYS | {"micro_batch", "hours", "usd_to_finish"}
    assert set(plan["rejected"][0]) >= OFFER_KEYS | {"reason"}
    assert json.loads(run("status", "--json").stdout)["runs"] == []


def test_a_plan_shows_rejections_savings_and_where_prices_came_from(tmp_path):
    job = write_job(
        tmp_path, "name: '[bold]x :smile:'\nresources: {market: on_demand}", model="meta-llama/Llama-3.1-8B"
    )
    text = run("plan", job).stdout
    for said in (
        "[bold]x :smile:",
        "T4",
        "it has 14.6 GiB",
        "--set resources.market=any",
        "saves $",
        "snapshot",
        "predicted",
    ):
        assert said in text


@pytest.mark.parametrize("width", [40, 80, 200])
def test_a_table_splits_no_word_however_narrow_the_terminal(width):
    screen = Console(file=io.StringIO(), width=width)
    rows = [("machine.dev", "A100-80GB-PCIe", "ap-south-1", "on-demand", "$0.1998/h", "snapshot, 6 months old")] * 2
    print_table(screen, rows, right=[4])
    text = screen.file.getvalue()
    assert text.replace(",", "").split() == " ".join(rows[0] * 2).replace(",", "").split()
    assert max(map(len, text.splitlines())) <= width


def test_the_ledger_needs_no_data(tmp_path):
    assert "required" in run("ledger", write_job(tmp_path), "--set", "data.train=later.jsonl").stdout


def test_mistakes_exit_2_without_a_traceback(tmp_path):
    job = write_job(tmp_path, "tuning: dora\nlimits: {deadline: 90}")
    done = orchestrate("launch", job, "--rehearse", "--json", expect=2)
    assert [line.split(": ")[0] for line in done.stderr.splitlines()] == [
        f"{job}:3",
        "  fix",
        f"{job}:4",
        "  fix",
        "2 mistakes.",
    ]
    assert [mistake["line"] for mistake in json.loads(done.stdout)["mistakes"]] == [3, 4]


@pytest.mark.parametrize("command", [["plan"], ["plan", "--json"], ["launch", "--rehearse"]])
def test_a_job_that_fits_no_offer_exits_3_and_says_what_to_change(tmp_path, home, command):
    job = write_job(tmp_path, "resources: {gpus: [T4], gpu_count: 1}", model="meta-llama/Llama-3.1-8B")
    assert "--set resources.gpus=any" in run(*command, job, expect=3).stderr
    assert not (home / "store").exists()


@pytest.mark.parametrize(
    ("text", "flags", "said"),
    [
        ("secrets: [NOT_SET_HERE]", [], "NOT_SET_HERE is not set"),
        ("output: {dir: .}", [], "not from an earlier run"),
        ("output: {dir: rows.jsonl/x}", [], "is a file"),
        ("checkpoint: {store: rows.jsonl}", [], "checkpoint.store"),
        ("output: {dir: o}\ncheckpoint: {store: o/saves}", [], "inside output.dir"),
        ("resources: {nodes: 3}", [], "3 GPUs can't share"),
        ("train: {steps: 5}", ["--kill-at", "6"], "from 1 to 5"),
    ],
)
def test_a_launch_that_could_not_work_is_refused_before_anything_starts(tmp_path, home, text, flags, said):
    assert said in run("launch", write_job(tmp_path, text), "--rehearse", *flags, expect=2).stderr
    assert not (home / "controller.log").exists()


def test_drills_are_refused_on_real_clouds(tmp_path):
    assert "--rehearse" in run("launch", write_job(tmp_path), "--preempt-at", "1", expect=2).stderr


def test_without_the_train_extra_a_rehearsal_says_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setattr(preflight, "find_spec", lambda name: None)
    assert "spot-orchestrator[train]" in run("launch", write_job(tmp_path), "--rehearse", expect=2).stderr


@pytest.mark.parametrize("command", ["status", "logs", "cancel", "resume", "fetch"])
def test_an_unknown_run_exits_2(command):
    assert "no run" in run(command, "nothing", expect=2).stderr

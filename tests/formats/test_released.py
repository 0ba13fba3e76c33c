"""What a release has stored must open in every later one. The files of a format are never changed."""

import base64
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from nacl.public import PrivateKey
from ruamel.yaml import YAML

import orchestrator
from orchestrator.control.local_client import LocalClient
from orchestrator.control.remote.client import RemoteClient
from orchestrator.control.remote.records import Sealed
from orchestrator.control.remote.secrets import unseal
from orchestrator.job.defaults import with_defaults
from orchestrator.job.load import override_job
from orchestrator.reports.html import as_html
from orchestrator.run.status import status_of
from orchestrator.state.database import Database
from orchestrator.state.handover import stored_run
from orchestrator.state.recent import recent_runs
from orchestrator.store.folder import FolderStore
from orchestrator.store.manifests import checkpoints, download_folder
from orchestrator.store.run_store import RunStore
from orchestrator.web.routes import page_at
from orchestrator.workflows.pipelines.decisions import next_step
from orchestrator.workflows.pipelines.record import Pipelines
from orchestrator.workflows.schedules.github_actions import Exported
from orchestrator.workflows.schedules.nights import draft_night
from orchestrator.workflows.schedules.record import Night, Schedules
from orchestrator.workflows.sweeps.record import Sweeps
from tests.support.jobs import ROWS, write_job

FORMAT_1 = Path(__file__).parent / "1"
FORMAT_2 = Path(__file__).parent / "2"


def test_a_database_of_format_1_opens(tmp_path):
    with closing(sqlite3.connect(tmp_path / "state.db")) as connection:
        connection.executescript((FORMAT_1 / "state.sql").read_text())
    (run,) = (database := Database(tmp_path / "state.db")).unsettled()
    first, second = status_of(run, run.created_at).attempts
    assert (first.end_reason, first.usd, second.resumed_from) == ("preempted", pytest.approx(0.1), 10)
    assert (run.job.limits.budget, run.job.checkpoint.every.steps) == (5, 10)
    assert database.month(10, first.ended_at).spent == pytest.approx(0.1)
    assert [each.lost for each in database.measurements(run.created_at)] == [True]


def test_a_pipeline_of_format_3_opens_and_goes_on(tmp_path):
    with closing(sqlite3.connect(tmp_path / "state.db")) as connection:
        connection.executescript((FORMAT_2.with_name("3") / "state.sql").read_text())
    pipelines = Pipelines(Database(tmp_path / "state.db"))
    (pipeline,) = pipelines.open()
    sft, dpo = pipelines.runs(pipeline)
    assert next_step(pipeline, [sft, dpo], pipeline.created_at).run == sft
    assert (dpo.starts_from, dpo.awaits_weights, pipeline.stages[1].gate.metrics) == (sft.id, True, ("loss",))


def test_a_store_of_format_1_opens(tmp_path):
    store = FolderStore(tmp_path)
    store.put_many({key: text.encode() for key, text in json.loads((FORMAT_1 / "store.json").read_text()).items()})
    run = RunStore(store)
    assert (run.outcome(1).reason, run.heartbeat(2).resumed_from) == ("preempted", 10)
    assert run.control().current.resume == checkpoints(store) == (run.node(2, 0).checkpoint,)
    assert download_folder(store, checkpoints(store)[0].prefix, tmp_path / "back", run.task().fingerprint).step == 10
    assert [each.number for each in stored_run(store).attempts] == [1, 2]


def test_sweeps_schedules_and_costs_of_format_1_open(home):
    with closing(sqlite3.connect(home / "state.db")) as connection:
        connection.executescript((FORMAT_1 / "schedules.sql").read_text())
    (schedule,), (night,) = orchestrator.schedule_list(), orchestrator.schedule_history("nightly")
    assert (schedule.tz, schedule.paused, night.state, night.score) == ("Europe/Berlin", True, "passed", 1)
    (sweep,) = Sweeps(Database()).newest(9)
    assert len(orchestrator.sweep_status(sweep.id).runs) == 2
    assert [run.usd for run in orchestrator.report().runs] == [0.151416] * 3
    for run in orchestrator.runs():
        assert (run.gpu_percent, run.idle_gpu, run.attempts[0].readings) == (None, None, None)
        page = as_html(page_at(Database(), f"/runs/{run.id}", {}))
        assert ("<h2>Settings" in page, "<h2>The machine" in page) == (True, False)


def test_the_trials_of_format_1_are_found_by_their_words_and_stay_with_their_sweep(home):
    with closing(sqlite3.connect(home / "state.db")) as connection, connection:
        connection.executescript((FORMAT_1 / "schedules.sql").read_text())
        patch = "UPDATE {} SET document = json_patch(document, ?) WHERE json_extract(document, '$.id') = 'sd6csd4k'"
        ending = {"state": "cancelled", "cause": "cancelled", "stopped_early": "it is behind"}
        connection.execute(patch.format("runs"), [json.dumps(ending)])
        connection.execute(patch.format("costs"), [json.dumps({"state": "cancelled"})])
    (trial,) = orchestrator.search_runs(state="stopped-early", tag="sweep", model="smol", provider="aws").runs
    assert (trial.id, orchestrator.search_runs(state="succeeded").total) == ("sd6csd4k", 2)
    parents = [run.parent for run in recent_runs(Database(), trial.created_at)]
    assert parents == ["sweep-v76j4g", "sweep-v76j4g", "nightly"]


def test_a_run_of_format_1_keeps_the_defaults_that_it_began_with(tmp_path):
    store = FolderStore(tmp_path)
    store.put_many({key: text.encode() for key, text in json.loads((FORMAT_1 / "store.json").read_text()).items()})
    for job in (RunStore(store).task().job, stored_run(store).job):
        resumed = override_job(job, tmp_path / "job.yaml", ["model=a/b", "data.train=rows.jsonl"]).job
        train = with_defaults(resumed.but(method="dpo")).train
        assert (train.learning_rate, train.warmup, train.max_length, train.truncate) == (1e-6, 0, 1024, True)


@pytest.mark.parametrize(("line", "settings"), [("", (1e-6, 0, 1024)), ("defaults: 2", (5e-6, 2, 192))])
def test_a_schedule_of_format_1_keeps_its_defaults_until_its_job_names_others(home, tmp_path, line, settings):
    with closing(sqlite3.connect(home / "state.db")) as connection:
        connection.executescript((FORMAT_1 / "schedules.sql").read_text())
    schedules = Schedules(Database())
    job = write_job(tmp_path, line, rows=[row | {"rejected": "no"} for row in ROWS])
    schedule = schedules.find("nightly").but(job_file=str(job), overrides=(), grid=None, rehearse=True)
    night = Night(schedule="nightly", due=schedule.created_at)
    train = draft_night(LocalClient(), schedule.but(finish_by=None, monthly_budget=None), night).plan.settings.train
    assert (train.learning_rate, train.warmup, train.max_length) == settings


def test_an_exported_workflow_of_format_1_opens():
    step = YAML(typ="safe").load(FORMAT_1 / "workflow.yml")["jobs"]["visit"]["steps"][-1]
    rules = Exported.model_validate_json(step["env"]["ORCHESTRATE_SCHEDULE"]).rules
    assert (rules.monthly_budget, rules.defaults) == (20, 1)


def test_a_database_and_a_run_in_a_store_of_format_2_open(home, tmp_path):
    with closing(sqlite3.connect(home / "state.db")) as connection:
        connection.executescript((FORMAT_2 / "state.sql").read_text())
    store = FolderStore(tmp_path)
    store.put("control/0001/run.json", (FORMAT_2 / "run.json").read_bytes())
    finished, waiting = Database().all()
    for run in (finished, stored_run(store)):
        status = status_of(run, run.ended_at)
        assert (run.parent.kind, run.parent.name, status.usd) == ("night", "nightly", pytest.approx(0.212146, abs=1e-6))
        assert [(attempt.end_reason, attempt.cleanup) for attempt in status.attempts] == [
            ("preempted", "confirmed"),
            ("succeeded", "confirmed"),
        ]
        assert status.events[4].text.startswith("Resumed from the checkpoint of step 20")
    assert (waiting.waiting.kind, waiting.message) == ("capacity", "Waiting for capacity. The last refusal: sold out.")
    assert Database().month(10, finished.ended_at).spent > 0.2


def test_the_state_that_a_remote_controller_of_format_2_has_published_opens(home, tmp_path):
    values = json.loads((FORMAT_2 / "controller.json").read_text())
    store = FolderStore(tmp_path)
    store.put_many({f"controller/{key}": base64.b64decode(value) for key, value in values.items()})
    settings = f"store: {tmp_path}\ncontroller: remote\nteam_key: a-key-that-is-long-enough-to-pass\n"
    (home / "config.yaml").write_text(settings)
    assert [(run.state, run.launched_by) for run in orchestrator.runs()] == [("succeeded", "ada")]
    assert [schedule.name for schedule in orchestrator.schedule_list()] == ["nightly"]
    ((sealed,),) = RemoteClient().database.query("SELECT document FROM secrets")
    opened = unseal(Sealed.model_validate_json(sealed), PrivateKey(bytes(range(32))))
    assert opened["WANDB_API_KEY"] == "a sample secret"

"""Some weeks of a team's work in the office, and a morning on which several things have gone wrong."""

import random
from datetime import timedelta
from typing import NamedTuple

import yaml

import orchestrator
from orchestrator.control.local_client import LocalClient
from orchestrator.store.records import utc_now
from orchestrator.workflows.schedules import advice
from tests.support.jobs import ROWS, write_rows

EVIDENCE = {
    "user_error": "KeyError: 'answer'",
    "diverged": "the loss has been nan since step 12",
    "disk_full": "OSError: [Errno 28] No space left on device",
}
PAIRS = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "no"} for row in ROWS]
JOBS = ("ranker", "summaries", "sql-helper", "intent-classifier-multilingual", "tone", "triage")


class Morning(NamedTuple):
    """The ids of what there is to look at."""

    live: str
    failed: str
    sweep: str
    losing_trial: str
    pipeline: str

    @property
    def paths(self):
        """Every page of the dashboard."""
        lists = ("attention", "runs", "sweeps", "pipelines", "schedules", "costs")
        return {
            "now": "/",
            **{name: f"/{name}" for name in lists},
            "live-run": f"/runs/{self.live}",
            "failed-run": f"/runs/{self.failed}",
            "logs": f"/runs/{self.live}/logs",
            "compare": f"/compare?run={self.live}&run={self.losing_trial}",
            "sweep": f"/sweeps/{self.sweep}",
            "pipeline": f"/pipelines/{self.pipeline}",
            "nights": "/schedules/one?name=nightly",
        }


def keep_a_controller(monkeypatch):
    """The office's controller has no socket, so the dashboard would take it for dead."""
    monkeypatch.setattr(LocalClient, "is_listening", lambda client: True)
    monkeypatch.setattr(advice, "is_installed", lambda: True)
    monkeypatch.setattr(advice, "presence", lambda kind: utc_now())


def prepare(office, monkeypatch):
    """A job's loss depends on its learning rate, and it fails if `launch` has given it a fate."""
    keep_a_controller(monkeypatch)
    office.evidence, office.tokens_a_step, office.steps_a_minute = EVIDENCE, 41_000, 2
    office.fate_of = lambda job: job.env.get("FATE")
    office.loss_of = lambda job: 1 + abs((job.train.learning_rate or 2e-4) - 2e-4) * 900


def job_file(office, name, fate=None):
    job = yaml.safe_load(office.job.read_text()) | {"name": name, "env": {"FATE": fate} if fate else {}}
    (path := office.folder / f"{name}.yaml").write_text(yaml.safe_dump(job))
    return path


def launch(office, name, *settings, fate=None):
    return orchestrator.launch(job_file(office, name, fate), settings).id


def past_weeks(office, days, runs_a_day):
    """Nights, and runs of every ending, of which each failure is mended the same day."""
    chance = random.Random(1)
    orchestrator.schedule_add("nightly", office.job, ["tags.team=support"], cron="0 2 * * *", tz="UTC")
    for day in range(days):
        office.pass_time(until=(office.now + timedelta(days=1)).replace(hour=9, minute=0))
        launched = []
        for number in range(runs_a_day):
            name = JOBS[number % len(JOBS)]
            settings = [f"tags.team={chance.choice(('search', 'support'))}", f"train.seed={100 * day + number}"]
            settings.append(f"resources.providers={chance.choice(('aws', 'aws', 'runpod', 'machine.dev'))}")
            fate = chance.choice(list(EVIDENCE)) if chance.random() < 0.1 else None
            launched.append((launch(office, name, *settings, fate=fate), name, settings, fate))
        office.pass_time(minutes=chance.randint(15, 45))
        if chance.random() < 0.4:
            office.preempt()
        office.finish()
        for _, name, settings, fate in launched:
            if fate:
                launch(office, name, *settings)
        office.finish()


def staged_job(office):
    write_rows(office.folder / "pairs.jsonl", PAIRS)
    stages = "stages:\n  - {name: sft}\n  - {name: dpo, data: {train: pairs.jsonl}}\n"
    (path := office.folder / "stages.yaml").write_text(office.job.read_text() + stages)
    return path


def sweep_with_a_loser(office):
    """Returns the sweep's id, and that of a trial which it has stopped early."""
    grid = ["train.learning_rate=1e-4,2e-4,3e-4,1.2e-3", "lora.rank=8,32"]
    sweep = orchestrator.sweep(office.job, ["name=rates", "output.dir=out/rates", "evaluation.every=10"], grid=grid)
    office.finish()
    return sweep.id, next(run.id for run in orchestrator.sweep_status(sweep.id).runs if run.outcome == "stopped early")


def morning(office):
    """It is about seven when this returns, with two runs going."""
    office.pass_time(until=(office.now + timedelta(days=1)).replace(hour=0, minute=0))
    pipeline = orchestrator.pipeline(staged_job(office), ["name=assistant", "output.dir=out/assistant"])
    sweep, losing = sweep_with_a_loser(office)
    office.pass_time(until=office.now.replace(hour=3))
    launch(office, "sql-helper", "train.learning_rate=2e-3", fate="diverged")
    office.pass_time(until=office.now.replace(hour=4))
    failed = launch(office, "math-grpo", fate="user_error")
    office.pass_time(until=office.now.replace(hour=6))
    live = launch(office, "tickets", "limits.budget=2", "tags.team=support")
    office.pass_time(minutes=24)
    office.preempt()
    launch(office, "ranker", "resources.providers=runpod", "limits.budget=5")
    office.pass_time(minutes=22)
    return Morning(live, failed, sweep, losing, pipeline.id)

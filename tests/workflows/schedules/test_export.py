import json
import os
import subprocess

import pytest
from ruamel.yaml import YAML

import orchestrator
from orchestrator.daemon import visit as visiting
from orchestrator.state.alerts import Alert
from orchestrator.state.database import Database
from orchestrator.store.base import StoreUnavailable
from orchestrator.store.folder import FolderStore
from orchestrator.workflows.schedules.github_actions import VARIABLE
from orchestrator.workflows.schedules.state_mirror import Overtaken, StateMirror
from tests.support.jobs import mistakes_of
from tests.support.processes import needs_actionlint

STORE = "s3://acme-runs/orchestrate"
NASTY = "it's ${{ secrets.HF_TOKEN }} `id` \"#: é"


def exported(office, name="nightly", *overrides, **options):
    (office.folder / ".git").mkdir(exist_ok=True)
    orchestrator.schedule_add(name, office.job, overrides, cron="30 2 * * *", tz="Asia/Kathmandu", replace=True)
    written = orchestrator.schedule_export(name, **{"store": STORE, **options})
    with open(written.file, encoding="utf-8") as file:  # noqa: PTH123
        return written, file.read()


def definition(text):
    return json.loads(YAML(typ="safe").load(text)["jobs"]["visit"]["steps"][-1]["env"][VARIABLE])


@needs_actionlint
@pytest.mark.parametrize("source", [None, "git+https://example.com/acme/orchestrate@v1"])
def test_the_workflow_passes_actionlint(office, source):
    _, text = exported(office, NASTY, "secrets=WANDB_API_KEY", source=source)
    done = subprocess.run(["actionlint", "-"], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_the_users_text_stays_text_and_no_secret_is_written(office, home):
    (home / "config.yaml").write_text("notify: json://planted-secret@localhost/\nmonthly_budget: 50")
    written, text = exported(office, NASTY, f"tags.note={NASTY}")
    assert definition(text)["rules"] | {"name": NASTY, "job_file": "job.yaml"} == definition(text)["rules"]
    assert text.count("secrets.HF_TOKEN }}") == 1 + text.count("\\u0024{{ secrets.HF_TOKEN }}")
    assert "planted-secret" not in text
    assert str(office.folder) not in text
    assert 'cron: "16,46 * * * *"' in text
    assert written.file.startswith(f"{office.folder}/.github/workflows/orchestrate-it-s-")
    assert orchestrator.schedule_list()[0].paused


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"store": None}, "needs a bucket"),
        ({"every_minutes": 7}, "--every"),
        ({"source": "git+https://me:token@example.com/a"}, "without a login"),
        ({"to": "rows.jsonl"}, "not written by orchestrate"),
    ],
)
def test_a_refused_export_leaves_the_schedule_going(office, monkeypatch, options, said):
    monkeypatch.chdir(office.folder)
    (mistake,) = mistakes_of(exported, office, **options)
    assert (said in str(mistake), "token" in str(mistake)) == (True, False)
    assert not orchestrator.schedule_list()[0].paused


def test_a_job_that_was_named_from_another_folder_is_found_in_its_repository(office, monkeypatch):
    for folder in (".git", "gone"):
        (office.folder / folder).mkdir()
    monkeypatch.chdir(office.folder / "gone")
    orchestrator.schedule_add("nightly", "../job.yaml", cron="@daily")
    monkeypatch.chdir(office.folder)
    assert "will not have" not in str(orchestrator.schedule_export("nightly", store=STORE).todo)
    (office.folder / "gone").rmdir()
    assert orchestrator.schedule_export("nightly", store=STORE, to="~/nightly.yml").file[0] != "~"


def test_the_secrets_cover_the_store_of_the_runs_too(office):
    settings = (f"checkpoint.store={STORE}", "resources.providers=runpod")
    assert "AWS_ACCESS_KEY_ID" in exported(office, "nightly", *settings, store="hf://buckets/acme/state")[0].secrets


@pytest.fixture
def visit(office, monkeypatch):
    """A runner with an empty disk. Its controller is the office's, which is quicker than the daemon."""
    fields = definition(exported(office)[1]) | {"state": (office.folder / "state").as_uri()}
    monkeypatch.setenv(VARIABLE, json.dumps(fields))
    monkeypatch.chdir(office.folder)

    def serve(stay, client, credentials):
        office.restart(client.database)
        office.look()
        for _ in range(10):
            if not office.controller.is_done:
                office.pass_time(minutes=1)

    monkeypatch.setattr(visiting.server, "serve", serve)

    def after(**duration):
        office.pass_time(watched=False, **duration)
        (summary := office.folder / "summary.md").write_text("")
        orchestrator.schedule_visit(summary=summary, say=lambda line: None)
        return summary.read_text()

    return after


def test_visits_with_nothing_but_the_store_launch_once_replace_a_lost_machine_and_publish(office, visit):
    assert "It has not been due yet" in visit(hours=8)
    assert "| running |" in visit(minutes=46)
    visit(minutes=12)
    office.preempt()
    visit(minutes=30)
    assert "| passed |" in visit(minutes=30)
    assert [name[-2:] for name in office.launched] == ["-1", "-2"]
    assert len(list((office.folder / "state" / "visits").glob("*/state.db.gz"))) == 1
    assert orchestrator.runs() == []


@pytest.mark.parametrize("is_of_the_first_release", [True, False])
def test_checkpoints_expire_only_if_the_export_has_read_keep_for(office, visit, monkeypatch, is_of_the_first_release):
    fields = json.loads(os.environ[VARIABLE])
    if is_of_the_first_release:
        del fields["settings"]["keep_for"]
    monkeypatch.setenv(VARIABLE, json.dumps(fields))
    visit(hours=8, minutes=46)
    assert "| passed |" in visit(hours=1)
    (checkpoints,) = office.folder.glob("store/*/attempts/0001/checkpoints")
    visit(days=31)
    assert checkpoints.exists() == is_of_the_first_release


def test_two_repositories_with_one_store_and_one_schedule_name_each_get_their_night(office, visit, monkeypatch):
    office.pass_time(hours=8, minutes=46, watched=False)
    for repository in ("1", "2", "1"):
        monkeypatch.setenv("GITHUB_REPOSITORY_ID", repository)
        visit(minutes=1)
    assert len(office.launched) == len(office.machines) == 2


def test_a_runner_that_dies_right_after_a_launch_leaves_no_second_machine(office, visit, monkeypatch):
    visit(hours=8)
    with monkeypatch.context() as patch:
        real = StateMirror.save
        patch.setattr(StateMirror, "save", lambda *arguments: None if office.launched else real(*arguments))
        visit(minutes=46)
    assert "| passed |" in visit(minutes=30)
    assert len(office.launched) == 1


def test_nothing_is_launched_that_the_store_does_not_know_of(office, visit, monkeypatch):
    def down(*_):
        raise StoreUnavailable("the store is down")

    visit(hours=8)
    monkeypatch.setattr(StateMirror, "save", down)
    with pytest.raises(StoreUnavailable):
        visit(minutes=46)
    assert office.launched == []


def test_of_two_visits_at_once_the_earlier_can_save_nothing(tmp_path):
    def arrive(name):
        (tmp_path / name).mkdir()
        (mirror := StateMirror(FolderStore(tmp_path / "store"), tmp_path / name)).restore()
        return mirror, Database(tmp_path / name / "state.db")

    first, theirs = arrive("first")
    theirs.add_alert(Alert(key="saved", kind="test", title="", body=""))
    first.save(theirs, "mark")
    second, ours = arrive("second")
    second.save(ours, "mark")
    theirs.add_alert(Alert(key="too late", kind="test", title="", body=""))
    with pytest.raises(Overtaken):
        first.save(theirs, "mark")
    assert arrive("third")[1].query("SELECT key FROM alerts") == [("saved",)]
    assert (tmp_path / "third" / "owner").read_text() == "mark"

"""`keep_for`: what goes by itself, and what never does."""

import json
import random
import shutil
from datetime import timedelta
from pathlib import Path

import pytest

import orchestrator
from orchestrator import BadInput
from orchestrator.market.settings import load_settings, settings_path
from orchestrator.results.examples import download_examples, store_examples
from orchestrator.retention import deleting
from orchestrator.store.manifests import upload_folder
from orchestrator.store.records import EndReason
from orchestrator.store.run_store import MODEL, RunStore, best_prefix, split_key
from tests.support.command import run, run_json
from tests.support.stored_runs import cancelled, come_back_after, files_of, keep_for, kinds_of, store_of, succeeded
from tests.support.team import Team
from tests.support.world import Crash

pytestmark = pytest.mark.slow

EXPIRING = {"checkpoints", "data"}
HERE = ["checkpoint.store=store"]


def has_expired(office, run_id):
    kinds = kinds_of(office, run_id)
    assert "results" in kinds
    assert kinds & EXPIRING in (set(), EXPIRING)
    return not kinds & EXPIRING


def test_after_30_days_the_checkpoints_and_data_go_and_all_else_stays(office):
    run_id = succeeded(office)
    for prefix in (MODEL, best_prefix(1)):
        upload_folder(store_of(office, run_id), prefix, office.folder / ".scratch", 0, "job")
    before = files_of(office, run_id)
    assert "kept with the data at least until 2027-04-14" in run("status", run_id).output
    come_back_after(office, days=29, hours=23)
    assert files_of(office, run_id) == before
    office.pass_time(hours=2)
    gone = before.keys() - files_of(office, run_id).keys()
    assert gone == {key for key in before if "/checkpoints/" in key} | {split_key("train"), split_key("eval")}
    assert "expired on 2027-04-14" in run("status", run_id).output
    assert run("logs", run_id).output.count("step") == len(orchestrator.metrics(run_id)) == 100
    assert orchestrator.fetch(run_id, office.folder / "again").finished
    assert succeeded(office, "name=second", f"model=run:{run_id}")


def test_what_needs_them_says_what_has_expired_and_a_task_can_still_be_scored(office):
    run_id = succeeded(office)
    come_back_after(office, days=31)
    when = f"of run {run_id} expired on 2027-04-15"
    assert f"the checkpoints and rows {when}" in run("resume", run_id, "--set", "train.steps=200", expect=2).output
    assert f"the checkpoints {when}" in run("fetch", run_id, "--step", "80", expect=2).output
    assert f"the held-out rows {when}" in run("eval", run_id, "--scorer", "exact_match", expect=2).output
    assert "gsm8k" in orchestrator.evaluate(run_id, HERE, tasks=["gsm8k"], rent=True).scores


def test_the_few_rows_that_stay_have_no_more_in_common_than_all_had(office):
    stored = office.database.get(succeeded(office))
    store, path = store_of(office, stored.id), office.folder / "rows"

    def row(number, system="Be brief.", **more):
        prompt = [{"role": "system", "content": system}, {"role": "user", "content": f"Question {number}"}]
        return {"prompt": prompt, "completion": "Yes", "tools": ["search"]} | more

    def kept_of(rows):
        store.put(split_key("eval"), "".join(json.dumps(row) + "\n" for row in rows).encode())
        store_examples(stored, store)
        store.delete(split_key("eval"))
        store_examples(stored, store)
        assert download_examples(stored, store, path)
        return list(map(json.loads, path.read_text().splitlines()))

    assert kept_of(map(row, range(50))) == [row(0)]
    mixed = [row(0), row(1), row(2, tools=[]), row(3, "Be kind."), row(4, "Be bold.")]
    assert kept_of(mixed) == [mixed[0], mixed[2], mixed[3]]


@pytest.mark.parametrize(("typed", "kept"), [("never", None), ("90d", timedelta(days=90)), ("48h", timedelta(days=2))])
def test_keep_for_is_a_duration_or_never(office, typed, kept):
    settings_path().write_text(f"keep_for: {typed}\n")
    assert load_settings().keep_for == kept
    run_id = succeeded(office)
    come_back_after(office, days=60)
    assert has_expired(office, run_id) == (typed == "48h")


@pytest.mark.parametrize("typed", ["6m", "30", "0", "0d", "-1d", "false", "soon", "[30d]", "null", ""])
def test_a_keep_for_that_is_unclear_is_refused_and_lets_nothing_expire(office, typed):
    run_id = succeeded(office)
    settings_path().write_text(f"keep_for: {typed}\n")
    with pytest.raises(BadInput, match="keep_for"):
        load_settings()
    come_back_after(office, days=400)
    assert not has_expired(office, run_id)


def test_the_time_of_an_earlier_releases_run_begins_when_this_one_first_sees_it(office):
    run_id = succeeded(office)
    office.database.update(run_id, lambda stored: stored.but(kept_since=None))
    office.set_clock(office.now + timedelta(days=400))
    assert run_json("gc", "--yes")["freed_bytes"] == 0
    come_back_after(office, seconds=1)
    come_back_after(office, days=29)
    assert not has_expired(office, run_id)
    come_back_after(office, days=1)
    assert has_expired(office, run_id)


def test_a_run_keeps_them_while_one_that_starts_from_it_can_be_resumed(office):
    first = succeeded(office)
    second = cancelled(office, "name=second", f"model=run:{first}")
    before = files_of(office, second)
    come_back_after(office, days=100)
    assert (has_expired(office, first), files_of(office, second)) == (False, before)
    orchestrator.resume(second)
    office.finish()
    come_back_after(office, hours=1)
    assert (has_expired(office, first), has_expired(office, second)) == (True, False)


def test_checkpoints_stay_if_they_may_be_the_only_weights(office):
    damaged, without_result = succeeded(office), succeeded(office, "name=second")
    store_of(office, damaged).put("attempts/0001/result/files/adapter_model.safetensors", b"")
    office.database.update(
        without_result, lambda run: run.with_attempt(1, heartbeat=run.latest.heartbeat.but(has_result=False))
    )
    come_back_after(office, days=100)
    assert run_json("gc", "--yes")["due_bytes"] == 0
    assert (has_expired(office, damaged), has_expired(office, without_result)) == (False, False)
    shutil.rmtree(orchestrator.status(without_result).output_dir)
    with pytest.raises(BadInput, match="its checkpoints are all that it has made"):
        orchestrator.rm(without_result)


def test_a_run_that_another_computer_has_taken_over_is_left_to_that(office):
    run_id = succeeded(office)
    RunStore(store_of(office, run_id)).claim("theirs")
    come_back_after(office, days=100)
    inventory = orchestrator.gc(free=True)
    assert (inventory.freed_bytes, inventory.due_bytes, inventory.unread) == (0, 0, {})
    assert (has_expired(office, run_id), orchestrator.status(run_id).expired_at) == (False, None)


def test_an_expiry_that_was_cut_off_is_finished_by_the_next_controller(office, monkeypatch):
    run_id = succeeded(office)
    delete_keys = deleting._delete_keys

    def die_after_the_manifests(store, keys):
        delete_keys(store, keys)
        raise Crash

    with monkeypatch.context() as dying:
        dying.setattr(deleting, "_delete_keys", die_after_the_manifests)
        with pytest.raises(Crash):
            come_back_after(office, days=31)
    assert not has_expired(office, run_id)
    come_back_after(office, seconds=1)
    assert has_expired(office, run_id)


def test_a_remote_controllers_keep_for_holds_for_its_runs_whatever_a_colleague_has_set(office, monkeypatch):
    team = Team(office, monkeypatch)
    office.chores = []
    team.serve("keep_for: 10d\n")
    run_id = orchestrator.launch(team.job).id
    office.finish()
    team.be("bob", team.settings + "keep_for: 1h\n")
    office.set_clock(office.now + timedelta(days=9))
    assert (run_json("gc", "--yes")["freed_bytes"], has_expired(office, run_id)) == (0, False)
    office.set_clock(office.now + timedelta(days=2))
    team.look()
    assert has_expired(office, run_id)
    assert orchestrator.status(run_id).expired_at


class History:
    """Does at random what users do, and knows without the product's rules which files must be there."""

    def __init__(self, office, seed):
        self.office, self.random = office, random.Random(seed)
        self.forced = set()
        self.kept_for = timedelta(days=30)
        office.fate_of = lambda job: EndReason.USER_ERROR if job.name == "broken" else None

    def act(self):
        runs = self.office.database.all()
        actions = [self.launch, self.wait, self.leave]
        if runs:
            actions += [self.go_on, self.cancel, self.resume, self.rm, self.rm, self.spoil, self.gc, self.set_keep_for]
        try:
            self.random.choice(actions)(self.random.choice(runs) if runs else None)
        except BadInput:
            return

    def launch(self, _):
        orchestrator.launch(self.office.job, [f"name={self.random.choice(['a', 'b', 'c', 'broken'])}"])
        self.wait(None)

    def go_on(self, run):
        orchestrator.launch(self.office.job, [f"name=of-{run.id}", f"model=run:{run.id}"])

    def wait(self, _):
        self.office.pass_time(minutes=self.random.choice([8, 12, 30]))

    def leave(self, _):
        self.office.pass_time(minutes=30, watched=False)
        come_back_after(self.office, days=self.random.choice([1, 20, 40]))

    def cancel(self, run):
        orchestrator.cancel(run.id)
        self.office.pass_time(minutes=2)

    def resume(self, run):
        orchestrator.resume(run.id)

    def rm(self, run):
        force = self.random.random() < 0.2
        has_a_copy = self.has_a_copy(run)
        is_needed = any(other.starts_from == run.id and not other.removed for other in self.office.database.all())
        orchestrator.rm(run.id, force=force)
        assert force or run.removed or (run.settled and not is_needed and (has_a_copy or run.state != "succeeded"))
        self.forced.add(run.id)

    def spoil(self, run):
        Path(run.output_dir, "adapter_model.safetensors").unlink(missing_ok=True)

    def gc(self, _):
        orchestrator.gc(free=True)

    def set_keep_for(self, _):
        days = self.random.choice([None, 2, 30])
        self.kept_for = days and timedelta(days=days)
        keep_for(f"{days}d" if days else "never")

    def has_a_copy(self, run):
        weights = Path(run.output_dir, "adapter_model.safetensors")
        return weights.exists() and weights.read_text() == run.id

    def check(self, before):
        """`before` has each run's record and files as they were ahead of the last action."""
        runs = {run.id: run for run in self.office.database.all()}
        for run_id, (earlier, files) in before.items():
            run = runs[run_id]
            if run_id in self.forced:
                continue
            now_there = files_of(self.office, run_id)
            lost = {key for key in files if key not in now_there}
            if run.state != "succeeded" and run.saved_step:
                assert any(key.endswith(f"/{run.saved_step:010d}/manifest.json") for key in now_there)
            if not earlier.settled or run.resumes != earlier.resumes:
                # Its own machine drops older checkpoints.
                lost = {key for key in lost if "/checkpoints/" not in key}
            if lost:
                assert run.state == "succeeded"
                assert self.office.now - run.ended_at >= self.kept_for
                assert all("/checkpoints/" in key or key in map(split_key, ("train", "eval")) for key in lost)
                children = [other for other in runs.values() if other.starts_from == run_id and other.id in before]
                assert all(other.state == "succeeded" or other.removed for other in children)


@pytest.mark.parametrize("seed", range(6))
def test_what_must_never_go_never_goes(office, seed):
    history = History(office, seed)
    for _ in range(60):
        before = {run.id: (run, files_of(office, run.id)) for run in office.database.all()}
        history.act()
        history.check(before)
    office.finish()
    keep_for("1d")
    come_back_after(office, days=2)
    runs = office.database.all()
    assert all(kinds_of(office, run.id) == {"records"} for run in runs if run.removed)
    assert any(run.expired or run.removed for run in runs)

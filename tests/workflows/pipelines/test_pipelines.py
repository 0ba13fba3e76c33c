"""Pipelines on simulated clouds. A simulated machine's result holds its run's id."""

import shutil
from datetime import timedelta

import pytest

import orchestrator
from orchestrator.base.errors import NoOffer
from orchestrator.job.spec import Gate
from orchestrator.reports.html import as_html
from orchestrator.store.base import StoreUnavailable
from orchestrator.store.folder import FolderStore
from orchestrator.store.opening import open_store
from orchestrator.store.records import ScorePair
from orchestrator.web.routes import NAVIGATION, page_at
from orchestrator.workflows.pipelines import decisions
from orchestrator_training.trainer.intervals import share_of
from tests.fakes.hub import TOKEN
from tests.support.command import run, run_json
from tests.support.jobs import mistakes_of, offer_of, write_rows
from tests.support.team import Team
from tests.support.training import PAIRS

STAGES = """\
stages:
  - {name: sft}
  - {name: dpo, data: {train: pairs.jsonl}}
"""
INHERITED = "bundle/adapter/files/adapter_model.safetensors"


def add_stages(job, stages=STAGES):
    write_rows(job.parent / "pairs.jsonl", PAIRS)
    job.write_text(job.read_text().partition("stages:")[0] + stages)
    return job


@pytest.fixture
def job(office):
    return add_stages(office.job)


def finished(office, *arguments, **options):
    started = orchestrator.pipeline(*arguments, **options)
    office.finish()
    return orchestrator.pipeline_status(started.id)


def states(pipeline):
    return [stage.state for stage in pipeline.stages]


def result_in(folder):
    return (folder / "out" / "support" / "adapter_model.safetensors").read_text()


def test_each_stage_starts_from_the_one_before_and_only_the_last_is_delivered(office, job):
    started = orchestrator.pipeline(job)
    office.pass_time(minutes=12)
    assert [stage.phase for stage in orchestrator.pipeline_status("support").stages] == ["training", "queued"]
    office.preempt()
    office.finish()

    pipeline = run_json("status", started.id)
    sft, dpo = pipeline["stages"]
    assert (pipeline["state"], sft["name"], dpo["name"], len(sft["attempts"])) == ("succeeded", "sft", "dpo", 2)
    assert pipeline["usd"] == pytest.approx(sft["usd"] + dpo["usd"])
    assert (open_store(dpo["store"]).get(INHERITED).decode(), dpo["starts_from"]) == (sft["id"], sft["id"])
    assert result_in(office.folder) == dpo["id"] == orchestrator.fetch("support", office.folder / "copy").id
    assert [path.name for path in (office.folder / "out").iterdir()] == ["support"]
    assert [alert["title"] for alert in office.alerts()] == [f"Pipeline {started.id} (support) succeeded"]
    assert orchestrator.report([started.id]).total_usd == pytest.approx(pipeline["usd"])
    assert office.machines == {}


def test_the_dashboard_shows_a_pipeline_and_leads_to_its_stages_and_back(office, job):
    def page(path):
        return as_html(page_at(office.database, path, {}), NAVIGATION)

    office.loss_of = lambda job: 2.5
    pipeline = finished(office, job, {"gate.metrics": "loss"})
    own_path, stage_path = f"/pipelines/{pipeline.id}", f"/runs/{pipeline.stages[0].id}"
    assert all(f'href="{own_path}"' in page(path) for path in ("/pipelines", stage_path))
    assert all(text in page(own_path) for text in (f'href="{stage_path}"', "made loss worse", "not started", ">2.5<"))


def test_each_stage_gets_the_gpu_that_suits_it(office, job):
    office.clouds["aws"].on_sale += (offer_of("L40S", 3.0, provider="aws", region="north"),)
    pipeline = finished(office, job, {"stages.dpo.resources.vram": "40GiB"})
    assert [stage.attempts[0].gpu for stage in pipeline.stages] == ["L4", "L40S"]


def test_a_mistake_in_a_later_stage_is_found_before_anything_is_stored(office, job):
    (office.folder / "pairs.jsonl").write_text('{"prompt": "a", "chosen": "b", "rejected": "c"}\n{"prompt": 1\n')
    assert mistakes_of(orchestrator.pipeline, job)[0].line == 2
    add_stages(job)
    (mistake,) = mistakes_of(orchestrator.pipeline, job, {"stages.dpo.lora.rank": 8})
    assert "output.merge" in mistake.fix
    with pytest.raises(NoOffer, match="For stage dpo"):
        orchestrator.pipeline(job, {"stages.dpo.resources.vram": "200GiB"})
    assert not (office.folder / "store").exists()
    assert orchestrator.runs() == []


def test_stages_that_fit_the_limits_alone_but_not_together_are_refused(office, job):
    plan = orchestrator.pipeline_plan(job)
    needs = [stage.plan.candidates[0].needed_usd for stage in plan.stages]
    assert plan.total_usd == pytest.approx(sum(stage.usd for stage in plan.stages))
    with pytest.raises(NoOffer, match=r"The stages need about .*\(sft .*, dpo .*\), and limits.budget"):
        orchestrator.pipeline(job, {"limits.budget": 1.01 * max(needs)})
    deadline = {"limits.deadline": f"{round(3600 * 1.1 * max(stage.hours for stage in plan.stages))}s"}
    with pytest.raises(NoOffer, match="On the fastest offers the stages would take"):
        orchestrator.pipeline(job, deadline)
    assert "fastest offers" in str(orchestrator.check(job, deadline).errors[0])
    assert orchestrator.check(job).errors == []


@pytest.mark.parametrize("budget", [0.12, 0.26])
def test_one_budget_holds_for_all_stages_and_a_higher_one_goes_on(office, job, budget):
    stopped = finished(office, job, {"limits.budget": budget})
    assert stopped.state == "stopped"
    assert "budget" in stopped.message
    assert 0 < stopped.usd <= budget
    assert not (office.folder / "out").exists()

    resumed = orchestrator.pipeline_resume(stopped.id, {"limits.budget": 1})
    office.finish()
    again = orchestrator.pipeline_status(resumed.id)
    assert again.state == "succeeded"
    assert "has succeeded already" in run("resume", "support", expect=2).stderr
    for before, after in zip(stopped.stages, again.stages, strict=True):
        if before.step:
            assert after.id == before.id
            assert after.reused or after.attempts[-1].resumed_from == before.step
    assert again.usd + stopped.usd == pytest.approx(sum(run.usd for run in orchestrator.runs()))
    assert orchestrator.pipeline_status(stopped.id).usd == pytest.approx(stopped.usd)


def test_a_stages_own_budget_is_for_each_launch(office, job):
    settings = {"stages.sft.limits.budget": 0.15}
    assert states(finished(office, job, settings)) == ["stopped", "cancelled"]
    again = finished(office, job, settings)
    assert again.state == "succeeded"
    assert again.stages[0].attempts[-1].usd <= 0.15 < again.stages[0].usd


def test_a_stage_leaves_the_later_ones_their_time_and_may_have_a_lower_budget(office, job):
    pipeline = finished(office, job, {"limits.deadline": "3h", "limits.budget": 5, "stages.sft.limits.budget": 2})
    sft, dpo = (office.database.get(stage.id) for stage in pipeline.stages)
    assert (
        sft.job.limits.deadline
        < dpo.job.limits.deadline
        == pipeline.deadline
        == pipeline.created_at + timedelta(hours=3)
    )
    assert (sft.job.limits.budget, dpo.job.limits.budget) == (2, pytest.approx(5 - sft.held_usd(office.now)))


def test_a_stage_that_wants_the_fastest_gpu_leaves_the_next_one_its_money(office, job):
    settings = {"resources.objective": "time", "train.steps": 20_000}
    sft, dpo = (stage.plan.candidates for stage in orchestrator.pipeline_plan(job, settings).stages)
    settings["limits.budget"] = 1.05 * sum(min(offer.needed_usd for offer in offers) for offers in (sft, dpo))
    assert (sft[0].market, sft[0].needed_usd < settings["limits.budget"]) == ("on_demand", True)
    assert orchestrator.pipeline_plan(job, settings).total_usd <= settings["limits.budget"]
    started = orchestrator.pipeline(job, settings)
    office.look()
    assert orchestrator.status(started.id).attempts[0].market == "spot"


def test_no_stage_is_rented_after_the_deadline(office, job):
    started = orchestrator.pipeline(job, {"limits.deadline": "3h"})
    office.look()
    office.pass_time(hours=4, watched=False)
    office.finish()
    pipeline = orchestrator.pipeline_status(started.id)
    assert (pipeline.state, states(pipeline), len(office.launched)) == ("stopped", ["succeeded", "stopped"], 1)
    assert "limits.deadline" in pipeline.message


@pytest.mark.parametrize(("worse", "left"), [("sft", ["succeeded", "cancelled"]), ("dpo", ["succeeded"] * 2)])
def test_a_stage_that_makes_a_chosen_score_worse_stops_the_pipeline(office, job, worse, left):
    office.loss_of = lambda job: 2.1 if job.method == worse else 1
    pipeline = finished(office, job, {"gate.metrics": "loss"})
    assert (pipeline.state, states(pipeline)) == ("stopped", left)
    assert pipeline.message == f"Stage {worse} made loss worse: it went from 2 to 2.1."
    assert not (office.folder / "out").exists()
    assert "has no result" in mistakes_of(orchestrator.fetch, "support")[0].problem
    run("status", "support", "--follow", expect=1)

    assert finished(office, job, {"gate.metrics": "loss", "gate.tolerance": "10%"}).state == "succeeded"
    assert len(office.launched) == 2


@pytest.mark.parametrize(
    ("metric", "rows", "before", "after", "tolerance", "stops"),
    [
        ("exact_match", 100, 70, 66, None, False),
        ("exact_match", 100, 70, 66, 0, True),
        ("exact_match", 100, 70, 55, None, True),
        ("exact_match", 2000, 1400, 1320, None, True),
        ("exact_match", 16, 1, 0, None, False),
        ("exact_match", 100, 55, 70, None, False),
        ("error_rate", 100, 30, 34, None, False),
        ("error_rate", 100, 30, 45, None, True),
        ("regression_loss", 100, 70, 71, None, False),
        ("source/chats/loss", 100, 70, 73, None, True),
    ],
)
def test_noise_does_not_stop_a_pipeline(office, monkeypatch, metric, rows, before, after, tolerance, stops):
    base, tuned = (share_of([1] * count + [0] * (rows - count)) for count in (before, after))
    pair = ScorePair(base=base.value, tuned=tuned.value, base_interval=base.interval, tuned_interval=tuned.interval)
    monkeypatch.setattr(decisions, "paired_scores", lambda _: {metric: pair})
    stage = office.database.get(orchestrator.launch(office.job).id)
    assert bool(decisions.why_worse(Gate(metrics=(metric,), tolerance=tolerance), stage)) == stops


def test_a_later_evaluation_does_not_take_a_pass_back(office, job):
    started = orchestrator.pipeline(job, {"gate.metrics": "loss"})
    office.pass_time(minutes=40)
    office.database.update(started.stages[0].id, lambda run: run.but(later_scores={"loss": ScorePair(base=1, tuned=2)}))
    office.finish()
    assert orchestrator.pipeline_status(started.id).state == "succeeded"


def test_a_scorer_can_be_the_gate(office, job):
    office.score_of = lambda job: -0.5 if job.method == "dpo" else 0.5
    pipeline = finished(office, job, {"evaluation.scorers": "exact_match", "gate.metrics": "exact_match"})
    assert pipeline.message == "Stage dpo made exact_match worse: it went from 0 to -0.5."


def test_the_gate_takes_only_scores_that_the_stage_measures(office, job):
    (mistake,) = mistakes_of(orchestrator.pipeline, job, {"gate.metrics": "preference_accuracy"})
    assert "give stage sft a gate of its own" in mistake.fix
    pipeline = finished(office, job, {"stages.dpo.gate.metrics": "preference_accuracy"})
    assert "reported no preference_accuracy" in pipeline.message


def test_launching_again_trains_only_what_has_changed_and_all_after_it(office, job):
    first = finished(office, job)
    same = finished(office, job, {"limits.budget": 0.001, "output.dir": "elsewhere"})
    assert (same.state, same.usd, same.result, len(office.launched)) == ("succeeded", 0, first.result, 2)
    assert (office.folder / "elsewhere" / "adapter_model.safetensors").exists()

    write_rows(office.folder / "pairs.jsonl", PAIRS[1:])
    assert [stage.work for stage in orchestrator.pipeline_plan(job).stages] == ["finished", "new"]
    new_pairs = finished(office, job)
    assert [stage.reused for stage in new_pairs.stages] == [True, False]
    assert open_store(new_pairs.stages[1].store).get(INHERITED).decode() == first.stages[0].id

    assert [stage.reused for stage in finished(office, job, {"stages.sft.train.seed": 1}).stages] == [False, False]
    assert finished(office, add_stages(job)).result == first.result == result_in(office.folder)
    assert orchestrator.status("support").id == first.result


def test_a_stage_whose_result_is_gone_or_only_rehearsed_is_trained_again(office, job):
    first = finished(office, job)
    assert [stage.work for stage in orchestrator.pipeline_dry_run(job).stages] == ["finished", "finished"]
    office.database.update(first.result, lambda run: run.but(rehearsal=True))
    assert [stage.work for stage in orchestrator.pipeline_dry_run(job).stages] == ["finished", "new"]
    store = open_store(first.stages[0].store)
    store.delete_many(store.list("attempts/"))
    assert [stage.work for stage in orchestrator.pipeline_dry_run(job).stages] == ["new", "new"]


def test_a_stage_whose_bundle_is_gone_is_not_resumed(office, job):
    finished(office, job, {"limits.budget": 0.12})
    assert orchestrator.pipeline_dry_run(job).stages[0].work == "resumed"
    shutil.rmtree(office.folder / "store")
    assert orchestrator.pipeline_dry_run(job).stages[0].work == "new"


def test_the_same_launch_follows_a_pipeline_that_is_going_and_another_is_refused(office, job):
    started = orchestrator.pipeline(job)
    office.pass_time(minutes=8)
    assert orchestrator.pipeline(job).id == started.id
    (mistake,) = mistakes_of(orchestrator.pipeline, job, {"limits.budget": 3})
    assert f"orchestrate cancel {started.id}" in mistake.fix
    assert len(orchestrator.runs()) == 2


def test_a_cancel_saves_the_stage_and_no_later_one_can_start_without_its_weights(office, job):
    started = orchestrator.pipeline(job)
    office.pass_time(minutes=12)
    orchestrator.pipeline_cancel("support")
    office.finish()
    cancelled = orchestrator.pipeline_status(started.id)
    assert (cancelled.state, states(cancelled), office.machines) == ("cancelled", ["cancelled"] * 2, {})
    assert "launch its pipeline again" in mistakes_of(orchestrator.resume, cancelled.stages[1].id)[0].fix

    orchestrator.resume(cancelled.stages[0].id)
    office.finish()
    assert [stage.reused for stage in finished(office, job).stages] == [True, False]


def test_a_stage_that_fails_ends_the_pipeline(office, job):
    office.fate_of = lambda job: "user_error"
    pipeline = finished(office, job)
    assert (pipeline.state, states(pipeline)) == ("failed", ["failed", "cancelled"])
    assert f"orchestrate why {pipeline.stages[0].id}" in run("status", pipeline.id).stdout


def test_a_controller_may_die_at_any_time_also_amid_the_copy(office, job, monkeypatch):
    class Died(BaseException):
        pass

    def copy_and_die(*arguments, copy=FolderStore.copy_from):
        copy(*arguments)
        monkeypatch.setattr(FolderStore, "copy_from", copy)
        raise Died

    monkeypatch.setattr(FolderStore, "copy_from", copy_and_die)
    started = orchestrator.pipeline(job, {"limits.budget": 1})
    deaths = 0
    while office.database.needs_controller():
        office.restart()
        try:
            office.pass_time(minutes=1)
        except Died:
            deaths += 1
    pipeline = orchestrator.pipeline_status(started.id)
    assert (pipeline.state, deaths, len(office.launched)) == ("succeeded", 1, 2)
    assert open_store(pipeline.stages[1].store).get("bundle/adapter/manifest.json")


def test_a_store_that_is_down_holds_the_next_stage_up_and_a_damaged_result_ends_the_pipeline(office, job, monkeypatch):
    def refuse(*_):
        raise StoreUnavailable("it is down")

    started = orchestrator.pipeline(job)
    with monkeypatch.context() as patch:
        patch.setattr(FolderStore, "copy_from", refuse)
        office.pass_time(hours=1)
    assert orchestrator.pipeline_status(started.id).message == "Waiting for the store: it is down"
    assert [alert["kind"] for alert in office.alerts()] == ["waiting"]
    open_store(started.stages[0].store).put("attempts/0001/result/files/adapter_model.safetensors", b"")
    office.finish()
    pipeline = orchestrator.pipeline_status(started.id)
    assert (pipeline.state, len(office.launched)) == ("failed", 1)
    assert "is not what was saved" in pipeline.message
    assert finished(office, job).state == "succeeded"


def test_only_a_result_that_has_passed_the_gate_is_pushed(office, job, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    settings = {"output.hub_repo": "tuned", "gate.metrics": "loss"}
    office.loss_of = lambda job: 2.1 if job.method == "dpo" else 1
    assert finished(office, job, settings).url is None
    assert list(hub.folder.rglob("*.safetensors")) == []

    started = orchestrator.pipeline(job, settings | {"gate.tolerance": "10%"})
    office.look()
    assert "Waiting for the HF_TOKEN" in orchestrator.pipeline_status(started.id).message
    office.credentials.hear({"HF_TOKEN": TOKEN})
    office.finish()
    pipeline = orchestrator.pipeline_status(started.id)
    assert (pipeline.url.endswith("/tuned"), pipeline.message) == (True, "")
    assert [path.read_text() for path in hub.folder.rglob("adapter_model.safetensors")] == [pipeline.result]


def test_a_night_trains_the_stages_whose_data_is_new_and_publishes_the_last(office, job):
    orchestrator.schedule_add("nightly", job, cron="0 2 * * *", tz="UTC", metric="loss", skip_unchanged=True)
    office.pass_time(days=2)
    write_rows(office.folder / "pairs.jsonl", PAIRS[1:])
    office.pass_time(days=1)
    nights = orchestrator.schedule_history("nightly")
    assert [(night.state, len(night.runs)) for night in nights] == [("passed", 2), ("skipped", 0), ("passed", 1)]
    assert result_in(office.folder) == nights[-1].run == orchestrator.pipeline_status(nights[-1].pipeline).result
    assert sum(night.usd for night in nights) == pytest.approx(sum(run.usd for run in orchestrator.runs()))


def test_a_remote_controller_drives_a_pipeline_and_its_schedule_while_the_laptop_is_shut(office, monkeypatch):
    team = Team(office, monkeypatch)
    team.serve()
    job = add_stages(team.job)
    started = orchestrator.pipeline(job, {"limits.budget": 2})
    office.pass_time(minutes=15)
    team.serve()
    office.finish()
    *_, pipeline = orchestrator.pipeline_watch(started.id)
    assert (pipeline.state, pipeline.controller, pipeline.delivered) == ("succeeded", "remote", True)
    assert result_in(job.parent) == pipeline.result

    orchestrator.schedule_add("nightly", job, cron="0 2 * * *", tz="UTC", metric="loss")
    office.pass_time(days=1)
    (night,) = orchestrator.schedule_history("nightly")
    assert night.state == "passed"
    assert orchestrator.status(night.run).starts_from == pipeline.stages[0].id

    team.be("bob")
    assert run_json("status", night.pipeline)["state"] == "succeeded"
    assert "name it by its id" in mistakes_of(orchestrator.pipeline_cancel, "support")[0].fix


def test_what_is_for_one_run_says_how_to_choose_a_stage(office, job):
    for words in (["ledger"], ["sweep", "--grid", "train.seed=1,2"], ["data", "dropped"]):
        assert "--set stage=sft" in run(*words, job, expect=2).stderr
    assert run_json("plan", job, "--set", "stage=dpo")["method"] == "dpo"
    assert [stage["method"] for stage in run_json("plan", job)["stages"]] == ["sft", "dpo"]

import random

import pytest

import orchestrator
from orchestrator.base.errors import NoOffer, OrchestrateError
from orchestrator.store.records import EndReason
from tests.support.command import run, run_json
from tests.support.jobs import mistakes_of

pytestmark = pytest.mark.slow

RATES = {"train.learning_rate": ["1e-5", "1e-4", "2e-4", "1e-3"]}
LOSSES = {1e-5: 1.9, 1e-4: 1.1, 2e-4: 1.0, 1e-3: 1.2, 3e-3: 0.9}


@pytest.fixture(autouse=True)
def by_rate(office):
    office.loss_of = lambda job: LOSSES[job.train.learning_rate] + job.train.seed / 100


def swept(office, *overrides, grid=RATES):
    started = orchestrator.sweep(office.job, overrides, grid=grid)
    office.finish()
    return orchestrator.sweep_status(started.id)


def outcomes(sweep):
    return [(each.settings["train.learning_rate"], each.outcome) for each in sweep.runs]


def test_the_clear_loser_is_stopped_and_the_best_is_delivered(office):
    sweep = swept(office)
    assert outcomes(sweep) == [
        ("0.0002", "succeeded"),
        ("0.0001", "succeeded"),
        ("0.001", "succeeded"),
        ("1e-05", "stopped early"),
    ]
    assert sweep.runs[-1].step < 60
    assert "the best was 1.6" in orchestrator.why(sweep.runs[-1].id).evidence
    assert (office.folder / "out/support/adapter_model.safetensors").read_text() == sweep.best == sweep.runs[0].id
    (alert,) = office.alerts()
    assert "3 succeeded, 1 stopped early" in alert["body"]
    assert "train.learning_rate=0.0002" in alert["body"]


def test_running_it_again_pays_only_for_what_is_new(office):
    first = swept(office)
    again = swept(office, "sweep.budget=5", "sweep.parallel=2")
    assert (len(office.launched), again.usd, again.best, again.state) == (4, 0, first.best, "succeeded")
    wider = swept(office, grid={"train.learning_rate": [*RATES["train.learning_rate"], "3e-3"]})
    assert (len(office.launched), len(wider.reused), wider.runs[0].score) == (5, 4, pytest.approx(0.9))
    assert wider.usd == wider.runs[0].usd


def test_new_data_is_new_work(office):
    swept(office)
    with (office.folder / "rows.jsonl").open("a") as rows:
        rows.write('{"prompt": "one more question", "completion": "and its answer"}\n')
    assert {each.work for each in orchestrator.sweep_plan(office.job, grid=RATES).trials} == {"new"}


def test_a_cancelled_sweep_resumes_its_trials_from_their_checkpoints(office):
    first = orchestrator.sweep(office.job, ["sweep.parallel=2"], grid=RATES)
    office.pass_time(minutes=10)
    orchestrator.sweep_cancel(first.id)
    office.finish()
    assert (orchestrator.sweep_status(first.id).state, len(office.launched), office.machines) == ("cancelled", 2, {})
    again = swept(office, "sweep.early_stop=false")
    assert {each.id for each in again.runs} == {each.id for each in first.runs}
    assert sorted(orchestrator.status(each.id).attempts[-1].resumed_from for each in again.runs) == [0, 0, 35, 35]
    spent = orchestrator.sweep_status(first.id).usd + again.usd
    assert spent == pytest.approx(orchestrator.report().total_usd, abs=1e-4)


def test_the_same_command_joins_a_sweep_that_is_going(office):
    first = orchestrator.sweep(office.job, grid=RATES)
    assert orchestrator.sweep(office.job, grid=RATES).id == first.id
    assert len(orchestrator.runs()) == 4


def test_a_sweep_that_is_going_is_not_joined_under_a_budget_that_it_will_not_keep(office):
    first = orchestrator.sweep(office.job, ["sweep.budget=5"], grid=RATES)
    (mistake,) = mistakes_of(orchestrator.sweep, office.job, ["sweep.budget=1"], grid=RATES)
    assert ("$5.00" in mistake.problem, f"cancel {first.id}" in mistake.fix) == (True, True)
    assert orchestrator.sweep(office.job, grid=RATES).id == first.id
    orchestrator.sweep_cancel(first.id)
    assert "being cancelled" in mistakes_of(orchestrator.sweep, office.job, grid=RATES)[0].problem


def test_a_cancelled_sweep_does_not_wait_for_the_trials_of_another(office):
    first = orchestrator.sweep(office.job, grid=["train.learning_rate=1e-4"])
    second = orchestrator.sweep(office.job, grid=RATES)
    orchestrator.sweep_cancel(second.id, now=True)
    office.pass_time(minutes=3)
    assert [orchestrator.sweep_status(each.id).state for each in (first, second)] == ["running", "cancelled"]


def test_of_two_commands_at_once_one_starts_the_trials(office):
    with pytest.raises(OrchestrateError, match="Another command"):
        orchestrator.sweep(
            office.job,
            grid=RATES,
            review=lambda plan: orchestrator.sweep(office.job, grid={"train.learning_rate": ["1e-3"]}),
        )
    assert len(orchestrator.runs()) == 1


@pytest.mark.parametrize("seed", range(6))
def test_budget_and_parallel_limit_hold_through_losses_and_outages(office, seed):
    """The trials are far slower than predicted, so each outgrows its share."""
    chance = random.Random(seed)
    budget, parallel = chance.choice([0.3, 0.45, 0.6, 2]), chance.choice([1, 2, 3])
    started = orchestrator.sweep(office.job, [f"sweep.budget={budget}", f"sweep.parallel={parallel}"], grid=RATES)
    for _ in range(12):
        office.pass_time(minutes=chance.randint(1, 12), watched=chance.random() < 0.8)
        assert len(office.machines) <= parallel
        chance.choice([office.preempt, office.restart, office.restart, office.look])()
    office.finish()
    sweep = orchestrator.sweep_status(started.id)
    assert sweep.ended_at
    assert 0 < sweep.usd <= budget
    assert budget < 2 or sweep.state == "succeeded"


def test_a_trial_that_outgrows_its_share_gets_what_the_others_left(office):
    office.steps_a_minute = 1
    sweep = swept(office, "sweep.budget=0.95", grid={"train.steps": [10, 110]})
    assert [each.outcome for each in sweep.runs] == ["succeeded"] * 2
    assert [each.end_reason for each in orchestrator.status(sweep.runs[1].id).attempts] == ["budget", "succeeded"]


def test_a_sweep_that_would_pass_its_budget_is_refused_with_nothing_stored(office):
    with pytest.raises(NoOffer, match=r"4 trials would cost about \$0.1.* limits.budget.*\n.*--budget 1"):
        orchestrator.sweep(office.job, ["limits.budget=0.1"], grid=RATES)
    assert not (office.folder / "store").exists()


def test_a_job_that_fails_for_every_setting_is_not_tried_with_all(office):
    office.fate_of = lambda job: EndReason.USER_ERROR
    sweep = swept(office, "sweep.parallel=1", "sweep.seeds=0,1")
    assert (sweep.state, len(office.launched)) == ("failed", 3)


def test_seeds_are_averaged_and_the_best_setting_wins(office):
    sweep = swept(office, "sweep.seeds=[0, 2]", grid=["train.learning_rate=1e-4,2e-4"])
    assert [(each.settings, each.mean) for each in sweep.over_seeds] == [
        ({"train.learning_rate": "0.0002"}, pytest.approx(1.01)),
        ({"train.learning_rate": "0.0001"}, pytest.approx(1.11)),
    ]
    assert (sweep.best, sweep.notes) == (sweep.over_seeds[0].runs[0], ())


def test_no_trial_is_pushed_by_its_machine(office):
    orchestrator.sweep(office.job, ["output.hub_repo=acme/support"], grid=RATES)
    office.look()
    assert [each.task.job.output.hub_repo for each in office.machines.values()] == [None] * 4


def test_the_total_comes_first_and_nothing_starts_without_a_yes(office):
    said = run("sweep", office.job, "--grid", "lora.rank=8,16", expect=2)
    assert said.stdout.startswith("support: 2 trials, about $0.0")
    assert "pass --yes" in said.stderr
    assert orchestrator.runs() == []


def test_the_commands_follow_and_cancel_a_sweep(office):
    sweep = run_json("sweep", office.job, "--grid", "lora.rank=8,16", "--parallel", 1, "--yes", "--detach")
    office.pass_time(minutes=30)
    assert [each["outcome"] for each in run_json("status", sweep["id"])["runs"]] == ["succeeded", "running"]
    office.finish()
    assert "The result of the best" in run("status", sweep["id"], "--follow").stdout
    assert run_json("cancel", sweep["id"])["state"] == "succeeded"


def test_compare_ranks_by_score_then_dollars_and_shows_only_what_differs(office):
    for settings in (
        ["train.steps=200"],
        ["train.learning_rate=1e-4", "train.steps=50"],
        [],
        ["train.learning_rate=1e-3"],
    ):
        orchestrator.launch(office.job, settings)
    office.finish()
    compared = orchestrator.compare("support")
    assert compared.differing == ("train.steps", "train.learning_rate")
    assert [(each.rank, each.settings["train.steps"], each.best_value) for each in compared.runs] == [
        (1, "100", True),
        (2, "200", False),
        (3, "50", True),
        (4, "100", False),
    ]
    assert "best for its cost" in run("compare").stdout
    assert "choose from loss" in mistakes_of(orchestrator.compare, metric="bleu")[0].fix


def test_compare_warns_of_scores_on_different_rows(office):
    for holdout in (0.1, 0.3):
        orchestrator.launch(office.job, {"data.holdout": holdout})
    office.finish()
    assert "not all scored on the same rows" in orchestrator.compare().notes[0]


@pytest.mark.parametrize(("budget", "finished"), [(1.0, 1), (1.7, 2), (2.3, 3)])
def test_a_budget_that_is_too_tight_for_all_trials_finishes_fewer(office, budget, finished):
    """Each costs $0.65, far more than predicted, and $0.08 until that is known."""
    office.steps_a_minute = 1
    sweep = swept(office, f"sweep.budget={budget}", "sweep.early_stop=false")
    assert sorted(each.outcome for each in sweep.runs) == ["stopped"] * (4 - finished) + ["succeeded"] * finished
    assert sweep.usd <= budget
    left = [each.id for each in sweep.runs if each.outcome == "stopped"]
    assert all("budget" in orchestrator.status(run_id).message for run_id in left)
    again = swept(office, "sweep.budget=5", "sweep.early_stop=false")
    assert {each.outcome for each in again.runs} == {"succeeded"}
    assert all(orchestrator.status(run_id).attempts[-1].resumed_from for run_id in left)

import pytest

from orchestrator.run.scores import Scored
from orchestrator.workflows.schedules import gate
from orchestrator.workflows.schedules.record import NightScore, Rules
from tests.support.world import World

RULES = Rules(name="n", job_file="job.yaml", cron="0 2 * * *", tz="UTC")


@pytest.fixture
def judged(tmp_path, monkeypatch):
    run = World(tmp_path).run

    def judge(before, after, last=None, metric="loss", rules=RULES, **differences):
        monkeypatch.setattr(gate, "scores_of", lambda run: Scored(before, after, {}))
        same = {"model": run.workload.subject, "yardstick": gate.yardstick(run)} | differences
        mark = last and NightScore(run="last", metric=metric, base_score=last[0], score=last[1], **same)
        return gate.judge(rules, run, metric, mark)

    return judge


@pytest.mark.parametrize(
    ("metric", "base", "score", "last", "passes"),
    [
        ("loss", 2, 1.9, None, True),
        ("loss", 2, 2, None, False),
        ("loss", 2, 1.019, (2, 1), True),
        ("loss", 2, 1.021, (2, 1), False),
        ("reward", 0.2, 0.5, (0.2, 0.4), True),
        ("reward", 0.2, 0.3, (0.2, 0.4), False),
        ("reward", -2, -1.01, (-2, -1), True),
    ],
)
def test_it_must_beat_the_base_and_stay_near_the_last_good_run(judged, metric, base, score, last, passes):
    assert judged({metric: base}, {metric: score}, last, metric).passes is passes


def test_on_other_rows_the_gain_over_the_base_is_what_counts(judged):
    assert judged({"loss": 3}, {"loss": 2}, (2, 1), yardstick="easier rows").passes
    assert not judged({"loss": 1.2}, {"loss": 0.9}, (2, 1), yardstick="harder rows").passes
    assert "not compared" in judged({"loss": 3}, {"loss": 2.9}, (2, 1), yardstick="other", model="other").reason


def test_a_loss_is_not_held_against_the_loss_of_another_method(judged, tmp_path):
    after_dpo = judged({"loss": 0.5}, {"loss": 0.4}, (0.693, 0.01), yardstick="pairs", is_dpo_loss=True)
    assert after_dpo.passes
    assert "not compared" in after_dpo.reason
    run = World(tmp_path / "dpo").run
    dpo = run.but(workload=run.workload.but(job=run.job.but(method="dpo")))
    assert gate.judge(RULES, dpo, "loss", after_dpo.score.but(base_score=6, score=1)).passes


def test_forgetting_the_regression_set_is_held(judged):
    verdict = judged({"loss": 2, "regression_loss": 1}, {"loss": 1, "regression_loss": 1.1})
    assert verdict[:2] == (False, "loss 1; the regression loss went from 1 to 1.1")


def test_no_score_passes_only_without_a_gate(judged):
    assert [judged({}, {}, rules=RULES.but(gate=is_on)).passes for is_on in (True, False)] == [False, True]


@pytest.mark.parametrize(
    ("metric", "higher_passes"),
    [
        *((name, False) for name in ("word_error_rate", "cross_entropy", "nll", "loss/total", "val-loss")),
        *((name, True) for name in ("reward/no_error", "error_detection_f1", "accuracy")),
    ],
)
def test_the_name_of_a_score_says_which_way_is_better(judged, metric, higher_passes):
    assert judged({metric: 0.2}, {metric: 0.4}, None, metric).passes is higher_passes

"""What scorers and tasks mean before a run and after it. The machines are simulated."""

import json
import time
from types import SimpleNamespace

import pytest

import orchestrator
from orchestrator.control import local_client
from orchestrator.job.load import load_job
from orchestrator.market.settings import settings_path
from orchestrator.planning.examine import examine
from orchestrator.results.delivery import deliver
from orchestrator.results.steps import find_step
from orchestrator.results.talking import read_prompts
from orchestrator.run.scores import is_dpo_loss
from orchestrator.store.manifests import upload_folder
from orchestrator.store.opening import open_store
from orchestrator.store.records import CheckpointRef
from orchestrator.store.run_store import EVALUATED, RunStore
from orchestrator.workflows.schedules.gate import judge
from orchestrator.workflows.schedules.record import Rules
from tests.support.command import run, run_json
from tests.support.harness import write_tasks
from tests.support.jobs import ROWS, job_with, mistakes_of, write_job, write_rows
from tests.support.team import Team
from tests.support.world import World

LARGE = "Qwen/Qwen2.5-7B-Instruct"


@pytest.fixture
def waiting(office, monkeypatch):
    """The office, whose clock moves whenever a command waits."""
    clock = SimpleNamespace(sleep=lambda _: office.pass_time(minutes=1), monotonic=time.monotonic)
    monkeypatch.setattr(local_client, "time", clock)
    settings_path().write_text(f"store: {office.folder / 'store'}")
    return office


@pytest.mark.parametrize(
    ("evaluation", "words"),
    [
        ("{tasks: gsm8kk}", "did you mean gsm8k?"),
        ("{tasks: humaneval}", "runs the code that the model writes"),
        ("{tasks: mine.yaml}", "there is no file"),
        ("{scorers: exact}", "is not a known reward"),
        ("{scorers: mine.py:missing}", "has no function missing"),
        ("{scorers: mine.py:loss}", "second score that is called loss"),
        ("{scorers: mine.py:wants_a_column}", "missing 1 required positional argument: 'label'"),
        ("{scorers: math_answer, metric: exact_match}", "is not measured"),
        ("{metric: reward}", "is not measured in SFT"),
        ("{tasks: gsm8k, metric: gsm8k}", "tasks are not run along the way"),
    ],
)
def test_a_mistake_in_the_evaluation_is_found_before_anything_is_rented(office, evaluation, words):
    (office.folder / "mine.py").write_text("def loss(completions): ...\ndef wants_a_column(completions, label): ...")
    (mistake,) = mistakes_of(orchestrator.launch, office.job, [f"evaluation={evaluation}"])
    assert mistake.key.startswith("evaluation.")
    assert words in str(mistake)


def test_scorers_need_held_out_rows(office):
    (mistake,) = mistakes_of(orchestrator.launch, office.job, ["evaluation.scorers=json", "data.holdout=0"])
    assert "no row is held out" in mistake.problem


def test_a_task_of_ones_own_is_sent_with_the_files_that_it_names_and_no_others(tmp_path):
    (write_tasks(tmp_path / "tasks") / "private.jsonl").write_text("{}")
    code = examine(load_job(write_job(tmp_path, "evaluation: {tasks: [tasks/next.yaml, arc_easy]}"))).code
    assert sorted(code.files) == [
        f"tasks/{name}" for name in ("common.yaml", "marks.py", "next.yaml", "questions.jsonl")
    ]
    assert code.tasks == ("tasks/next.yaml", "arc_easy")


@pytest.mark.parametrize(
    ("data_files", "words"),
    [
        ("{test: questoins.jsonl}", "names questoins.jsonl, which is not in"),
        ("[questions.jsonl, 'more/*.jsonl']", "names more/*.jsonl, which is not in"),
        ("FOLDER/questions.jsonl", "which a rented machine does not have"),
        ("{test: [questions.jsonl", "is not YAML"),
    ],
)
def test_a_task_whose_data_would_not_reach_the_machine_is_refused(tmp_path, data_files, words):
    folder = write_tasks(tmp_path / "tasks")
    (folder / "common.yaml").write_text(
        f"dataset_path: json\ndataset_kwargs:\n  data_files: {data_files}".replace("FOLDER", str(folder))
    )
    (mistake,) = mistakes_of(examine, load_job(write_job(tmp_path, "evaluation: {tasks: tasks/next.yaml}")))
    assert words in str(mistake)


def test_the_plan_has_the_time_and_the_ledger_the_memory_of_answers_and_tasks(tmp_path):
    text = "tuning: qlora\ntrain: {steps: 10}\nresources: {gpus: L4, gpu_count: 1, market: on_demand}"
    job = write_job(tmp_path, text, LARGE)
    asked = ["samples=0", "samples=3", "tasks=arc_easy", "tasks=mmlu"]
    seconds = [orchestrator.plan(job, [f"evaluation.{key}"]).candidates[0].evaluating_s for key in asked]
    assert seconds == sorted(set(seconds))
    assert seconds[3] > 20 * seconds[2], "it is a group of 57 tasks"
    once, often = (["evaluation.scorers=json", f"evaluation.every={steps}"] for steps in (10, 1))
    scored = [orchestrator.plan(job, keys).candidates[0].evaluating_s for keys in (once, often)]
    assert scored[1] == pytest.approx(scored[0] * 11 / 2)

    plain = orchestrator.ledger(job)
    assert plain.required_gib == orchestrator.ledger(job, ["evaluation.samples=0"]).required_gib
    long = orchestrator.ledger(job, ["evaluation.scorers=json", "evaluation.max_answer_tokens=30000"])
    # 28 layers, with keys and values of 512 in two bytes each.
    assert (long.peak_phase, long.terms_gib["generation_cache"]) == ("answers", pytest.approx(1.6, abs=0.05))
    assert orchestrator.ledger(job, ["evaluation.tasks=gsm8k"]).peak_phase == "tasks"


@pytest.mark.parametrize("metric", ["exact_match", "gsm8k"])
def test_a_sweep_ranks_by_a_scorer_or_a_task(office, metric):
    office.loss_of = office.score_of = lambda job: job.lora.rank / 100
    settings = ["evaluation={scorers: exact_match, tasks: gsm8k}", f"sweep.metric={metric}", "sweep.early_stop=no"]
    sweep = orchestrator.sweep(office.job, settings, grid={"lora.rank": [8, 32]})
    office.finish()
    assert [row.score for row in orchestrator.sweep_status(sweep.id).runs] == [0.32, 0.08]


def test_compare_never_ranks_a_dpo_loss_against_an_sft_loss(office):
    office.loss_of = lambda job: 0.3 if job.method == "dpo" else 1.5
    pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "no"} for row in ROWS]
    write_rows(office.folder / "pairs.jsonl", pairs)
    sft, dpo = (
        orchestrator.launch(office.job, [f"data.train={file}", "evaluation.scorers=json"]).id
        for file in ("rows.jsonl", "pairs.jsonl")
    )
    office.finish()
    for first, second in ((sft, dpo), (dpo, sft)):
        compared = orchestrator.compare([first, second], metric="loss")
        assert [(row.id, row.rank) for row in compared.runs] == [(first, 1), (second, None)]
        assert f"leaves out {second}" in compared.notes[-1]
    assert [row.rank for row in orchestrator.compare([sft, dpo], metric="json").runs] == [1, 2]
    assert [is_dpo_loss(office.database.get(dpo), f"source/a/{name}") for name in ("loss", "json")] == [True, False]


def test_eval_rents_only_after_asking_and_leaves_its_scores_with_the_run(waiting):
    trained = orchestrator.launch(waiting.job, ["tuning=full"])
    waiting.finish()
    asked = ("eval", "support", "--task", "gsm8k", "--scorer", "exact_match", "--rent")
    assert "pass --yes" in run(*asked, expect=2).output
    assert len(waiting.launched) == 1

    scorecard = run_json(*asked, "--yes")
    assert {name: (pair["base"], pair["tuned"]) for name, pair in scorecard["scores"].items()} == {
        "loss": (2, 1),
        "gsm8k": (0, 0.5),
        "exact_match": (0, 0.5),
    }
    evaluation = orchestrator.status(scorecard["measured_by"])
    assert (evaluation.evaluates, evaluation.total_steps, evaluation.usd > 0) == (trained.id, 0, True)
    store = open_store(evaluation.store)
    assert store.get(f"{EVALUATED}files/adapter_model.safetensors") == trained.id.encode()
    assert RunStore(store).task().harness_tasks == ("gsm8k",)
    assert orchestrator.status("support").scores_after["gsm8k"] == 0.5
    assert [row.id for row in orchestrator.compare(metric="gsm8k").runs] == [trained.id]
    assert evaluation.id in run("report").stdout
    for command in (("try", evaluation.id, "hello"), ("export", "gguf", evaluation.id), ("serve", evaluation.id)):
        assert f"name run {trained.id}" in run(*command, expect=2).output
    assert not any(words in event.text for event in evaluation.events for words in ("training", "step 0"))
    waiting.finish()
    assert waiting.machines == {}


def test_eval_rents_through_a_remote_controller_too(waiting, monkeypatch):
    team = Team(waiting, monkeypatch)
    team.serve()
    team.be("ann")
    trained = orchestrator.launch(waiting.job, ["checkpoint.store=null"], remote=True)
    orchestrator.wait(trained.id)
    scorecard = orchestrator.evaluate(trained.id, scorers=["json"], rent=True)
    assert orchestrator.status(scorecard.measured_by).controller == "remote"
    assert orchestrator.status(trained.id).scores["json"].tuned == 0.5


def test_a_nightly_gate_can_go_by_a_scorer(office):
    office.loss_of = lambda job: 3.0
    started = orchestrator.launch(office.job, ["evaluation.scorers=json"])
    office.finish()
    finished = office.database.get(started.id)
    rules = Rules(name="nightly", job_file=str(office.job), cron="0 2 * * *", tz="UTC")
    assert [judge(rules, finished, metric, None).passes for metric in ("loss", "json")] == [False, True]


def test_eval_and_try_refuse_what_they_cannot_do(waiting):
    orchestrator.launch(waiting.job)
    assert "has not succeeded" in run("eval", "support", expect=2).output
    assert "has not succeeded" in run("try", "support", "hello", expect=2).output
    waiting.finish()
    assert "belongs to the training" in run("eval", "support", "--set", "train.seed=1", expect=2).output
    (waiting.folder / "mine.py").write_text("def broken(completions): return 1 / 0")
    broken = ("--scorer", f"{waiting.folder / 'mine.py'}:broken", "--rent", "--yes")
    assert "division by zero" in run("eval", "support", *broken, expect=2).output
    assert "there is no prompt" in run("try", "support", expect=2).output
    assert "is empty" in run("try", "support", " ", expect=2).output
    assert "no file matches" in run("try", "support", "--file", "none.jsonl", expect=2).output
    assert "no step is known to be its best" in run("fetch", "support", "--best", expect=2).output
    assert "choose --step 100" in run("fetch", "support", "--step", 7, expect=2).output
    assert len(waiting.launched) == 1


def test_a_file_of_prompts_needs_no_answers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = job_with(data={"train": "rows.jsonl", "columns": {"prompt": "ticket", "completion": "team"}})
    for rows in ([{"ticket": "Late!", "team": "shipping"}], [{"ticket": "Late!"}], [{"question": "Late!"}]):
        write_rows(tmp_path / "new.jsonl", rows)
        assert [row["prompt"] for row in read_prompts(job, "new.jsonl", None)] == ["Late!"]
    write_rows(tmp_path / "new.jsonl", [{"colour": "blue"}])
    assert mistakes_of(read_prompts, job, "new.jsonl", None)[0].line == 1


def test_an_unfinished_run_gives_its_best_step_from_its_newest_checkpoint(tmp_path):
    world = World(tmp_path)
    saved = tmp_path / "saved"
    (saved / "best").mkdir(parents=True)
    for step, best in ((10, 5), (20, 15)):
        (saved / "adapter_model.safetensors").write_text(f"step {step}")
        (saved / "best" / "adapter_model.safetensors").write_text(f"step {best}")
        (saved / "progress.json").write_text(json.dumps({"best": {"step": best}}))
        upload_folder(world.store.store, CheckpointRef(attempt=1, step=step).prefix, saved, step, "job")
    for asked, step in ((None, 15), (5, 5), (10, 10)):
        chosen = find_step(world.run, world.store.store, asked)
        assert deliver(world.run, world.store.store, tmp_path / "to", chosen) == step
        assert (tmp_path / "to" / "adapter_model.safetensors").read_text() == f"step {step}"
        assert len(list((tmp_path / "to").iterdir())) == 2

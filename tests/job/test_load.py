import codecs
from contextlib import suppress
from datetime import UTC, datetime, time, timedelta

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from orchestrator.base.errors import BadInput
from orchestrator.job.load import load_job
from orchestrator.job.spec import Job, job_keys
from orchestrator.job.times import Interval
from tests.support.jobs import mistakes_of, write_job


@pytest.mark.parametrize(
    ("text", "key", "value"),
    [
        ("train: {learning_rate: 5e-6}", "train.learning_rate", 5e-6),
        ("train: {learning_rate: '5E-6'}", "train.learning_rate", 5e-6),
        ("train: {steps: 1e3}", "train.steps", 1000),
        ("train:\n  steps: 1,000", "train.steps", 1000),
        ("train: {steps: 010}", "train.steps", 10),
        ("train: {activation_checkpointing: no}", "train.activation_checkpointing", False),
        ("train: {activation_checkpointing: Off}", "train.activation_checkpointing", False),
        ("name: no", "name", "no"),
        ("name: 007", "name", "007"),
        ("name: \u201cquoted\u201d", "name", "quoted"),
        ("tags: {at: 12:00:00, v: 1.10, 5: true}", "tags", {"at": "12:00:00", "v": "1.10", "5": "true"}),
        ("limits: {deadline: 12:00:00}", "limits.deadline", timedelta(hours=12)),
        ("limits: {deadline: 1h30m}", "limits.deadline", timedelta(minutes=90)),
        ("limits: {deadline: 2 Days}", "limits.deadline", timedelta(days=2)),
        ("limits: {deadline: 2027-01-15 07:30 +01:00}", "limits.deadline", datetime(2027, 1, 15, 6, 30, tzinfo=UTC)),
        ("limits: {deadline: 2027-01-15 07:30 utc}", "limits.deadline", datetime(2027, 1, 15, 7, 30, tzinfo=UTC)),
        ("limits: {deadline: 2027-01-15T07:30}", "limits.deadline", datetime(2027, 1, 15, 7, 30).astimezone()),
        ("limits: {budget: $5}", "limits.budget", 5),
        ("limits:\n  budget: $1,200.50", "limits.budget", 1200.5),
        ("limits: {budget: 5 USD}", "limits.budget", 5),
        ("limits: {max_hourly: $2/h}", "limits.max_hourly", 2),
        ("limits:\n  budget:", "limits.budget", None),
        ("checkpoint: {every: 50 steps}", "checkpoint.every", Interval(steps=50)),
        ("checkpoint: {every: 10m}", "checkpoint.every", Interval(seconds=600)),
        ("lora: {dropout: 5%}", "lora.dropout", 0.05),
        ("resources: {gpus: [4090, rtx-4090, RTX 4090]}", "resources.gpus", ("RTX4090",) * 3),
        ("resources: {gpus: [a100, A100 80gb, nvidia t4]}", "resources.gpus", ("A100", "A100-80GB", "T4")),
        ("resources:\n  gpus: t4, l40s", "resources.gpus", ("T4", "L40S")),
        ("resources: {gpus: any}", "resources.gpus", ()),
        ("resources: {providers: [AWS, RunPod, Machine_Dev]}", "resources.providers", ("aws", "runpod", "machine.dev")),
        ("resources: {market: On-Demand}", "resources.market", "on_demand"),
        ("resources: {ram: 32 GB}", "resources.ram", 32),
        ("tuning: QLoRA", "tuning", "qlora"),
        ("train:\n\u00a0\u00a0steps: 3", "train.steps", 3),
        ("tags: &t {a: b}\nenv: {<<: *t, c: d}", "env", {"a": "b", "c": "d"}),
        ("train: {args: {a: 1e-2, b: no, c: true, d: '3'}}", "train.args", {"a": 0.01, "b": "no", "c": True, "d": "3"}),
    ],
)
def test_a_value_means_what_its_field_needs(tmp_path, text, key, value):
    job = load_job(write_job(tmp_path, text)).job
    assert job.get(key) == value
    assert Job.model_validate_json(job.model_dump_json()) == job


@pytest.mark.parametrize(
    ("text", "line", "said"),
    [
        ("limits: {deadline: 90}", 3, "ambiguous"),
        ("limits: {deadline: 1:30}", 3, "1h30m or 1m30s"),
        ("limits: {deadline: 2027-01-15}", 3, "no time of day"),
        ("limits: {deadline: 25:00}", 3, "not a time"),
        ("limits: {deadline: 2027-02-30 07:30}", 3, "not a time"),
        ("checkpoint: {every: 50}", 3, "50 steps"),
        ("train:\n  learning_rate: 0,001", 4, "0.001"),
        ("train:\n  learning_rate: .nan", 4, "not a number"),
        ("train:\n  steps: 1.000", 4, "ambiguous"),
        ("train:\n  steps: 5\n  steps: 6", 5, "first set on line 4"),
        ("train:\n  stpes: 5", 4, "did you mean steps?"),
        ("learning_rate: 1e-4", 3, "train.learning_rate"),
        ("train:\n  max_seq_length: 5", 4, "train.max_length"),
        ("train.steps: 5", 3, "as a section"),
        ("train: 5", 3, "is a section"),
        ("resources:\n  gpus:\n    - T4\n    - H1000", 6, "did you mean H100?"),
        ("resources: {providers: [runpd]}", 3, "did you mean runpod?"),
        ("limits: {budget: \u20ac5}", 3, "US dollars"),
        ("limits: {budget: 0}", 3, "above 0"),
        ("train: {steps: 5, epochs: 1}", 3, "keep one"),
        ("train: {batch_size: 6, micro_batch: 4}", 3, "does not divide"),
        ("train:\n  args:\n    max_steps: 4", 5, "train.steps"),
        ("train: {args: {save_only_model: true}}", 3, "resuming"),
        ("env: {WANDB_API_KEY: abc}", 3, "secrets: [WANDB_API_KEY]"),
        ("image: 'x; reboot'", 3, "not the name of an image"),
        ("resources: {regions: ['us-east-1/gpu=l40s']}", 3, "not the code of a region"),
        ("checkpoint: {store: 'hf://acme/runs'}", 3, "hf://buckets/NAMESPACE/NAME"),
        ("checkpoint: {store: 's3://bucket/$(id)'}", 3, "not the address of a store"),
        ("version: 2", 3, "upgrade"),
        ("train:\n\tsteps: 5", 4, "not tabs"),
        ("tags: {a: b\nname: x", 3, "close the bracket"),
        ("name: !!python/object/apply:os.system [ls]", 3, "not supported"),
        ("---\nname: x", 3, "second YAML document"),
        ("name: *missing", 3, "quotes"),
    ],
)
def test_a_mistake_comes_with_its_line_and_a_fix(tmp_path, text, line, said):
    path = write_job(tmp_path, text)
    (mistake,) = mistakes_of(load_job, path)
    assert (mistake.file, mistake.line) == (str(path), line)
    assert said in str(mistake)


def test_all_mistakes_are_reported_at_once(tmp_path):
    path = tmp_path / "job.yaml"
    path.write_text(
        "name: a\nname: b\ndata: {train: gone.jsonl}\ntuning: dora\ntrain:\n  steps: 1\n  epochs: 1\n  lr: 1\n"
    )
    found = [(mistake.line, mistake.key) for mistake in mistakes_of(load_job, path)]
    assert found == [(1, "model"), (2, "name"), (3, "data.train"), (4, "tuning"), (7, "train.epochs"), (8, "train.lr")]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    ],
)
def test_how_a_file_was_saved_makes_no_difference(tmp_path, save):
    path = write_job(tmp_path, "name: caf\u00e9\ntrain:\n  steps: 3\n")
    clean = load_job(path).job
    path.write_bytes(save(path.read_text("utf-8")))
    assert load_job(path).job == clean


def test_a_file_over_one_mebibyte_is_refused(tmp_path):
    (mistake,) = mistakes_of(load_job, write_job(tmp_path, "#" * 2**20))
    assert "1 MiB" in mistake.problem


@pytest.mark.parametrize(
    "text",
    [
        "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 15)),
        f"a: &a {'x' * 100_000}\nb: [{', '.join(['*a'] * 50)}]",
        "a: " + "[" * 100_000,
        "a: &a [*a]",
    ],
    ids=["bomb", "long text", "deep", "cycle"],
)
def test_a_file_that_would_expand_without_bound_is_refused(tmp_path, text):
    assert mistakes_of(load_job, write_job(tmp_path, text))[-1].line >= 3


def test_a_secret_typed_in_place_of_its_name_is_not_repeated(tmp_path):
    (mistake,) = mistakes_of(load_job, write_job(tmp_path, "secrets: [HF_TOKEN=hunter2hunter2]"))
    assert "hunter2" not in str(mistake)


def test_set_overrides_any_key(tmp_path):
    path = write_job(tmp_path, "train: {epochs: 3}\nlimits: {budget: 5}")
    settings = ["train.steps=10", "resources.gpus=[t4, 4090]", "tags.note=a: b # c", "limits.budget=null"]
    job = load_job(path, settings).job
    assert (job.train.steps, job.train.epochs, job.limits.budget) == (10, None, None)
    assert (job.resources.gpus, job.tags) == (("T4", "RTX4090"), {"note": "a: b # c"})
    assert load_job(path, {"train.steps": 4, "resources.gpus": ["l4"]}).job.resources.gpus == ("L4",)


@pytest.mark.parametrize(
    "setting",
    ["train.steps", "train.steps=many", "trian.steps=1", "resources.gpus=[T4", "=1", "tags.\udcff=1", "tags.a=\udcff"],
)
def test_a_mistake_in_set_is_blamed_on_set(tmp_path, setting):
    (mistake,) = mistakes_of(load_job, write_job(tmp_path, "train: {steps: 3}"), [setting])
    assert mistake.file == "--set"


def test_paths_are_relative_to_the_file_even_in_a_folder_with_brackets(tmp_path):
    path = write_job(tmp_path / "run [1]")
    assert load_job(path, ["data.train=.\\*.jsonl"]).job.name == "run [1]"
    assert "did you mean rows.jsonl?" in str(mistakes_of(load_job, path, ["data.train=row.jsonl"])[0])


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=300)
@given(
    st.sampled_from(sorted(job_keys())),
    st.text("0123456789$%.,:-e []{}'\"*&!#\\\nahms\u00b2\x00", max_size=8)
    | st.sampled_from(["[[]]", "{a: [b]}", "[~]", "{a: ~}"]),
)
def test_no_value_gives_a_traceback(tmp_path, key, value):
    section, _, name = key.rpartition(".")
    path = tmp_path / "job.yaml"
    path.write_text(f"{section}:\n  {name}: {value}\n" if section else f"{name}: {value}\n", "utf-8")
    assert all(mistake.fix for mistake in mistakes_of(load_job, path, ["model=null", "command=null"]))
    with suppress(BadInput):
        job = load_job(write_job(tmp_path), [f"{key}={value}"]).job
        assert Job.model_validate_json(job.model_dump_json()) == job


@pytest.mark.parametrize(
    ("text", "clock"), [("07:30", time(7, 30)), ("6 PM", time(18)), ("12:15am", time(0, 15)), ("at 7:30", time(7, 30))]
)
def test_a_deadline_that_is_a_time_of_day_means_the_next_one(tmp_path, text, clock):
    before = datetime.now(UTC)
    deadline = load_job(write_job(tmp_path, f"limits:\n  deadline: {text}")).job.limits.deadline
    assert (deadline.astimezone().time(), before < deadline < before + timedelta(hours=26)) == (clock, True)

import runpy
from importlib import import_module
from pathlib import Path

import pytest

import orchestrator
from orchestrator.planning.checks import libraries

OLD = """\
import transformers as hf
from transformers import AutoModelForCausalLM, TrainingArguments as Arguments
from trl import DataCollatorForCompletionOnlyLM, DPOConfig, SFTConfig, SFTTrainer

class Mine(hf.Trainer): ...

shared = {"max_prompt_length": 9, 'evaluation_strategy': "steps"}
model = AutoModelForCausalLM.from_pretrained("café", torch_dtype="auto", load_in_4bit=True)
config = SFTConfig(
    "é", max_seq_length=512,  # tokens
    warmup_ratio=0.03,
    overwrite_output_dir=True,
    group_by_length=True,
    resume_from_checkpoint=True,
)
DPOConfig(**shared), Arguments(warmup_ratio=ratio, evaluation_strategy="no", eval_strategy="no")
other(max_seq_length=1, tokenizer=tokenizer)
Mine(model, tokenizer=tokenizer)
SFTTrainer(model, args=config, max_seq_length=512).train()
"""
MENDED = [
    (7, "evaluation_strategy"),
    (8, "torch_dtype"),
    (10, "max_seq_length"),
    (11, "warmup_ratio"),
    (12, "overwrite_output_dir"),
    (13, "group_by_length"),
    (18, "tokenizer"),
]
LEFT = [
    (3, "DataCollatorForCompletionOnlyLM"),
    (7, "max_prompt_length"),
    (8, "load_in_4bit"),
    (14, "resume_from_checkpoint"),
    (16, "evaluation_strategy"),
    (16, "warmup_ratio"),
    (19, "max_seq_length"),
]


def places(findings):
    return [(finding.line, finding.key) for finding in findings]


def test_every_old_argument_is_listed_in_one_pass_and_nothing_is_run(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(OLD + "open('ran', 'w')", "utf-8")
    checked = orchestrator.check(script)
    assert (places(checked.findings), checked.fixable) == (sorted(MENDED + LEFT), len(MENDED))
    assert checked.findings[-1].fix == "give it to SFTConfig, as max_length"


@pytest.mark.parametrize(("encoding", "ending"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_fix_rewrites_the_safe_ones_and_nothing_else(tmp_path, encoding, ending):
    script = tmp_path / "train.py"
    script.write_text(OLD, encoding, newline=ending)
    script.chmod(0o755)
    checked = orchestrator.check(script, fix=True)
    assert (places(checked.fixed), [finding.key for finding in checked.findings]) == (MENDED, [key for _, key in LEFT])
    expected = OLD
    for old, new in {
        "'evaluation_strategy'": "'eval_strategy'",
        "torch_dtype": "dtype",
        '"é", max_seq_length': '"é", max_length',
        "warmup_ratio=0.03": "warmup_steps=0.03",
        "    overwrite_output_dir=True,\n": "",
        "group_by_length=True": 'train_sampling_strategy="group_by_length"',
        "Mine(model, tokenizer": "Mine(model, processing_class",
    }.items():
        expected = expected.replace(old, new)
    assert (script.read_bytes(), script.stat().st_mode & 0o777) == (
        expected.replace("\n", ending).encode(encoding),
        0o755,
    )


def test_a_resume_that_reaches_train_is_no_finding_and_broken_python_is_named(tmp_path):
    start = "from trl import *\nconfig = SFTConfig(resume_from_checkpoint=path)\n"
    for end, lines in (
        ("t.train(resume_from_checkpoint=config.resume_from_checkpoint)", []),
        ("t.train()", [2]),
        ("(", [3]),
    ):
        (tmp_path / "train.py").write_text(start + end)
        assert [finding.line for finding in orchestrator.check(tmp_path / "train.py").findings] == lines


def test_a_jobs_own_script_is_read_too(tmp_path):
    (tmp_path / "train.py").write_text(OLD, "utf-8")
    (tmp_path / "job.yaml").write_text("command: python ./train.py && python gone.py")
    findings = orchestrator.check(tmp_path / "job.yaml").findings
    assert (len(findings), "gone.py is not among" in findings[-1].message) == (len(MENDED + LEFT) + 1, True)


@pytest.mark.slow
def test_the_table_is_that_of_the_installed_libraries():
    installed = runpy.run_path(str(Path(__file__).parents[3] / "training" / "library_table.py"))["table"]()
    assert installed == libraries.library_table(), "run make constraints"
    taken = {name: libraries.arguments_of(name) for name in (*installed["configs"], *installed["trainers"])}
    everywhere = {argument for arguments in taken.values() for argument in arguments}
    assert set(libraries.RENAMED.values()) <= everywhere
    old = {*libraries.RENAMED, *libraries.RESHAPED, *libraries.HARMLESS}
    still_taken = {"gradient_checkpointing", "gradient_checkpointing_kwargs"}
    assert old & {*taken["SFTConfig"], *taken["DPOConfig"], *taken["Trainer"]} == still_taken
    for name in libraries.GONE:
        assert not any(hasattr(import_module(module), name) for module in ("transformers", "trl", "trl.trainer.utils"))


def test_a_dictionary_that_is_used_elsewhere_is_reported_and_left_alone(tmp_path):
    text = """\
from transformers import AdamW, TrainingArguments
kw = {"no_cuda": True, "mine": 1}
kw["evaluation_strategy"] = kw.pop("mine")
args = TrainingArguments(**kw)
args.warmup_ratio = 0.1
def compute_loss(self, model, inputs, return_outputs=False): ...
"""
    script = tmp_path / "train.py"
    script.write_text(text)
    assert [finding.line for finding in orchestrator.check(script, fix=True).findings] == [1, 2, 3, 5, 6]
    assert script.read_text() == text

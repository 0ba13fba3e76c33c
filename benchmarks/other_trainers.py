"""How many of Axolotl's and LLaMA-Factory's own text SFT and DPO examples `init --from` makes a valid job of.

    python benchmarks/other_trainers.py AXOLOTL_CHECKOUT LLAMA_FACTORY_CHECKOUT

Which examples count is decided from their keys, without the converter. A job is valid if it loads, its `train.args` are
TRL's, no path in it is a guess, all of its data that the checkout holds can be read, and its settings pass the checks
for its model, if we ship that model's config. Nothing is downloaded.
"""

import argparse
import contextlib
import json
import os
import re
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

import orchestrator
from orchestrator.base.errors import BadInput
from orchestrator.data.dataset import dataset_cache_key, load_dataset
from orchestrator.data.sets import NotDownloaded
from orchestrator.job.load import load_job
from orchestrator.model.lookup import find_model
from orchestrator.planning.checks.job import check_job
from orchestrator.planning.checks.libraries import arguments_of
from orchestrator.planning.examine import examine, with_method

TARGET = 0.9
ANOTHER_WAY = (
    r"use_galore|use_apollo|use_adam_mini|use_badam|lisa_n_layers|pissa_init|peft|loraplus_lr_ratio|learning_rate"
)
"""The keys that are left where an example is about an optimizer or an adapter's first weights that we don't have."""


def is_text_sft_or_dpo(config: Any, checkout: Path) -> bool:
    if not isinstance(config, dict):
        return False
    if "base_model" in config:
        is_other = config.get("processor_type") or config.get("reward_model") or config.get("process_reward_model")
        return bool(config.get("datasets")) and config.get("rl") in (None, "dpo") and not is_other
    if "train_dataset" in config:
        return "multimodal" not in config["train_dataset"]
    if not (config.get("do_train") and config.get("stage") in ("sft", "dpo")):
        return False
    described = json.loads((checkout / "data" / "dataset_info.json").read_text("utf-8"))
    columns = [described.get(name.strip(), {}).get("columns", {}) for name in config["dataset"].split(",")]
    return not any(named.keys() & {"images", "videos", "audios"} for named in columns)


def errors_with_the_model(job_file: Path, method: str) -> list[str]:
    """Check a job's settings against its model. Its data is replaced by one that is not at hand."""
    settings = ["data.train=hf://datasets/not/downloaded", "data.eval=null", "train.steps=10", f"method={method}"]
    try:
        checked = check_job(examine(load_job(job_file, settings), needs_data=False))
    except BadInput as bad:
        return [mistake.problem for mistake in bad.mistakes]
    return [finding.message for finding in checked.errors]


def judge(example: Path, job_file: Path, kinds: dict[str, str | None]) -> tuple[str, list[str]]:
    """Return why the example gives no valid job, or else "" and what there is to say of the job."""
    try:
        converted = orchestrator.init_from(example, job_file, force=True)
    except BadInput as refusal:
        return f"refused: {refusal.mistakes[0].key}: {refusal.mistakes[0].problem}", []
    if any("guesses" in setting.reason for setting in converted.not_carried):
        return "the paths of its data are guesses", []
    try:
        source = load_job(job_file)
        key = dataset_cache_key(source)
        if key not in kinds:
            kinds[key] = None
            with contextlib.suppress(NotDownloaded):
                kinds[key] = load_dataset(source).kind
        job = with_method(source, kinds[key]).job
    except BadInput as bad:
        kinds.clear()
        return f"not valid: {bad.mistakes[0].problem}", []
    unknown = job.train.args.keys() - arguments_of(f"{job.method.upper()}Config").keys()
    if unknown:
        return f"not valid: TRL does not take {sorted(unknown)}", []
    try:
        find_model(source)
    except BadInput:
        is_model_known = False
    else:
        is_model_known = True
        errors = errors_with_the_model(job_file, job.method)
        if errors:
            return f"not valid: {errors[0]}", []
    remarks = {
        "were checked against their model's config": is_model_known,
        "had their data read": kinds[key],
        "leave the optimizer or the adapter's start that they are about": any(
            re.fullmatch(ANOTHER_WAY, setting.key) for setting in converted.not_carried
        ),
        "name a model that is stored in GPTQ, AWQ, AQLM or NVFP4": re.search(
            "(?i)gptq|awq|aqlm|nvfp4", job.model or ""
        ),
    }
    return "", [remark for remark, holds in remarks.items() if holds]


def measure(checkout: Path, scratch: Path) -> tuple[int, int]:
    """Print what became of a checkout's examples. Returns how many were valid, and of how many."""
    examples = sorted(path for path in (checkout / "examples").rglob("*") if path.suffix in {".yaml", ".yml"})
    counted = [path for path in examples if is_text_sft_or_dpo(YAML(typ="safe").load(path), checkout)]
    failures = defaultdict(list)
    remarks: dict[str, int] = defaultdict(int)
    kinds: dict[str, str | None] = {}
    with contextlib.chdir(checkout):
        for example in counted:
            failure, found = judge(example, scratch / "job.yaml", kinds)
            if failure:
                failures[failure].append(example.relative_to(checkout / "examples").as_posix())
            for remark in found:
                remarks[remark] += 1
    valid = len(counted) - sum(map(len, failures.values()))
    print(f"{checkout.name}: {valid} of {len(counted)} ({valid / len(counted):.1%}), among {len(examples)} YAML files")
    for remark, count in remarks.items():
        print(f"  {count:3} of them {remark}")
    for failure, names in sorted(failures.items(), key=lambda item: -len(item[1])):
        print(f"  {len(names):3} {failure} ({names[0]})")
    return valid, len(counted)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", nargs="+", type=Path)
    checkouts = parser.parse_args().checkouts
    os.environ["ORCHESTRATE_OFFLINE"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        counts = [measure(checkout.resolve(), Path(scratch)) for checkout in checkouts]
    valid, total = map(sum, zip(*counts, strict=True))
    print(f"Together: {valid} of {total} ({valid / total:.1%}). The target is {TARGET:.0%}.")


if __name__ == "__main__":
    main()

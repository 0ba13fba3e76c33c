"""Checks the trainer on this computer's NVIDIA GPU, with no network, and writes a report: make test-gpu

The models have real shapes and random weights. Those that the card can't hold are left out. They take 25 GB of disk.
"""

import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from orchestrator.catalog.offer import CPU
from orchestrator_providers.local.this_machine import local_offer
from tests.gpu import checks

SIDE_BY_SIDE = [
    ("A launch through a kill", checks.launch_through_a_kill),
    ("Running out of memory", checks.repair_of_out_of_memory),
    ("SFT resumes", checks.resumes, "sft"),
    ("DPO resumes", checks.resumes, "dpo"),
    ("GRPO resumes", checks.resumes, "grpo"),
    ("A mixture of experts resumes", checks.resumes, "sft", ("lora", "full"), checks.EXPERTS),
    ("A family that is padded resumes", checks.resumes, "sft", ("lora",), checks.PADDED),
    *(("Published classes resume", checks.families_resume, list(checks.FAMILIES)[part::4]) for part in range(4)),
    ("Gradients", checks.gradients),
]
"""These take little of the GPU, and no time is measured in them."""
ALONE = [("The ledger and the speed model", checks.peaks_and_steps), ("Tokens a second", checks.speed)]
PACKAGES = ("torch", "transformers", "trl", "peft", "bitsandbytes")


class Result(NamedTuple):
    title: str
    passed: bool
    lines: list
    seconds: float


def run_check(log, folder, title, check, *arguments):
    """Run one check, with all that the libraries print going to the log."""
    began = time.monotonic()
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    folder.mkdir(exist_ok=True)
    lines = []
    try:
        for line in check(folder, *arguments):
            lines.append(line)
    except Exception:
        lines += ["", "```", traceback.format_exc(limit=-3), "```"]
        return Result(title, False, lines, time.monotonic() - began)
    return Result(title, True, lines, time.monotonic() - began)


def run_checks(report, header, side_by_side, alone, processes):
    """Run each check in a process of its own, and rewrite the report as each ends. Returns whether all have passed."""
    report.parent.mkdir(parents=True, exist_ok=True)
    log = report.with_suffix(".log")
    log.unlink(missing_ok=True)
    text, passed = [header], True
    with tempfile.TemporaryDirectory() as scratch:
        for listed, workers in ((side_by_side, processes), (alone, 1)):
            with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
                # Those that run alone share their models.
                folders = [Path(scratch, str(number) if workers > 1 else "alone") for number in range(len(listed))]
                futures = [pool.submit(run_check, log, folders[number], *check) for number, check in enumerate(listed)]
                for future in futures:
                    result = future.result()
                    verdict = f"{result.title}: {'ok' if result.passed else 'FAILED'}, in {result.seconds:.0f} s"
                    print(verdict, flush=True)
                    passed &= result.passed
                    text += ["", f"## {verdict}", "", *result.lines]
                    report.write_text("\n".join(text) + "\n")
    return passed


def main(report="out/gpu-report.md"):
    offer = local_offer()
    if offer.gpu == CPU:
        return "No NVIDIA GPU was found, so nothing was checked. nvidia-smi must list one."
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", ORCHESTRATE_OFFLINE="1", OMP_NUM_THREADS="2")
    os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in PACKAGES)
    header = f"# {offer.gpu_variant}, {offer.vram_gib:.1f} GiB\n\n{versions}"
    processes = max(min(offer.vcpus // 2, int(offer.vram_gib // 4)), 2)
    passed = run_checks(Path(report), header, SIDE_BY_SIDE, ALONE, processes)
    print(f"The report is in {report}.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

"""Job files, and what is made from them."""

import json

import pytest

from orchestrator.base.errors import BadInput
from orchestrator.catalog.gpus import gpu_table
from orchestrator.catalog.offer import Offer
from orchestrator.job.spec import Job
from orchestrator.model.lookup import Model, known_shape
from orchestrator.planning.placement.workload import Workload

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS = [{"prompt": f"what follows {n} {'then ' * (n % 3)}?", "completion": f"it is {n + 1}"} for n in range(27)]
NO_TENSORS = (2).to_bytes(8, "little") + b"{}"
"""The shortest safetensors file."""


def write_rows(path, rows=ROWS):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_job(folder, text="", model=SMALL_MODEL, rows=ROWS):
    """The model and the data take two lines, so `text` starts on line 3."""
    folder.mkdir(parents=True, exist_ok=True)
    write_rows(folder / "rows.jsonl", rows)
    path = folder / "job.yaml"
    path.write_text(f"model: {model}\ndata: {{train: rows.jsonl}}\n{text}", "utf-8")
    return path


def mistakes_of(function, *arguments, **options):
    with pytest.raises(BadInput) as raised:
        function(*arguments, **options)
    return raised.value.mistakes


def shape_of(hub_id):
    return known_shape(hub_id)


def job_with(**keys):
    return Job.model_validate({"name": "test", "method": "sft", **keys})


def workload_of(hub_id=SMALL_MODEL, steps=100, **keys):
    return Workload(
        job=job_with(**keys),
        model=Model(name=hub_id, source="bundled", shape=shape_of(hub_id)),
        train_rows=1000,
        eval_rows=0,
        data_fingerprint="rows",
        tokens_per_example=500,
        total_steps=steps,
    )


def offer_of(variant="T4", usd_per_hour=1.0, **terms):
    defaults = {"provider": "cloud", "instance": variant, "gpu_count": 1, "region": "north", "market": "spot"}
    return Offer.of(gpu_table()[variant], **defaults | terms, usd_per_hour=usd_per_hour, price_source="live")


def write_script(folder, script, **keys):
    (folder / "train.py").write_text(script)
    job = {"command": "python train.py", "resources": {"providers": "local"}, "output": {"dir": "out"}, **keys}
    (folder / "job.yaml").write_text(json.dumps(job))
    return folder / "job.yaml"

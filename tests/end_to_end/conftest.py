import pytest
from filelock import FileLock

from tests.support.jobs import write_job
from tests.support.processes import end_processes_of, orchestrate

# 24 training rows make six steps an epoch. Dropout, accumulation and evaluations make a resume harder.
JOB = """\
name: tiny
lora: {rank: 4, dropout: 0.1}
train:
  {steps: 15, batch_size: 4, micro_batch: 2, max_length: 32, learning_rate: 1e-2, args: {eval_strategy: epoch}}
checkpoint: {every: 4 steps}
output: {dir: out}
"""


@pytest.fixture
def job(tmp_path, tiny_model):
    return write_job(tmp_path, JOB, model=tiny_model)


@pytest.fixture(scope="session")
def uninterrupted(tmp_path_factory, tiny_model, worker_id):
    """The adapter of a run that nothing happened to. All test workers share one.

    Its trainer starts cold, so each comparison with it also shows that a forked trainer does the same.
    """
    base = tmp_path_factory.getbasetemp()
    folder = (base if worker_id == "master" else base.parent) / "uninterrupted"
    adapter = folder / "out" / "adapter_model.safetensors"
    with FileLock(f"{folder}.lock"), pytest.MonkeyPatch.context() as patch:
        if not adapter.exists():
            patch.setenv("ORCHESTRATE_HOME", str(folder / "home"))
            patch.delenv("WARM_START", raising=False)
            try:
                orchestrate("launch", write_job(folder, JOB, model=tiny_model), "--set", "resources.providers=local")
            finally:
                end_processes_of(folder / "home")
    return adapter.read_bytes()

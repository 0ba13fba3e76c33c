import json

import pytest

import orchestrator
from orchestrator.job.load import load_job
from tests.support.jobs import write_rows


@pytest.fixture
def convert(tmp_path, monkeypatch):
    """Converts a config in configs/ into jobs/job.yaml, from a folder that has data/rows.jsonl.

    It returns the job, and the reason for each key that was left.
    """
    monkeypatch.chdir(tmp_path)
    for folder in ("configs", "data"):
        (tmp_path / folder).mkdir()
    write_rows(tmp_path / "data" / "rows.jsonl")

    def converted(config, **changes):
        text = config if isinstance(config, str) else json.dumps(config | changes, indent=1)
        (tmp_path / "configs" / "theirs.yml").write_text(text)
        result = orchestrator.init_from("configs/theirs.yml", "jobs", force=True)
        job = load_job("jobs/job.yaml", needs_data=False).job
        return job, {setting.key: setting.reason for setting in result.not_carried}

    return converted

"""A run's tags and settings as pages show them, without anything that may be a secret."""

import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

from orchestrator.base.masking import Masker
from orchestrator.job.spec import Job
from orchestrator.reports.page import Block, Folded, Heading, Table, Text

_SHOWN_ELSEWHERE = {"name", "tags"}


def format_tags(tags: Mapping[str, str], mask: Masker) -> str:
    return ", ".join(f"{mask(key)}={mask.setting(key, value)}" for key, value in tags.items())


def tag_blocks(job: Job) -> Iterator[Block]:
    if job.tags:
        yield Text(f"Tags: {format_tags(job.tags, Masker(os.environ, job.secrets))}", "dim")


def settings_blocks(job: Job) -> Iterator[Block]:
    """Give the settings that were typed or worked out for this job, and all of them folded away."""
    mask = Masker(os.environ, job.secrets)
    settings = {key: mask.setting(key, text) for key, text in _settings_of(job).items()}
    usual = _settings_of(Job.model_construct())
    yield Heading("Settings")
    yield Table((), [(key, text) for key, text in settings.items() if text not in {usual.get(key), "[]"}])
    yield Folded(f"All {len(settings)} settings", "\n".join(f"{key}: {text}" for key, text in settings.items()))


def _settings_of(job: Job) -> dict[str, str]:
    return dict(_flatten("", job.model_dump(mode="json", exclude=_SHOWN_ELSEWHERE, exclude_none=True)))


def _flatten(key: str, value: Any) -> Iterator[tuple[str, str]]:
    """Give dotted keys, down to plain values and lists of them."""
    if isinstance(value, list) and any(isinstance(item, dict | list) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _flatten(f"{key}.{name}" if key else name, inner)
    else:
        yield key, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

"""Prints the names that lm-evaluation-harness knows, gzipped, so that a job's tasks are checked and priced without it.

`make constraints` runs it, with the pinned harness.
"""

import gzip
import json
import sys
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

from lm_eval.tasks import TaskManager

INDEX = TaskManager().task_index


def single_tasks(member: str | dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the settings of each single task that a name, or an entry of a group, stands for."""
    if isinstance(member, str):
        entry = INDEX.get(member)
        if entry and entry.cfg is None:
            yield from single_tasks({"task": sorted(entry.tags)})
        elif entry and isinstance(entry.cfg.get("task"), list):
            yield from single_tasks(entry.cfg)
        elif entry:
            yield entry.cfg
    elif isinstance(member.get("task"), list):
        for inner in member["task"]:
            yield from single_tasks(inner)
    else:
        known = list(single_tasks(member.get("task") or member.get("group") or ""))
        yield from known or [member]


def count(name: str) -> list[int]:
    tasks = list(single_tasks(name))
    if any(task.get(key) for task in tasks for key in ("unsafe_code", "doc_to_image", "doc_to_audio")):
        return []
    answered = sum(task.get("output_type", "generate_until") == "generate_until" for task in tasks)
    return [answered, len(tasks) - answered]


table = {"version": version("lm_eval"), "tasks": {name: count(name) for name in sorted(INDEX)}}
sys.stdout.buffer.write(gzip.compress(json.dumps(table).encode(), mtime=0))

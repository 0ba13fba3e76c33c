"""Chooses the rows that are kept out of training."""

import random

import numpy as np
from numpy.typing import NDArray

from orchestrator.base.errors import BadInput
from orchestrator.data.row_file import Rows
from orchestrator.data.words import Grams
from orchestrator.job.load import JobFile


def choose_holdout(job_file: JobFile, rows_by_source: list[Rows]) -> list[NDArray[np.bool_]]:
    """Say for each row of each source whether it is held out.

    Each source is split by itself, so that it has the same holdout in any mix. Only a group that an earlier source
    has too stays on the side where that one has put it.
    """
    job = job_file.job
    least = int(job.holdout > 0 and len(rows_by_source) > 1)
    is_group_held: dict[int, bool] = {}
    chosen = []
    for number, (source, rows) in enumerate(zip(job.data.sources, rows_by_source, strict=True)):
        rng = random.Random(job.train.seed)
        count = min(max(round(len(rows) * job.holdout), least), len(rows) - 1)
        held = np.zeros(len(rows), bool)
        if not source.group:
            held[rng.sample(range(len(rows)), count)] = True
        elif job.holdout:
            groups = rows.row_file.group_keys[rows.indexes]
            key = ("data", "group") if source.group == job.data.group else ("data", "train", number, "group")
            if count and (groups == groups[0]).all():
                fix = "choose another column, or set data.holdout: 0"
                raise BadInput(job_file.mistake(key, "all rows are in one group, so none can be held out", fix))
            held = _hold_out_groups(groups, count, rng, is_group_held)
            if held.all():
                problem = f"every row of {source.name} is in a group that an earlier source holds out"
                raise BadInput(job_file.mistake(key, problem, "list this source first"))
        chosen.append(held)
    return chosen


def _hold_out_groups(groups: Grams, count: int, rng: random.Random, is_held: dict[int, bool]) -> NDArray[np.bool_]:
    """Choose whole groups that have about `count` rows together, and return for each row whether it is in one.

    `is_held` has the groups that are decided already, and gets the others.
    """
    keys, group_of_row, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    is_open = np.array([key not in is_held for key in keys.tolist()])
    chosen = np.array([is_held.get(key, False) for key in keys.tolist()])
    room = count - sizes[chosen].sum()
    for group in rng.sample(range(len(sizes)), len(sizes)):
        # A group is taken if that brings the holdout nearer to its size.
        if is_open[group] and sizes[group] < 2 * room and sizes[group] + count - room < len(groups):
            chosen[group] = True
            room -= sizes[group]
    if count and is_open.any() and not chosen.any():
        chosen[np.argmin(np.where(is_open, sizes, len(groups)))] = True
    is_held.update(zip(keys.tolist(), chosen.tolist(), strict=True))
    return chosen[group_of_row]

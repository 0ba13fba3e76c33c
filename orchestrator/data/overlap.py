"""Finds the rows that hold a part of another set's questions."""

from typing import NamedTuple

import numpy as np

from orchestrator.base.progress import report
from orchestrator.data.spool import Rows
from orchestrator.data.words import Grams, GramSet, Indexes, separator_hash

GRAM_WORDS = 13
INSTRUCTION_MIN_ROWS = 5
"""Words that this many rows hold, and more than one question, are an instruction and no question."""
CLEAN = -1


class Matches(NamedTuple):
    """For each row of either spool, a row of the other that it overlaps, or `CLEAN`."""

    searched: Indexes
    questions: Indexes


def find_overlap(searched: Rows, questions: Rows) -> Matches:
    """A row overlaps a question if it has 13 of its words in a row, or the very same question."""
    grams, owners = _grams_of(questions)
    keys = questions.spool.question_keys[questions.indexes]
    matches, holders = _search(searched, questions, np.append(grams, keys), np.append(owners, questions.indexes))
    everywhere = holders >= max(INSTRUCTION_MIN_ROWS, len(searched) // 2)
    _, which, askers = np.unique(grams, return_inverse=True, return_counts=True)
    (shared,) = np.nonzero(
        everywhere[: len(grams)] | ((holders[: len(grams)] >= INSTRUCTION_MIN_ROWS) & (askers[which] > 1))
    )
    if not (len(shared) or everywhere.any()):
        return matches
    # That is an instruction, and a gram that holds even one word of it would match on little else.
    own, asked = np.ones(len(grams), bool), ~everywhere[len(grams) :]
    for offset in range(1 - GRAM_WORDS, GRAM_WORDS):
        near = (shared + offset).clip(0, max(len(grams) - 1, 0))
        own[near[owners[near] == owners[shared]]] = False
    return _search(
        searched, questions, np.append(grams[own], keys[asked]), np.append(owners[own], questions.indexes[asked])
    )[0]


def _search(searched: Rows, questions: Rows, grams: Grams, owners: Indexes) -> tuple[Matches, Indexes]:
    """The matches, and how often each gram was found."""
    known = GramSet(grams)
    places = np.searchsorted(known.grams, grams)
    owner_of, finder_of, times = (np.full(len(known.grams), each) for each in (CLEAN, CLEAN, 0))
    owner_of[places[::-1]] = owners[::-1]
    matches = Matches(np.full(len(searched.spool), CLEAN), np.full(len(questions.spool), CLEAN))
    wanted = np.zeros(len(searched.spool), bool)
    wanted[searched.indexes] = True

    def note(rows: Indexes, places: Indexes) -> None:
        rows, places = rows[wanted[rows]], places[wanted[rows]]
        matches.searched[rows], finder_of[places] = owner_of[places], rows
        np.add.at(times, places, 1)

    for batch in searched.spool.words.batches():
        report("Looking for overlap", batch.first / len(searched.spool))
        note(*batch.find(known, GRAM_WORDS))
    note(*known.find(searched.spool.question_keys))
    hit = finder_of[places] != CLEAN
    matches.questions[owners[hit]] = finder_of[places][hit]
    return matches, times[places]


def _grams_of(questions: Rows) -> tuple[Grams, Indexes]:
    """In order, each with its row."""
    wanted = np.zeros(len(questions.spool), bool)
    wanted[questions.indexes] = True
    found: list[tuple[Grams, Indexes]] = []
    for batch in questions.spool.words.batches():
        if (chosen := wanted[batch.first : batch.first + len(batch.bounds) - 1]).any():
            grams, rows, places = (select := batch.select(chosen)).grams(GRAM_WORDS)
            separators = np.append(0, np.cumsum(select.hashes == separator_hash()))
            in_question = separators[places + GRAM_WORDS] == separators[select.bounds[rows]]
            found.append((grams[in_question], batch.first + np.nonzero(chosen)[0][rows[in_question]]))
    grams, rows = (np.concatenate(each) for each in zip(*found, strict=True))
    return grams, rows

"""Finds the rows that hold a part of another set's questions."""

from typing import NamedTuple

import numpy as np

from orchestrator.base.progress import report
from orchestrator.data.row_file import Rows
from orchestrator.data.words import Grams, GramSet, Indexes, separator_hash

GRAM_WORDS = 13
INSTRUCTION_MIN_ROWS = 5
"""Words that this many rows hold, and more than one question, are an instruction and no question."""
CLEAN = -1


class Matches(NamedTuple):
    """For each row of either row file, a row of the other that it overlaps, or `CLEAN`."""

    searched: Indexes
    questions: Indexes


def find_overlap(searched: Rows, questions: Rows) -> Matches:
    """Match rows with the questions that they overlap: by 13 words in a row, or by the very same question."""
    grams, owners = _grams_of(questions)
    keys = questions.row_file.question_keys[questions.indexes]
    matches, holders = _search(searched, questions, np.append(grams, keys), np.append(owners, questions.indexes))
    everywhere = holders >= max(INSTRUCTION_MIN_ROWS, len(searched) // 2)
    _, which, askers = np.unique(grams, return_inverse=True, return_counts=True)
    (shared,) = np.nonzero(
        everywhere[: len(grams)] | ((holders[: len(grams)] >= INSTRUCTION_MIN_ROWS) & (askers[which] > 1))
    )
    if not (len(shared) or everywhere.any()):
        return matches
    # That is an instruction, and a gram that holds even one word of it would match on little else.
    own = np.ones(len(grams), bool)
    asked = ~everywhere[len(grams) :]
    for offset in range(1 - GRAM_WORDS, GRAM_WORDS):
        near = (shared + offset).clip(0, max(len(grams) - 1, 0))
        own[near[owners[near] == owners[shared]]] = False
    own_grams = np.append(grams[own], keys[asked])
    own_owners = np.append(owners[own], questions.indexes[asked])
    matches, _ = _search(searched, questions, own_grams, own_owners)
    return matches


def _search(searched: Rows, questions: Rows, grams: Grams, owners: Indexes) -> tuple[Matches, Indexes]:
    """Look for the grams in the rows. Returns the matches, and how often each gram was found."""
    known = GramSet(grams)
    places = np.searchsorted(known.grams, grams)
    owner_of = np.full(len(known.grams), CLEAN)
    finder_of = np.full(len(known.grams), CLEAN)
    times = np.full(len(known.grams), 0)
    owner_of[places[::-1]] = owners[::-1]
    matches = Matches(np.full(len(searched.row_file), CLEAN), np.full(len(questions.row_file), CLEAN))
    wanted = np.zeros(len(searched.row_file), bool)
    wanted[searched.indexes] = True

    def note(rows: Indexes, places: Indexes) -> None:
        is_wanted = wanted[rows]
        rows = rows[is_wanted]
        places = places[is_wanted]
        matches.searched[rows] = owner_of[places]
        finder_of[places] = rows
        np.add.at(times, places, 1)

    for batch in searched.row_file.words.batches():
        report("Looking for overlap", batch.first / len(searched.row_file))
        note(*batch.find(known, GRAM_WORDS))
    note(*known.find(searched.row_file.question_keys))
    hit = finder_of[places] != CLEAN
    matches.questions[owners[hit]] = finder_of[places][hit]
    return matches, times[places]


def _grams_of(questions: Rows) -> tuple[Grams, Indexes]:
    """Return the grams of the rows' questions in order, and the row of each."""
    wanted = np.zeros(len(questions.row_file), bool)
    wanted[questions.indexes] = True
    found_grams = []
    found_rows = []
    for batch in questions.row_file.words.batches():
        chosen = wanted[batch.first : batch.end]
        if not chosen.any():
            continue
        selected = batch.select(chosen)
        grams, rows, places = selected.grams(GRAM_WORDS)
        separators = np.append(0, np.cumsum(selected.hashes == separator_hash()))
        in_question = separators[places + GRAM_WORDS] == separators[selected.bounds[rows]]
        found_grams.append(grams[in_question])
        found_rows.append(batch.first + np.nonzero(chosen)[0][rows[in_question]])
    return np.concatenate(found_grams), np.concatenate(found_rows)

"""Finds the rows that repeat an earlier one. MinHash proposes pairs, and their words decide."""

import re
import unicodedata
from itertools import pairwise, zip_longest
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from orchestrator.base.progress import report
from orchestrator.data.row_file import RowFile
from orchestrator.data.words import Grams, GramSet, Indexes, grams_of

SHINGLE_WORDS = 3
MIN_SIMILARITY = 0.8
"""The Jaccard similarity of two rows' shingles, from which on they are near duplicates."""
MIN_SIMILARITY_WITHOUT_TEMPLATE = 0.7
MIN_PART_SIMILARITY = 0.6
"""The same for the word pairs of their questions, and of each answer. One reply to many questions is no duplicate."""
BANDS = 16
BAND_WIDTH = 5
"""A pair that is just similar enough shares a band with a chance of 99.8%."""
MIN_SIGNATURE_AGREEMENT = 0.6
SAMPLE_ROWS = 10_000
UNIQUE = -1

_WORD = re.compile(r"[\u0e00-\u109f\u3040-\u9fff]|[^\W_]+")
_MATH_TOKEN = re.compile(
    r"""
    0[xb][\da-f]+ | \.?\d+(?:[.,:]\d+)*                   # a number
    | [+*/^<>=%&|~@\\$()\[\]\u00a2-\u00a5\u00ac\u00b1-\u00b3\u00b7\u00b9\u00bc-\u00be\u00d7\u00f7]
    | [\u2070-\u209f\u20a0-\u20bf\u2150-\u22ff\uff0b\uff0d\uff1c-\uff1e] | \?\?(?=\s) | '(?=\()
    | (?<![^\W\d]{2})[-\u2013] | [-\u2013](?![^\W\d]{2})  # a minus, but no hyphen inside a word
    | !(?=[\w(=]) | (?<=[\d)\s])! | (?<=\b\w)!
    | \b(?:not|or|xor|plus|minus|times|positive|negative|divided|multiplied|squared|cubed|modulo|half|twice
        |zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve
        |(?:thir|four|fif|six|seven|eigh|nine)teen|(?:twen|thir|for|fif|six|seven|eigh|nine)ty
        |hundred|thousand|[mb]illion)\b
    """,
    re.VERBOSE,
)


class _Sketches(NamedTuple):
    """The MinHash signatures of rows, and the bands by which the rows fall into buckets."""

    rows: Indexes
    bands: NDArray[np.uint64]
    signatures: NDArray[np.uint8]


def exact_duplicates(row_file: RowFile) -> Indexes:
    """Return for each row the first that equals it, or `UNIQUE`."""
    return _first_of_equals(row_file.row_keys)


def near_duplicates(row_file: RowFile, kept: NDArray[np.bool_]) -> Indexes:
    """Return for each `kept` row an earlier one that it nearly repeats and that stays, or `UNIQUE`."""
    originals = _same_word_duplicates(row_file, kept)
    kept = kept & (originals == UNIQUE)
    common = _common_shingles(row_file, kept)
    pairs = _candidate_pairs(_sketches(row_file, kept, common))
    template = set(common.grams.tolist())
    for number, (later, earlier) in enumerate(map(np.ndarray.tolist, pairs)):
        if number % 4096 == 0:
            report("Comparing similar rows", number / len(pairs))
        if originals[later] != UNIQUE:
            continue
        if originals[earlier] != UNIQUE:
            earlier = int(originals[earlier])
        if _rows_are_similar(row_file, (later, earlier), template):
            originals[later] = earlier
    return originals


def _common_shingles(row_file: RowFile, kept: NDArray[np.bool_]) -> GramSet:
    """Find the shingles of a template. Rows that differ only in what was filled in would otherwise all look alike."""
    (rows,) = np.nonzero(kept)
    sampled = np.zeros(len(row_file), bool)
    stride = max(1, len(rows) // SAMPLE_ROWS, int(row_file.sizes().sum()) // 2**25)
    sampled[rows[::stride]] = True
    shingles = []
    for batch in row_file.words.batches():
        chosen = sampled[batch.first : batch.end]
        if chosen.any():
            # Each row counts once for a shingle.
            grams, gram_rows, _ = batch.select(chosen).grams(SHINGLE_WORDS)
            _, firsts = np.unique(grams + gram_rows.astype(np.uint64), return_index=True)
            shingles.append(grams[firsts])
    grams, counts = np.unique(np.concatenate(shingles), return_counts=True)
    return GramSet(grams[counts >= np.clip(sampled.sum() // 5, 5, 50)])


def _sketches(row_file: RowFile, kept: NDArray[np.bool_], common: GramSet) -> _Sketches:
    size = BANDS * BAND_WIDTH
    labels = row_file.label_keys
    count = 0
    # A generator whose stream never changes, so that every release drops the same rows.
    factors = np.random.RandomState(0).randint(0, 2**32, size, np.uint32) | np.uint32(1)
    total = int(kept.sum())
    found = _Sketches(np.empty(total, np.int64), np.empty((BANDS, total), np.uint64), np.empty((total, size), np.uint8))
    for batch in row_file.words.batches():
        report("Looking for near duplicates", batch.first / len(row_file))
        grams, rows, _ = batch.grams(SHINGLE_WORDS)
        wanted = kept[rows]
        wanted[common.find(grams)[0]] = False
        shingles = (grams[wanted] >> np.uint64(32)).astype(np.uint32)
        rows = rows[wanted]
        if not len(rows):
            continue
        (starts,) = np.nonzero(np.diff(rows, prepend=-1))
        least = np.stack([np.minimum.reduceat(shingles * factor, starts) for factor in factors])
        part = slice(count, count + len(starts))
        count += len(starts)
        found.rows[part] = rows[starts]
        found.signatures[part] = (least.T >> np.uint32(4)).astype(np.uint8)
        # Rows with different labels never share a band.
        bands = np.tile(labels[rows[starts]], (BANDS, 1))
        for column in least.reshape(BAND_WIDTH, BANDS, -1):
            bands = (bands + column) * np.uint64(0x9E3779B97F4A7C15)
        found.bands[:, part] = bands
    return _Sketches(found.rows[:count], found.bands[:, :count], found.signatures[:count])


def _candidate_pairs(sketches: _Sketches) -> Indexes:
    """List pairs of a later and an earlier row, in order: each row with its bucket's first, and the one before."""
    count = len(sketches.rows)
    codes = np.empty(0, np.int64)
    for band in sketches.bands:
        order = np.argsort(band, kind="stable")
        opens = np.diff(band[order], prepend=~band[order[:1]]) != 0
        (followers,) = np.nonzero(~opens)
        heads = np.maximum.accumulate(np.where(opens, np.arange(count), 0))[followers]
        for partners in (heads, followers - 1):
            later = order[followers]
            earlier = order[partners]
            agree = (sketches.signatures[later] == sketches.signatures[earlier]).mean(axis=1) >= MIN_SIGNATURE_AGREEMENT
            codes = np.sort(np.append(codes, later[agree] * count + earlier[agree]))
            codes = codes[np.diff(codes, prepend=-1) != 0]
    return sketches.rows.take(np.stack(np.divmod(codes, max(count, 1)), axis=1))


def _rows_are_similar(row_file: RowFile, rows: tuple[int, int], common: set[int]) -> bool:
    ours, theirs = (set(grams_of(row_file.words.of_row(row), SHINGLE_WORDS).tolist()) for row in rows)
    if _jaccard(ours, theirs) < MIN_SIMILARITY:
        return False
    if _jaccard(ours - common, theirs - common) < MIN_SIMILARITY_WITHOUT_TEMPLATE:
        return False
    our_parts, their_parts = map(row_file.compared_parts, rows)
    if _math_tokens(our_parts) != _math_tokens(their_parts):
        return False
    for number, (one, other) in enumerate(zip_longest(our_parts, their_parts, fillvalue="")):
        if one != other and not _parts_are_similar(one, other, is_question=number == 0):
            return False
    return True


def _math_tokens(parts: list[str]) -> tuple[str, ...]:
    """List a row's numbers, signs and operators, in order. Any one of them can turn its meaning."""
    text = unicodedata.normalize("NFC", "\n".join(parts))
    return tuple(_MATH_TOKEN.findall(text.casefold().replace("\u2212", "-")))


def _parts_are_similar(one: str, other: str, *, is_question: bool) -> bool:
    """A question is compared line by line, or a long passage would hide that another thing is asked about it."""
    lines = [[line for line in text.splitlines() if line.strip()] for text in (one, other)]
    pairs = [(one, other)]
    if is_question and len(lines[0]) == len(lines[1]):
        pairs = list(zip(*lines, strict=True))
    return all(_jaccard(_word_pairs(ours), _word_pairs(theirs)) >= MIN_PART_SIMILARITY for ours, theirs in pairs)


def _word_pairs(text: str) -> set[tuple[str, str]]:
    return set(pairwise(["", *_WORD.findall(text.casefold()), ""]))


def _same_word_duplicates(row_file: RowFile, kept: NDArray[np.bool_]) -> Indexes:
    """Find rows that differ only in case, spacing or punctuation. So many may be alike as to pass for a template."""
    keys = row_file.label_keys.copy()
    for batch in row_file.words.batches():
        grams = grams_of(batch.hashes, 2)
        sums = np.append(np.uint64(0), np.cumsum(grams ^ (grams >> np.uint64(31))))
        keys[batch.first : batch.end] += sums[batch.bounds[1:] - 1] - sums[batch.bounds[:-1]]
    originals = np.where(kept, _first_of_equals(keys), UNIQUE)
    (alike,) = np.nonzero(originals != UNIQUE)

    def key_of(first: int, row: int) -> tuple[int, tuple[str, ...]]:
        return first, _math_tokens(row_file.compared_parts(row))

    firsts = {key_of(first, first): first for first in np.unique(originals[alike]).tolist()}
    for row in alike.tolist():
        first = firsts.setdefault(key_of(int(originals[row]), row), row)
        originals[row] = UNIQUE if first == row else first
    return originals


def _first_of_equals(keys: Grams) -> Indexes:
    _, firsts, which = np.unique(keys, return_index=True, return_inverse=True)
    return np.where(firsts[which] == np.arange(len(keys)), UNIQUE, firsts[which])


def _jaccard(ours: set[Any], theirs: set[Any]) -> float:
    shared = len(ours & theirs)
    return shared / (len(ours) + len(theirs) - shared) if ours or theirs else 1

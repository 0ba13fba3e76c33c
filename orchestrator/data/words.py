"""Rows as arrays of word hashes, kept on disk. Letter case, punctuation and spacing make no difference to them."""

import os
import tempfile
import unicodedata
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Hashes = NDArray[np.uint32]
Grams = NDArray[np.uint64]
Indexes = NDArray[np.int64]

BATCH_CHARACTERS = 2**18
"""Small enough for a batch's arrays to stay in the processor's cache."""
# The kinds of character: one between words, one of a word, and one that is a word by itself.
_GAP, _LETTER, _WORD = 0, 1, 2
# Scripts without spaces, in which each character counts as a word: Thai to Myanmar, Khmer, and the East Asian ones.
_UNSPACED = ((0x0E00, 0x10A0), (0x1780, 0x1800), (0x3040, 0xA000), (0xF900, 0xFB00))


class RowGrams(NamedTuple):
    """The hashes of runs of words, each with its row and its place in the batch's `hashes`."""

    grams: Grams
    rows: Indexes
    places: Indexes


@dataclass(frozen=True)
class WordBatch:
    """Consecutive rows. Each is the words of its parts, the question first, with separators between and after them."""

    first: int
    """The number of its first row."""
    hashes: Hashes
    bounds: Indexes
    """Where each row starts in `hashes`, and where the last one ends."""

    @property
    def end(self) -> int:
        """The number of the row after its last."""
        return self.first + len(self.bounds) - 1

    def grams(self, size: int) -> RowGrams:
        """Hash each run of `size` words that lies within a row."""
        rows = np.repeat(np.arange(self.first, self.end), np.diff(self.bounds))
        grams = grams_of(self.hashes, size)
        (places,) = np.nonzero(rows[: len(grams)] == rows[size - 1 :])
        return RowGrams(grams[places], rows[places], places)

    def select(self, chosen: NDArray[np.bool_]) -> "WordBatch":
        """Make a batch of some of its rows, numbered from 0."""
        lengths = np.diff(self.bounds)
        return WordBatch(0, self.hashes[np.repeat(chosen, lengths)], np.append(0, np.cumsum(lengths[chosen])))

    def find(self, known: "GramSet", size: int) -> tuple[Indexes, Indexes]:
        """Find the grams that are in `known`. Returns the row of each, and its place in `known`."""
        starts, places = known.find(grams_of(self.hashes, size))
        rows = np.searchsorted(self.bounds, starts, "right")
        whole = starts + size <= self.bounds[rows]
        return self.first + rows[whole] - 1, places[whole]


class WordHashes:
    """The word hashes of a row file's rows, in a temporary file that is written and read in batches."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as this object
        self._bounds = array("q", [0])
        self._batch_starts = [0]
        self._pending: list[str] = []
        self._characters = 0

    def add(self, *parts: str) -> None:
        """Add a row from its parts, which are in Unicode's form NFKC."""
        text = "\0".join(parts) + "\0\0"
        if text.count("\0") > len(parts) + 1:
            text = "\0".join(part.replace("\0", " ") for part in parts) + "\0\0"
        self._pending.append(text.casefold())
        self._characters += len(text)
        if self._characters >= BATCH_CHARACTERS:
            self._flush()

    def batches(self) -> Iterator[WordBatch]:
        """Yield all rows, in batches."""
        self._flush()
        for first, end in pairwise(self._batch_starts):
            bounds = np.array(self._bounds[first : end + 1])
            yield WordBatch(first, self._read(first, end), bounds - bounds[0])

    def of_row(self, row: int) -> Hashes:
        """Read one row's hashes. Only rows that were added before the last call of `batches` are sure to be there."""
        return self._read(row, row + 1)

    def _read(self, first: int, end: int) -> Hashes:
        start = 4 * self._bounds[first]
        stop = 4 * self._bounds[end]
        return np.frombuffer(os.pread(self._file.fileno(), stop - start, start), np.uint32)

    def _flush(self) -> None:
        if not self._pending:
            return
        hashes, starts = _hash_words("".join(self._pending))
        ends = np.searchsorted(starts, np.cumsum([len(text) for text in self._pending]))
        self._file.write(hashes.tobytes())
        self._file.flush()
        self._bounds.extend((ends + self._bounds[-1]).tolist())
        self._batch_starts.append(len(self._bounds) - 1)
        self._pending = []
        self._characters = 0


def grams_of(hashes: Hashes, size: int) -> Grams:
    """Hash each run of `size` words.

    The hash is a polynomial modulo 2**64. It comes from running sums, so it takes the same time for any `size`.
    """
    powers, inverses = _powers(len(hashes).bit_length())
    sums = np.zeros(len(hashes) + 1, np.uint64)
    np.cumsum(hashes * powers[: len(hashes)], out=sums[1:])
    grams: Grams = sums[size:] - sums[:-size]
    grams *= inverses[: len(grams)]
    return grams


@cache
def _powers(bits: int) -> tuple[NDArray[Any], NDArray[Any]]:
    base = 0x9E3779B97F4A7C15
    powers = np.cumprod(np.full(2**bits, base, np.uint64))
    inverses = np.cumprod(np.full(2**bits, pow(base, -1, 2**64), np.uint64))
    return powers * np.uint64(base), inverses


class GramSet:
    """A sorted set of grams. Most lookups miss, and a table of bits answers those far faster than a search."""

    def __init__(self, grams: Grams) -> None:
        ordered = np.sort(grams)
        self.grams = ordered[np.diff(ordered, prepend=~ordered[:1]) != 0]
        self._mask = np.uint64(2 ** min(max(len(grams) * 16, 2).bit_length(), 26) - 1)
        self._table = np.zeros(int(self._mask) + 1, bool)
        self._table[self.grams & self._mask] = True

    def find(self, grams: Grams) -> tuple[Indexes, Indexes]:
        """Find the grams that are in the set. Returns their places in `grams`, and their places in the set."""
        (maybe,) = np.nonzero(self._table[grams & self._mask])
        places = np.searchsorted(self.grams, grams[maybe]).clip(max=len(self.grams) - 1)
        found = self.grams[places] == grams[maybe]
        return maybe[found], places[found]


@cache
def separator_hash() -> int:
    """The hash of the word that ends a part."""
    return int(_hash_words("\0")[0][0])


def _hash_words(text: str) -> tuple[Hashes, Indexes]:
    """Return each word's hash, and the place in `text` where it starts."""
    codes = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)
    kinds = _kinds(0x80 if text.isascii() else 0x10000).take(codes, mode="clip")
    begins = kinds != _GAP
    (inside,) = np.nonzero(begins)
    begins[1:] &= (kinds[1:] == _WORD) | (kinds[:-1] != _LETTER)
    (starts,) = np.nonzero(begins[inside])
    places = np.arange(len(inside), dtype=np.uint32)
    places -= np.repeat(starts.astype(np.uint32), np.diff(starts, append=len(inside)))
    mixed = codes[inside] + (places + np.uint32(1)) * np.uint32(0x9E3779B1)
    for factor in (0x85EBCA6B, 0xC2B2AE35):
        mixed *= np.uint32(factor)
        mixed ^= mixed >> np.uint32(15)
    return np.add.reduceat(mixed, starts, dtype=np.uint32), inside[starts]


@cache
def _kinds(size: int) -> NDArray[np.uint8]:
    """Tabulate the kind of each of the first `size` characters."""
    letters = dict.fromkeys(("Lu", "Ll", "Lt", "Lm", "Lo", "Mn", "Mc", "Me", "Nd", "Nl", "No"), _LETTER)
    kind_of_category = letters | {"So": _WORD}
    kinds = np.array([kind_of_category.get(unicodedata.category(chr(code)), _GAP) for code in range(size)], np.uint8)
    for start, end in _UNSPACED:
        kinds[start:end] *= _WORD
    kinds[0] = _WORD
    # The last entry stands for all that lie beyond the table, such as emoji.
    kinds[0xFFFF:] = _WORD
    return kinds.clip(max=_WORD)

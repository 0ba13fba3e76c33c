"""Rows as arrays of word hashes, kept on disk. Letter case, punctuation and spacing make no difference to them."""

import os
import tempfile
import unicodedata
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Hashes = NDArray[np.uint32]
Grams = NDArray[np.uint64]
Indexes = NDArray[np.int64]

BATCH_CHARACTERS = 2**18
"""Small enough for a batch's arrays to stay in the processor's cache."""
_GAP, _LETTER, _WORD = 0, 1, 2
# Scripts without spaces, in which each character counts as a word: Thai to Myanmar, Khmer, and the East Asian ones.
_UNSPACED = ((0x0E00, 0x10A0), (0x1780, 0x1800), (0x3040, 0xA000), (0xF900, 0xFB00))


@dataclass(frozen=True)
class WordBatch:
    """Consecutive rows. Each is the words of its parts, the question first, with marks between and after them."""

    first: int
    hashes: Hashes
    bounds: Indexes

    def grams(self, size: int) -> tuple[Grams, Indexes, Indexes]:
        """The hash of each run of `size` words within a row, with its row and its place in `hashes`."""
        rows = np.repeat(np.arange(self.first, self.first + len(self.bounds) - 1), np.diff(self.bounds))
        grams = grams_of(self.hashes, size)
        (places,) = np.nonzero(rows[: len(grams)] == rows[size - 1 :])
        return grams[places], rows[places], places

    def select(self, chosen: NDArray[np.bool_]) -> "WordBatch":
        """Some of its rows, numbered from 0."""
        lengths = np.diff(self.bounds)
        return WordBatch(0, self.hashes[np.repeat(chosen, lengths)], np.append(0, np.cumsum(lengths[chosen])))

    def find(self, known: "GramSet", size: int) -> tuple[Indexes, Indexes]:
        """The row of each gram that is in `known`, and its place there."""
        starts, places = known.find(grams_of(self.hashes, size))
        rows = np.searchsorted(self.bounds, starts, "right")
        whole = starts + size <= self.bounds[rows]
        return self.first + rows[whole] - 1, places[whole]


class WordHashes:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as this object
        self._bounds, self._batch_starts = array("q", [0]), [0]
        self._pending: list[str] = []
        self._characters = 0

    def add(self, *parts: str) -> None:
        """The parts are in Unicode's form NFKC."""
        text = "\0".join(parts) + "\0\0"
        if text.count("\0") > len(parts) + 1:
            text = "\0".join(part.replace("\0", " ") for part in parts) + "\0\0"
        self._pending.append(text.casefold())
        self._characters += len(text)
        if self._characters >= BATCH_CHARACTERS:
            self._flush()

    def batches(self) -> Iterator[WordBatch]:
        self._flush()
        for first, end in zip(self._batch_starts, self._batch_starts[1:], strict=False):
            bounds = np.array(self._bounds[first : end + 1])
            yield WordBatch(first, self._read(first, end), bounds - bounds[0])

    def of_row(self, row: int) -> Hashes:
        return self._read(row, row + 1)

    def _read(self, first: int, end: int) -> Hashes:
        start, stop = 4 * self._bounds[first], 4 * self._bounds[end]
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
        self._pending, self._characters = [], 0


def grams_of(hashes: Hashes, size: int) -> Grams:
    """A polynomial hash modulo 2**64. From running sums, it takes the same time for any `size`."""
    powers, inverses = _powers(len(hashes).bit_length())
    sums = np.zeros(len(hashes) + 1, np.uint64)
    np.cumsum(hashes * powers[: len(hashes)], out=sums[1:])
    grams: Grams = sums[size:] - sums[:-size]
    grams *= inverses[: len(grams)]
    return grams


@cache
def _powers(bits: int) -> tuple[NDArray[Any], NDArray[Any]]:
    base = 0x9E3779B97F4A7C15
    powers, inverses = (np.cumprod(np.full(2**bits, each, np.uint64)) for each in (base, pow(base, -1, 2**64)))
    return powers * np.uint64(base), inverses


class GramSet:
    """Most lookups miss, and a table of bits answers those far faster than a search."""

    def __init__(self, grams: Grams) -> None:
        ordered = np.sort(grams)
        self.grams = ordered[np.diff(ordered, prepend=~ordered[:1]) != 0]
        self._mask = np.uint64(2 ** min(max(len(grams) * 16, 2).bit_length(), 26) - 1)
        self._table = np.zeros(int(self._mask) + 1, bool)
        self._table[self.grams & self._mask] = True

    def find(self, grams: Grams) -> tuple[Indexes, Indexes]:
        """The places of those that are in the set, and their places in it."""
        (maybe,) = np.nonzero(self._table[grams & self._mask])
        places = np.searchsorted(self.grams, grams[maybe]).clip(max=len(self.grams) - 1)
        found = self.grams[places] == grams[maybe]
        return maybe[found], places[found]


@cache
def separator_hash() -> int:
    """The hash of the word that ends a part."""
    return int(_hash_words("\0")[0][0])


def _hash_words(text: str) -> tuple[Hashes, Indexes]:
    """Each word's hash, and the place in `text` where it starts."""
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
    categories = (unicodedata.category(chr(code)) for code in range(size))
    kinds = np.array(
        [_LETTER if each[0] in "LMN" else _WORD if each == "So" else _GAP for each in categories], np.uint8
    )
    for start, end in _UNSPACED:
        kinds[start:end] *= _WORD
    kinds[0] = _WORD
    # The last entry stands for all that lie beyond the table, such as emoji.
    kinds[0xFFFF:] = _WORD
    return kinds.clip(max=_WORD)

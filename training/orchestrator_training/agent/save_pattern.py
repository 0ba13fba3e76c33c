"""Tells from the order and the times of a script's writes whether it is between two saves. No I/O.

A save can be several files with pauses between them, so a quiet folder proves nothing. Three things leave it in doubt:

- A file was written within the last second.
- A file was written for the first time, so it is unknown what follows it.
- A file was written again, and the one that followed it last time was not.

Time settles the first two. So does the start of the next save, which shows that the one before it was whole.

A file is known by its key: its name with `#` for each counter, so that `step-3.pt` and `step-4.pt` are the same file
in two saves.
"""

import itertools
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import NamedTuple

QUIET_S = 1.0
MIN_SETTLE_S = 10.0
MAX_SETTLE_S = 120.0
MUCH_LONGER_FACTOR = 10
PAIRED_AT_EACH_END = 100
"""Of a save with very many files, the first and the last ones say whether it is whole."""

_NUMBER = re.compile(r"\d+")
_SHARD = re.compile(r"(rank|shard|part)\D?\d|\d-of-\d|\.distcp$")
_FOLDER_OF_A_SAVE = re.compile(r"(.*(step|epoch|iter|ckpt|checkpoint|save)[a-z]*\D?)?\d+")


@dataclass
class _Writes:
    """When one file of the saves was written: the first two times, and the last two."""

    first_at: float
    last_at: float
    second_at: float = -math.inf
    previous_at: float = -math.inf
    count: int = 1
    may_begin_a_save: bool = True

    def add(self, at: float) -> None:
        if self.count == 1:
            self.second_at = at
        self.previous_at = self.last_at
        self.last_at = at
        self.count += 1


class _OpenPair(NamedTuple):
    """The keys of two files that a save writes in turn. The earlier one has been written again, and the later not."""

    earlier: str
    later: str


class SavePattern:
    """Learns which files make one of a script's saves, and in what order. Times are seconds on any one clock."""

    def __init__(self, began_at: float, restored: Iterable[str] = (), usual: Iterable[str] = ()) -> None:
        """`restored` are the files of the checkpoint, and `usual` is what `usual_files` gave when it was taken."""
        self._usual_before_resume = set(usual)
        self._names = set(restored)
        self._rewritten_keys: set[str] = set()
        self._writes: dict[str, _Writes] = {}
        self._open_pairs: list[_OpenPair] = []
        self._shortest_pauses_s: dict[tuple[str, str], float] = {}
        self._last_write_at = began_at
        self._longest_pause_s = 0.0

    @property
    def settle_s(self) -> float:
        """How long a file's first write waits for others. A script that saves seldom tends to save slowly."""
        return min(max(self._longest_pause_s / 2, MIN_SETTLE_S), MAX_SETTLE_S)

    @property
    def usual_files(self) -> list[str]:
        """The keys of the files that every save has had."""
        counts = {key: writes.count for key, writes in self._writes.items() if writes.may_begin_a_save}
        saves = max(counts.values(), default=0)
        usual = [key for key, count in counts.items() if count >= max(saves - 1, 2)]
        return sorted(usual or self._usual_before_resume)

    def has_saved_twice(self, since: float = 0) -> bool:
        """Whether any file has been written twice since then, with a pause between."""
        return any(
            writes.previous_at > since and writes.last_at - writes.previous_at >= QUIET_S
            for writes in self._writes.values()
        )

    def record(self, times: Mapping[str, float], *, incidental: Collection[str] = ()) -> bool:
        """Take in the writes that one scan has found. Returns whether they show the save before them to be whole.

        Nothing is expected to follow the first write of an `incidental` file.
        """
        self._rewritten_keys |= {_without_counters(name) for name in times if name in self._names}
        self._names |= times.keys()
        # Of several files with one key, the newest counts.
        names = {self._key(name): name for name in sorted(times, key=times.__getitem__)}
        was_whole = self.is_whole(min(times.values()), following=names) and not self._may_continue_first_save(names)
        for key, name in names.items():
            at = times[name]
            self._longest_pause_s = max(self._longest_pause_s, at - self._last_write_at)
            self._last_write_at = max(at, self._last_write_at)
            if key in self._writes:
                self._writes[key].add(at)
            else:
                self._writes[key] = _Writes(first_at=at, last_at=at, may_begin_a_save=name not in incidental)
        self._open_pairs = list(self._find_open_pairs())
        return was_whole

    def forget(self, name: str) -> None:
        """Drop a file that has turned out to be no part of the saves."""
        key = self._key(name)
        if key in self._writes:
            del self._writes[key]
            self._open_pairs = list(self._find_open_pairs())

    def is_whole(self, now: float, following: Collection[str] = (), settle_s: float | None = None) -> bool:
        """Whether what has been recorded ends with a whole save. `following` has the keys of what was written next."""
        if settle_s is None:
            settle_s = self.settle_s
        rewritten = [self._writes[key] for key in following if key in self._writes]
        save_began_at = max((writes.previous_at for writes in self._writes.values()), default=-math.inf)
        has_next_save_begun = any(writes.last_at > save_began_at for writes in rewritten)
        is_quiet = now - self._last_write_at >= QUIET_S or has_next_save_begun
        new_file_at = self._newest_first_write_at()
        has_started_over = len(rewritten) == len(following) and any(
            writes.count == 1 and not _is_between_saves(new_file_at - writes.last_at, now - new_file_at)
            for writes in rewritten
        )
        has_settled = has_started_over or now - new_file_at >= settle_s
        return is_quiet and has_settled and not self.missing_files(now, following)

    def missing_files(self, now: float, following: Collection[str] = ()) -> list[str]:
        """List the keys of the files that the save under way still lacks."""
        missing = []
        if not any(key in self._writes for key in following):
            missing += self._missing_since_resume()
        for pair in self._open_pairs:
            earlier = self._writes[pair.earlier]
            later = self._writes[pair.later]
            is_skipped = pair.earlier in following and pair.later not in following
            # One that has been skipped before, such as the best model, is not waited for without end.
            was_skipped_before = earlier.count != later.count + 1
            usual_gap_s = later.last_at - earlier.previous_at
            is_overdue = was_skipped_before and now - earlier.last_at > max(self.settle_s, 3 * usual_gap_s)
            if not (is_skipped or is_overdue):
                missing.append(pair.later)
        return missing

    def lacks_a_usual_file(self) -> bool:
        """Whether the save under way lacks a file that every save before it had, other than a result."""
        for pair in self._open_pairs:
            later = self._writes[pair.later]
            if later.may_begin_a_save and self._writes[pair.earlier].count == later.count + 1:
                return True
        return bool(self._missing_since_resume())

    def _missing_since_resume(self) -> list[str]:
        """During the first save after a resume, the usual files of the last attempt that it has not written yet."""
        counts = {self._writes[key].count for key in self._usual_before_resume & self._writes.keys()}
        if counts != {1}:
            return []
        return sorted(self._usual_before_resume - self._writes.keys())

    def _may_continue_first_save(self, keys: Collection[str]) -> bool:
        """Whether a write is like `layer2.npy` after `layer1.npy`: the next save, or else the rest of the first."""
        if len(keys) != 1 or not self._writes:
            return False
        newest = next(reversed(self._writes))
        return newest in keys and "#" in PurePosixPath(newest).name and self._writes[newest].count == 1

    def _key(self, name: str) -> str:
        """Give a file's key. If names of its form have been written again, their numbers are no counters, and stay."""
        key = _without_counters(name)
        return name if key in self._rewritten_keys else key

    def _newest_first_write_at(self) -> float:
        """When the newest file appeared, of those since the script last wrote a file for the second time."""
        started_over_at = max((writes.second_at for writes in self._writes.values()), default=-math.inf)
        first_times = (writes.first_at for writes in self._writes.values() if writes.may_begin_a_save)
        return max((at for at in first_times if at >= started_over_at), default=-math.inf)

    def _find_open_pairs(self) -> Iterator[_OpenPair]:
        keys = list(self._writes)
        end_keys = dict.fromkeys(keys[:PAIRED_AT_EACH_END] + keys[-PAIRED_AT_EACH_END:])
        for key, other_key in itertools.permutations(end_keys, 2):
            writes = self._writes[key]
            other = self._writes[other_key]
            if not (writes.count > 1 and writes.previous_at < other.last_at < writes.last_at):
                continue
            to_other_s = self._shortest_pause_s(key, other_key, other.last_at - writes.previous_at)
            back_s = self._shortest_pause_s(other_key, key, writes.last_at - other.last_at)
            # The order of their first writes is that within a save, unless the pauses say otherwise.
            if writes.first_at <= other.first_at:
                is_earlier = not _is_between_saves(to_other_s, back_s)
            else:
                is_earlier = _is_between_saves(back_s, to_other_s)
            if is_earlier:
                yield _OpenPair(key, other_key)

    def _shortest_pause_s(self, from_key: str, to_key: str, seen_s: float) -> float:
        """Record a pause between two files, and return the shortest so far. One slow save must not swap their order."""
        shortest_s = min(seen_s, self._shortest_pauses_s.get((from_key, to_key), math.inf))
        self._shortest_pauses_s[from_key, to_key] = shortest_s
        return shortest_s


def _is_between_saves(pause_s: float, other_pause_s: float) -> bool:
    """Whether a pause lies between two saves, though the order of the first writes puts it within one."""
    return pause_s > other_pause_s and (pause_s > MIN_SETTLE_S or pause_s > MUCH_LONGER_FACTOR * other_pause_s)


def _without_counters(name: str) -> str:
    """Put `#` for the counters in a name. The numbers of shards stay, since they tell apart the files of one save."""
    path = PurePosixPath(name)
    folder = PurePosixPath(_NUMBER.sub("#", str(path.parent)))
    if _SHARD.search(path.name) or _FOLDER_OF_A_SAVE.fullmatch(path.parent.name):
        return str(folder / path.name)
    return str(folder / _NUMBER.sub("#", path.name))

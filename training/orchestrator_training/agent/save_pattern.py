"""Tells from the order and the times of a script's writes whether it is between two saves. No I/O.

A save can be several files with pauses between them, so a quiet folder proves nothing. Three things leave it in doubt:

- A file was written within the last second.
- A file was written for the first time, so it is unknown what follows it.
- A file was written again, and the one that followed it last time was not.

Time settles the first two. So does the start of the next save, which shows that the one before it was whole.
"""

import itertools
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath

QUIET_S = 1.0
LEAST_PATIENCE_S, MOST_PATIENCE_S = 10.0, 120.0
MUCH_LONGER = 10
PAIRED_AT_EACH_END = 100
"""Of a save with very many files, the first and the last ones say whether it is whole."""

_NUMBER = re.compile(r"\d+")
_SHARD = re.compile(r"(rank|shard|part)\D?\d|\d-of-\d|\.distcp$")
_FOLDER_OF_A_SAVE = re.compile(r"(.*(step|epoch|iter|ckpt|checkpoint|save)[a-z]*\D?)?\d+")


@dataclass
class _Writes:
    """When one file of the saves was written."""

    first: float
    last: float
    previous: float = -math.inf
    second: float = -math.inf
    count: int = 1
    may_begin_a_save: bool = True


class SavePattern:
    """Times are seconds on any one clock."""

    def __init__(self, began_at: float, restored: Iterable[str] = (), usual: Iterable[str] = ()) -> None:
        """`restored` are the files of the checkpoint, and `usual` is what `usual_files` gave when it was taken."""
        self._inherited = set(usual)
        self._names = set(restored)
        self._rewritten: set[str] = set()
        self._writes: dict[str, _Writes] = {}
        self._pairs: list[tuple[str, str]] = []
        self._pauses: dict[tuple[str, str], float] = {}
        self._last = began_at
        self._longest_pause_s = 0.0

    @property
    def patience_s(self) -> float:
        """How long a file's first write waits for others. A script that saves seldom tends to save slowly."""
        return min(max(self._longest_pause_s / 2, LEAST_PATIENCE_S), MOST_PATIENCE_S)

    @property
    def usual_files(self) -> list[str]:
        """Those that every save has had."""
        counts = {role: writes.count for role, writes in self._writes.items() if writes.may_begin_a_save}
        most = max(counts.values(), default=0)
        return sorted(role for role, count in counts.items() if count >= max(most - 1, 2)) or sorted(self._inherited)

    def has_saved_twice_since(self, time: float) -> bool:
        return any(
            writes.previous > time and writes.last - writes.previous >= QUIET_S for writes in self._writes.values()
        )

    def record(self, times: Mapping[str, float], *, incidental: Collection[str] = ()) -> bool:
        """Take in the writes that one look has found. Returns whether they show the save before them to be whole.

        Nothing is expected to follow the first write of an `incidental` file.
        """
        self._rewritten |= {_without_counters(name) for name in times if name in self._names}
        self._names |= times.keys()
        roles = {
            self._role(name): (times[name], name not in incidental) for name in sorted(times, key=times.__getitem__)
        }
        was_whole = self.is_whole(min(times.values()), following=roles) and not self._may_be_siblings(roles)
        for role, (at, may_begin_a_save) in roles.items():
            self._longest_pause_s, self._last = max(self._longest_pause_s, at - self._last), max(at, self._last)
            if writes := self._writes.get(role):
                writes.second = at if writes.count == 1 else writes.second
                writes.previous, writes.last, writes.count = writes.last, at, writes.count + 1
            else:
                self._writes[role] = _Writes(first=at, last=at, may_begin_a_save=may_begin_a_save)
        self._pairs = list(self._unfinished_pairs())
        return was_whole

    def forget(self, name: str) -> None:
        """The file has turned out to be no part of the saves."""
        if self._writes.pop(self._role(name), None):
            self._pairs = list(self._unfinished_pairs())

    def is_whole(self, now: float, following: Collection[str] = (), patience_s: float | None = None) -> bool:
        """Whether what has been recorded ends with a whole save. `following` is what the script wrote next."""
        patience_s = self.patience_s if patience_s is None else patience_s
        rewritten = [self._writes[role] for role in following if role in self._writes]
        cycle_began_at = max((writes.previous for writes in self._writes.values()), default=-math.inf)
        is_quiet = now - self._last >= QUIET_S or any(writes.last > cycle_began_at for writes in rewritten)
        newest = self._newest_first_write()
        has_come_round = len(rewritten) == len(following) and any(
            writes.count == 1 and not _is_training(newest - writes.last, now - newest) for writes in rewritten
        )
        is_familiar = has_come_round or now - newest >= patience_s
        return is_quiet and is_familiar and not self.awaited(now, following)

    def awaited(self, now: float, following: Collection[str] = ()) -> list[str]:
        """The files that the save under way still lacks."""
        lacking = [] if any(role in self._writes for role in following) else self._lacking_since_the_resume()
        for first, second in self._pairs:
            opener, closer = self._writes[first], self._writes[second]
            is_skipped = first in following and second not in following
            # One that has been skipped before, such as the best model, is not waited for without end.
            usual_s = closer.last - opener.previous
            is_overdue = opener.count != closer.count + 1 and now - opener.last > max(self.patience_s, 3 * usual_s)
            if not (is_skipped or is_overdue):
                lacking.append(second)
        return lacking

    def lacks_a_usual_file(self) -> bool:
        """Whether the save under way lacks a file that every save before it had, other than a result."""
        pairs = ((self._writes[first], self._writes[second]) for first, second in self._pairs)
        is_lacking = any(closer.may_begin_a_save and opener.count == closer.count + 1 for opener, closer in pairs)
        return is_lacking or bool(self._lacking_since_the_resume())

    def _lacking_since_the_resume(self) -> list[str]:
        counts = {self._writes[role].count for role in self._inherited & self._writes.keys()}
        return sorted(self._inherited - self._writes.keys()) if counts == {1} else []

    def _may_be_siblings(self, roles: Collection[str]) -> bool:
        """`layer2.npy` after `layer1.npy` may be the next save, or the rest of the first."""
        newest = list(self._writes)[-1:]
        return (
            any(role in roles and "#" in PurePosixPath(role).name and self._writes[role].count == 1 for role in newest)
            and len(roles) == 1
        )

    def _role(self, name: str) -> str:
        """`step-3.pt` and `step-4.pt` are one file of two saves, unless such names have been written again."""
        pattern = _without_counters(name)
        return name if pattern in self._rewritten else pattern

    def _newest_first_write(self) -> float:
        """Of those since the script last came round to a file."""
        came_round_at = max((writes.second for writes in self._writes.values()), default=-math.inf)
        firsts = (writes.first for writes in self._writes.values() if writes.may_begin_a_save)
        return max((first for first in firsts if first >= came_round_at), default=-math.inf)

    def _unfinished_pairs(self) -> Iterator[tuple[str, str]]:
        """Two files that are written in turn, of which the one that comes first in a save was written last."""
        roles = list(self._writes)
        ends = dict.fromkeys(roles[:PAIRED_AT_EACH_END] + roles[-PAIRED_AT_EACH_END:])
        for role, other_role in itertools.permutations(ends, 2):
            writes, other = self._writes[role], self._writes[other_role]
            if writes.count > 1 and writes.previous < other.last < writes.last:
                to_other_s = self._shortest_pause_s(role, other_role, other.last - writes.previous)
                back_s = self._shortest_pause_s(other_role, role, writes.last - other.last)
                is_first = writes.first <= other.first
                if (is_first and not _is_training(to_other_s, back_s)) or (
                    not is_first and _is_training(back_s, to_other_s)
                ):
                    yield role, other_role

    def _shortest_pause_s(self, earlier: str, later: str, seen_s: float) -> float:
        """One slow save must not turn the order round."""
        self._pauses[earlier, later] = min(seen_s, self._pauses.get((earlier, later), math.inf))
        return self._pauses[earlier, later]


def _is_training(pause_s: float, other_pause_s: float) -> bool:
    """Whether a pause lies between two saves, though the order of the first writes puts it within one."""
    return pause_s > other_pause_s and (pause_s > LEAST_PATIENCE_S or pause_s > MUCH_LONGER * other_pause_s)


def _without_counters(name: str) -> str:
    """The numbers of shards stay, since they tell apart the files of one save."""
    path = PurePosixPath(name)
    has_own_number = _SHARD.search(path.name) or _FOLDER_OF_A_SAVE.fullmatch(path.parent.name)
    folder = PurePosixPath(_NUMBER.sub("#", str(path.parent)))
    return str(folder / (path.name if has_own_number else _NUMBER.sub("#", path.name)))

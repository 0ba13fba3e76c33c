"""How amounts and names are put into sentences."""

import difflib
import re
from collections.abc import Iterable

_CONTROL = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def dollars(usd: float) -> str:
    """Cents are enough, except for amounts that would round to almost nothing."""
    return f"${usd:.4f}" if 0 < usd < 0.1 else f"${usd:,.2f}"


def rate(usd_per_hour: float) -> str:
    """An hourly price with every digit that the provider quotes."""
    return "$" + re.sub(r"0{1,2}$", "", f"{usd_per_hour:.4f}") + "/h"


def span(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes}m {rest:02d}s" if minutes else f"{rest}s"
    return f"{minutes // 60}h {minutes % 60:02d}m"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(names: Iterable[str], last: str = "or") -> str:
    *others, final = names
    return f"{', '.join(others)} {last} {final}" if others else final


def closest(word: str, known: Iterable[str]) -> str | None:
    """The known word that `word` is most likely a slip for."""
    by_folded = {name.casefold(): name for name in known}
    matches = difflib.get_close_matches(word.casefold()[:100], by_folded, n=1, cutoff=0.7)
    return by_folded[matches[0]] if matches else None


def printable(text: str) -> str:
    """`text` without anything that a terminal would obey."""
    return _CONTROL.sub("", text)

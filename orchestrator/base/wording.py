"""How amounts and names are put into sentences."""

import difflib
import re
from collections.abc import Iterable

_CONTROL = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def dollars(usd: float) -> str:
    """Format an amount in US dollars: with cents, or with four decimals if it is under ten cents."""
    return f"${usd:.4f}" if 0 < usd < 0.1 else f"${usd:,.2f}"


def rate(usd_per_hour: float) -> str:
    """Format an hourly price with every digit that the provider quotes."""
    return "$" + re.sub(r"0{1,2}$", "", f"{usd_per_hour:.4f}") + "/h"


def span(seconds: float) -> str:
    """Format a duration like `45s`, `3m 05s` or `2h 10m`."""
    minutes, rest = divmod(round(seconds), 60)
    if minutes == 0:
        return f"{rest}s"
    if minutes < 60:
        return f"{minutes}m {rest:02d}s"
    return f"{minutes // 60}h {minutes % 60:02d}m"


def in_bytes(size: float) -> str:
    """Format a size like `512 B`, `3.4 MiB` or `1.2 TiB`."""
    for unit, power in (("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >= 2**power:
            return f"{size / 2**power:,.1f} {unit}"
    return f"{size:.0f} B"


def counted(number: int, noun: str) -> str:
    """Put a number before its noun, like `1 row` or `1,200 rows`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(names: Iterable[str], last: str = "or") -> str:
    """Join one or more names like `a, b or c`."""
    *others, final = names
    return f"{', '.join(others)} {last} {final}" if others else final


def closest(word: str, known: Iterable[str]) -> str | None:
    """Find the known word that `word` is most likely a typo of, if any is close."""
    by_folded = {name.casefold(): name for name in known}
    matches = difflib.get_close_matches(word.casefold()[:100], by_folded, n=1, cutoff=0.7)
    return by_folded[matches[0]] if matches else None


def printable(text: str) -> str:
    """Remove the escape sequences and control characters that a terminal would obey."""
    return _CONTROL.sub("", text)


def first_line(text: str) -> str:
    return text.partition("\n")[0]

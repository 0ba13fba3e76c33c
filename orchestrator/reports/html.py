"""Pages as one HTML file that needs nothing else."""

import base64
import hashlib
from collections.abc import Sequence
from functools import cache
from importlib.resources import files

from jinja2 import Environment, StrictUndefined, Template
from markupsafe import Markup

from orchestrator.base.wording import printable
from orchestrator.reports.charts import NARROW_PX, WIDE_PX, draw
from orchestrator.reports.page import Cell, Page, Table

LONG_CELL = 16
"""A cell of more characters wraps."""
WRAPPED_CELL = 14
"""And takes the room of this many."""
CHARACTER_PX = 8.0
"""In DejaVu Sans, which is wide for a system's font."""
CELL_PADDING_PX = 20
TABLE_WIDTHS_PX = (280, 360, 480, 620, 760, 900, 1040, 1400)
"""page.css has a class for each."""


def as_html(page: Page, navigation: Sequence[Cell] = ()) -> str:
    """Write a page as HTML. With `navigation` it is the dashboard's: its links work, and it keeps itself up to date."""
    is_live = bool(navigation)
    script = Markup(_file("live.js")) if is_live else ""
    return _template().render(page=page, navigation=navigation, script=script, policy=content_security_policy(is_live))


def content_security_policy(is_live: bool) -> str:
    """Allow only our own style, and on a live page our own script.

    Should some text ever get through unescaped, the browser still runs and fetches nothing for it.
    """
    rules = [
        "default-src 'none'",
        "img-src data:",
        "base-uri 'none'",
        "form-action 'self'" if is_live else "form-action 'none'",
    ]
    rules.append(f"style-src {_digest('page.css')}")
    if is_live:
        rules += [f"script-src {_digest('live.js')}", "connect-src 'self'"]
    return "; ".join(rules)


def _width_class(table: Table) -> str:
    """Name the room that a table needs. Where there is less, page.css writes each row as a list of labelled cells."""
    lengths = ([len(str(cell)) for cell in row] for row in table.rows)
    characters = [max(WRAPPED_CELL if n > LONG_CELL else n for n in column) for column in zip(*lengths, strict=False)]
    for column, name in enumerate(table.header[: len(characters)]):
        characters[column] = max([characters[column], *map(len, str(name).split())])
    needed_px = CHARACTER_PX * sum(characters) + CELL_PADDING_PX * len(characters)
    return f"needs-{next((px for px in TABLE_WIDTHS_PX if needed_px <= px), TABLE_WIDTHS_PX[-1])}"


@cache
def _template() -> Template:
    def finalize(value: object) -> object:
        return value if isinstance(value, Markup) else printable(str(value))

    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True, finalize=finalize
    )
    environment.globals.update(
        style=Markup(_file("page.css")), draw=draw, widths={"wide": WIDE_PX, "narrow": NARROW_PX}
    )
    environment.globals.update(long_cell=LONG_CELL)
    environment.filters.update(kind=lambda block: type(block).__name__, trusted=Markup, width_class=_width_class)
    return environment.from_string(_file("page.html"))


@cache
def _file(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


def _digest(name: str) -> str:
    sha256 = hashlib.sha256(_file(name).encode()).digest()
    return f"'sha256-{base64.b64encode(sha256).decode()}'"

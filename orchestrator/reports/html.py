"""Pages as one HTML file that needs nothing else."""

import base64
import hashlib
from collections.abc import Sequence
from functools import cache
from importlib.resources import files

from jinja2 import Environment, StrictUndefined, Template
from markupsafe import Markup

from orchestrator.base.wording import printable
from orchestrator.reports.charts import NARROW, WIDE, draw
from orchestrator.reports.page import Cell, Page


def as_html(page: Page, navigation: Sequence[Cell] = ()) -> str:
    """With `navigation` it is a page of the dashboard: its links work, and it keeps itself up to date."""
    script = Markup(_file("live.js")) if navigation else ""
    return _template().render(
        page=page, navigation=navigation, script=script, policy=content_security_policy(bool(navigation))
    )


def content_security_policy(is_live: bool) -> str:
    """Should some text ever get through unescaped, the browser still runs and fetches nothing for it."""
    live = f"; script-src {_digest('live.js')}; connect-src 'self'" if is_live else ""
    return (
        f"default-src 'none'; img-src data:; base-uri 'none'; form-action 'none'; style-src {_digest('page.css')}{live}"
    )


@cache
def _template() -> Template:
    def finalize(value: object) -> object:
        return value if isinstance(value, Markup) else printable(str(value))

    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True, finalize=finalize
    )
    environment.globals.update(style=Markup(_file("page.css")), draw=draw, widths={"wide": WIDE, "narrow": NARROW})
    environment.filters.update(kind=lambda block: type(block).__name__, trusted=Markup)
    return environment.from_string(_file("page.html"))


@cache
def _file(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


def _digest(name: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(_file(name).encode()).digest()).decode()}'"

"""Draws the README's picture: python docs/screenshots.py

With a folder, it puts every page there instead: wide, narrow, dark and as PDF, with a few hundred runs.
The runs are simulated, on a virtual clock and at made-up prices. It needs Chromium.
"""

import base64
import os
import sys
import tempfile
from datetime import datetime
from pathlib import Path
from urllib.parse import urljoin
from zoneinfo import ZoneInfo

import pytest
import time_machine
from playwright.sync_api import Page

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

import orchestrator  # noqa: E402
from tests.support import morning  # noqa: E402
from tests.support.browser import NARROW, WIDE, browser_page  # noqa: E402
from tests.support.office import Office  # noqa: E402

PICTURE = """
<body style="margin: 0; padding: 16px; background: #e2e6ec; font: 14px system-ui; color: #1c2330">
<div style="display: flex; gap: 16px">{images}</div>
<p style="margin: 10px 0 0">Simulated runs at made-up prices: nothing was rented for this picture.</p>
"""


def draw_picture(page: Page) -> None:
    """Put the home page's first screen on a computer beside that on a phone."""
    images = []
    for size in ({**NARROW, "width": 1000}, NARROW):
        page.set_viewport_size(size)
        png = base64.b64encode(page.screenshot()).decode()
        images.append(f'<img style="border-radius: 10px" src="data:image/png;base64,{png}">')
    page.goto("about:blank")
    page.set_viewport_size({"width": 1000 + NARROW["width"] + 48, "height": NARROW["height"] + 56})
    page.set_content(PICTURE.format(images="".join(images)))
    page.screenshot(path=ROOT / "docs" / "dashboard.png")


def draw_every_page(page: Page, urls: dict[str, str], folder: Path) -> None:
    for name, url in urls.items():
        page.goto(url)
        for size, scheme in ((WIDE, "light"), (WIDE, "dark"), (NARROW, "light"), (NARROW, "dark")):
            page.set_viewport_size(size)
            page.emulate_media(color_scheme=scheme)
            page.screenshot(path=folder / f"{name}-{size['width']}-{scheme}.png", full_page=True)
        page.pdf(
            path=folder / f"{name}.pdf", format="A4", margin=dict.fromkeys(("top", "left", "right", "bottom"), "1cm")
        )


def main(folder: Path | None) -> None:
    began = datetime(2027, 3, 1, 12, tzinfo=ZoneInfo("UTC"))
    with tempfile.TemporaryDirectory() as scratch, time_machine.travel(began, tick=False) as clock:
        os.environ.update(ORCHESTRATE_HOME=f"{scratch}/home", ORCHESTRATE_OFFLINE="1")
        planned = orchestrator.plan(ROOT / "tasks" / "qlora-7b.yaml", ["train.steps=5000", "limits.budget=20"])
        (plan := Path(scratch, "plan.html")).write_text(orchestrator.render(planned, "html"), "utf-8")
        office = Office(Path(scratch), patch := pytest.MonkeyPatch(), clock)
        morning.prepare(office, patch)
        morning.past_weeks(office, days=20 if folder else 2, runs_a_day=12 if folder else 2)
        ids = morning.morning(office)
        for run in office.database.all():  # The scratch folder is nothing to show.
            office.database.add(run.but(job_file=Path(run.job_file).name))
        with orchestrator.dashboard(0) as served, browser_page() as page:
            page.goto(served.url)  # The cookie admits the other pages.
            if folder:
                urls = {name: urljoin(served.url, path) for name, path in ids.paths.items()}
                draw_every_page(page, {**urls, "plan": plan.as_uri()}, folder)
            else:
                draw_picture(page)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else None)

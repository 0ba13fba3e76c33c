"""Rewrites the table in families.md from the cases of tests/training/test_families.py. Run it with `make docs`."""

import re
from pathlib import Path

from tests.support.families import FAMILIES, QUANTIZED, Recipe

PAGE = Path(__file__).parent / "reference" / "families.md"
HEADER = "| Family | Class | Trained in the tests | Also stored as |\n| --- | --- | --- | --- |\n"
TUNINGS = {"lora": "LoRA", "qlora": "QLoRA", "full": "all weights"}


def describe(recipe: Recipe) -> str:
    experts = " on the experts" if "experts" in recipe.targets else ""
    return f"{recipe.method.upper()} with {TUNINGS[recipe.tuning]}{experts}"


def row_of(name: str) -> str:
    family = FAMILIES[name]
    recipes = ", ".join(map(describe, family.recipes))
    formats = ", ".join(title for title, (tested_with, *_) in QUANTIZED.items() if tested_with == name)
    return f"| {family.title} | `{family.architecture}` | {recipes} | {formats} |\n"


def page_with_table() -> str:
    table = HEADER + "".join(map(row_of, FAMILIES))
    return re.sub(r"(?m)^\| Family \|.*\n(\|.*\n)+", lambda _: table, PAGE.read_text("utf-8"), count=1)


if __name__ == "__main__":
    PAGE.write_text(page_with_table(), "utf-8")

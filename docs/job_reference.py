"""Rewrites the table of keys in job-file.md from the job's models. Run it with `make docs`."""

from pathlib import Path
from typing import Literal, get_args, get_origin

from orchestrator.job.descriptions import description, descriptions
from orchestrator.job.spec import Job, Section, Source, job_keys

PAGE = Path(__file__).parent / "reference" / "job-file.md"
HEADER = "| Key | Default | Meaning |\n| --- | --- | --- |\n"


def page_with_table() -> str:
    job, rows = Job(), []
    for key, field in job_keys().items():
        default = job.get(key)
        if isinstance(default, Section):
            continue
        default = ", ".join(map(str, default)) if isinstance(default, tuple | dict) else default
        shown = "" if default in {None, ""} else f"`{str(default).lower()}`"
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        listed = f" One of {', '.join(f'`{each}`' for each in choices)}." if len(choices) > 1 else ""
        rows.append(f"| `{key}` | {shown} | {description(key)}{listed} |\n")
        if key == "data.train":
            rows += [
                f"| `{key}.NAME.{name}` | {'`1`' if name == 'repeat' else ''} | {descriptions()['Source'][name]} |\n"
                for name in Source.model_fields
            ]
    return PAGE.read_text("utf-8").partition(HEADER)[0] + HEADER + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(page_with_table(), "utf-8")

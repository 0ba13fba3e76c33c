"""Records whose names, tags and logs would do harm if they were not escaped."""

import pytest

import orchestrator

NASTY = "<script>alert(1)</script> [bold]x[/bold] *a* | b"


@pytest.fixture
def nasty(office):
    """A run that was lost once, a sweep and a schedule, all with hostile names, tags and logs."""
    office.says = NASTY
    run = orchestrator.launch(office.job, {"name": NASTY, "tags": {NASTY: NASTY, "sum": "=1+1", "split": "a;=1+1\n@x"}})
    office.pass_time(minutes=12)
    office.preempt()
    sweep = orchestrator.sweep(office.job, {"name": "=1+1"}, grid={"env.NOTE": [NASTY, "\x1b[31m"]})
    orchestrator.schedule_add(NASTY, office.job, cron="0 13 * * *", tz="UTC")
    office.pass_time(hours=2)
    return run.id, sweep.id, NASTY

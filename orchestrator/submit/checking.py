"""All that `orchestrate check` finds in a job or a script."""

import os
from pathlib import Path

from orchestrator.base.errors import NoOffer
from orchestrator.base.home import offline
from orchestrator.control.local_client import LocalClient
from orchestrator.job.load import JobFile
from orchestrator.planning.checks.finding import error
from orchestrator.planning.checks.job import Check, check_job
from orchestrator.planning.checks.script import Script
from orchestrator.planning.examine import ExaminedJob
from orchestrator.submit.earlier_runs import examine_job
from orchestrator.submit.preflight import find_launch_mistakes
from orchestrator.submit.pricing import plan_job


def check_run(source: JobFile) -> Check:
    """Find what would stop, waste or degrade a job's run. Raises `BadInput` if its model or data can't be read."""
    examined = examine_job(source, needs_data=False)
    checked = check_examined(examined)
    findings = list(checked.findings)
    try:
        plan_job(examined).require_candidate()
    except NoOffer as no_offer:
        advice = no_offer.fix or "`orchestrate plan` says why"
        findings.append(error(source.mistake("resources", no_offer.problem, advice)))
    findings.sort(key=lambda finding: finding.severity)
    return checked.but(findings=tuple(findings))


def check_examined(examined: ExaminedJob, *, held_back: bool = False) -> Check:
    """Find all that does not depend on the offers."""
    source = examined.source
    checked = check_job(examined)
    mistakes = find_launch_mistakes(
        source, examined.workload, os.environ, LocalClient(), rehearsal=False, held_back=held_back
    )
    checked = checked.but(findings=(*map(error, mistakes), *checked.findings))
    if source.job.output.hub_repo and offline():
        checked = checked.but(notes=(*checked.notes, "Access to output.hub_repo was not checked while offline."))
    return checked


def check_script(path: Path, *, fix: bool) -> Check:
    """Find what would stop, waste or degrade a script's run. With `fix`, the safe changes are written to it."""
    script = Script(path)
    found = script.findings()
    edits = [edit for _, edit in found if edit]
    if not (fix and edits):
        return Check(findings=tuple(finding for finding, _ in found), fixable=len(edits))
    script.rewrite(edits)
    fixed = tuple(finding for finding, edit in found if edit)
    return check_script(path, fix=False).but(fixed=fixed)

"""A list of runs, one run's status, and why a run ended."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING

import typer
from rich.console import Console

from orchestrator.base.errors import OrchestrateError
from orchestrator.base.wording import counted, dollars, first_line, printable, rate, span
from orchestrator.cli.output import console, print_json
from orchestrator.cli.views.figures import machine_facts, outlook_facts, training_facts
from orchestrator.cli.views.judging import show_answers
from orchestrator.cli.views.memory import show_out_of_memory
from orchestrator.cli.views.storage import expiry_facts
from orchestrator.cli.views.tables import Fact, print_table, print_text
from orchestrator.reports.wording import (
    format_cost,
    format_interval,
    format_progress,
    format_steps,
    format_time,
    score_label,
)
from orchestrator.run.explanation import Explanation
from orchestrator.run.status import AttemptStatus, HoldStatus, RunStatus
from orchestrator.store.records import ScorePair

if TYPE_CHECKING:
    from orchestrator import RunList

ATTEMPTS_EXPLAINED = 20
STARTUPS_SHOWN = 3

_STATE_STYLES = {"succeeded": "bold green", "failed": "bold red", "stopped": "bold yellow"}


def show_runs(screen: Console, found: "RunList", *, has_filters: bool) -> None:
    """Show a page of runs, and how to see the others."""
    for warning in found.undeleted:
        print_text(screen, warning, "bold red")
    for run in found.runs:
        show_hold(screen, run.id, run.hold, rehearsal=run.rehearsal)
    if found.runs:
        _print_runs(screen, found.runs)
    if not found.total:
        no_runs = "No runs yet. `orchestrate init` writes a job to start from."
        print_text(screen, "No run passes these filters." if has_filters else no_runs)
    elif not found.runs:
        print_text(screen, f"The last page of the {counted(found.total, 'run')} is --page {found.pages}.")
    elif found.pages > 1:
        shown = f"{len(found.runs):,} of {counted(found.total, 'run')}, page {found.page:,} of {found.pages:,}."
        following = f"--page {found.page + 1} shows the next, and " if found.page < found.pages else ""
        print_text(screen, f"\n{shown} {following}--all shows all.", "dim")


def _print_runs(screen: Console, runs: Sequence[RunStatus]) -> None:
    rows = [
        (run.id, run.name, run.standing, format_progress(run), format_cost(run), format_time(run.created_at))
        for run in runs
    ]
    header = ("run", "name", "state", "step", "cost", "started")
    if any(run.launched_by for run in runs):
        with_people = [(*row, run.launched_by or "you, here") for row, run in zip(rows, runs, strict=True)]
        print_table(screen, with_people, (*header, "by"), right=[3])
    else:
        print_table(screen, rows, header, right=[3])


def show_run(screen: Console, run: RunStatus) -> None:
    """Show a run's state, attempts, scores and cost, and what to type next."""
    _warn_of_machines(screen, run)
    state = run.standing if run.at_rest else f"is {run.standing}"
    took = _duration(run.created_at, run.ended_at)
    print_text(screen, f"Run {run.id} ({run.name}) {state} at step {format_progress(run)}, after {took}", _style(run))
    if run.message:
        print_text(screen, run.message)
    if run.idle_gpu:
        print_text(screen, run.idle_gpu.text, "yellow")
    if run.attempts:
        screen.print()
        header = ("#", "offer", "price", "steps", "time", "cost", "outcome")
        print_table(screen, map(_attempt_row, run.attempts), header, right=[2, 3, 4, 5])
    screen.print()
    print_table(screen, _run_facts(screen, run))
    show_answers(screen, run.answers)
    _show_next_step(screen, run)
    show_hold(screen, run.id, run.hold, rehearsal=run.rehearsal)
    is_deleting = any(attempt.cleanup == "terminating" for attempt in run.attempts)
    if is_deleting and run.cause != "adopted" and not run.undeleted:
        print_text(screen, "Its machine is being deleted.", "yellow")


def report_run(run: RunStatus, as_json: bool) -> None:
    """Show how a run that was followed has ended, or that it goes on. With `--json`, print its document too."""
    screen = console(as_json)
    screen.print()
    if run.at_rest:
        show_run(screen, run)
    elif run.phase == "cancelling":
        screen.print(f"Detached. Run {run.id} is still being cancelled.")
    else:
        screen.print(f"Detached. Run {run.id} goes on.")
        if run.evaluates:
            screen.print(f"  orchestrate eval {run.id}")
        screen.print(f"  orchestrate status {run.id} -f\n  orchestrate logs {run.id} -f\n  orchestrate cancel {run.id}")
    if as_json:
        print_json(run)


def exit_with_run(run: RunStatus, as_json: bool) -> None:
    """Report a run that was followed, and make the command fail if it ended without a result or failed to publish."""
    report_run(run, as_json)
    is_kept_in_the_store = run.held_back or (run.controller == "remote" and not run.message)
    is_done = run.delivered or run.replaced_by or (is_kept_in_the_store and run.state == "succeeded")
    failed_to_publish = run.publication is not None and bool(run.publication.error)
    if run.at_rest and (not is_done or failed_to_publish):
        raise typer.Exit(OrchestrateError.exit_code)


def show_explanation(screen: Console, explanation: Explanation) -> None:
    """Show why a run ended or is held up, which attempts went wrong, and what mends it."""
    _warn_of_machines(screen, explanation)
    print_text(screen, f"Run {explanation.id} {_verdict(explanation)}. {explanation.summary}", _style(explanation))
    if explanation.evidence:
        print_text(screen, explanation.evidence)
    if explanation.file:
        print_text(screen, f"It was raised at {explanation.file}:{explanation.line}")
    ended = [attempt for attempt in explanation.attempts if attempt.end_reason and attempt.end_reason != "succeeded"]
    if ended:
        screen.print()
        rows = map(_evidence_row, ended[-ATTEMPTS_EXPLAINED:])
        print_table(screen, rows, ("#", "offer", "cost", "outcome", "evidence"), right=[2])
    if len(ended) > ATTEMPTS_EXPLAINED:
        print_text(screen, f"--json lists {counted(len(ended) - ATTEMPTS_EXPLAINED, 'earlier attempt')} too.", "dim")
    if explanation.out_of_memory:
        show_out_of_memory(screen, explanation.out_of_memory)
    screen.print()
    facts = [Fact("Cost", _describe_cost(explanation))]
    if explanation.lost_usd:
        facts.append(Fact("Lost", f"{dollars(explanation.lost_usd)} on attempts that saved nothing"))
    facts.append(Fact("Saved", f"step {explanation.saved_step}" if explanation.saved_step else "nothing"))
    print_table(screen, facts)
    if explanation.hold:
        screen.print()
        show_hold(screen, explanation.id, explanation.hold, rehearsal=explanation.rehearsal)
    print_text(screen, f"\n{explanation.advice}")
    if explanation.command:
        screen.print(printable(f"  {explanation.command}"), soft_wrap=True)


def show_hold(screen: Console, run_id: str, hold: HoldStatus | None, *, rehearsal: bool) -> None:
    """Say that a failed run's machine is still there, if it is, and how to use it or end it."""
    if hold:
        price = " in this rehearsal" if rehearsal and hold.usd_per_hour else ""
        print_text(screen, f"The machine of run {run_id} is {hold}{price}.", "bold yellow")
        screen.print(f"  orchestrate exec {run_id} -- COMMAND\n  orchestrate cancel {run_id}")


def _run_facts(screen: Console, run: RunStatus) -> list[Fact]:
    facts = list(_score_facts(run))
    if facts:
        facts += [Fact(f"Overlap with {overlap.name}", str(overlap)) for overlap in run.contamination]
    facts += training_facts(run)
    facts += machine_facts(screen, run)
    measured = [attempt for attempt in run.attempts if attempt.peak_gib]
    if measured:
        facts.append(Fact("Peak memory", _describe_peak(measured[-1])))
    timed = [attempt for attempt in run.attempts if attempt.startup_s]
    for attempt in timed[-STARTUPS_SHOWN:]:
        label = "Start-up" if len(run.attempts) == 1 else f"Start-up of #{attempt.number}"
        facts.append(Fact(label, _describe_startup(attempt)))
    if len(timed) > STARTUPS_SHOWN:
        facts.append(Fact("Earlier start-ups", f"--json has {len(timed) - STARTUPS_SHOWN:,} more"))
    facts += outlook_facts(run)
    facts.append(Fact("Cost", _describe_cost(run)))
    if run.starts_from:
        facts.append(Fact("Starts from", f"run {run.starts_from}"))
    if run.pipeline:
        facts.append(Fact("Stage of", run.pipeline))
    if run.launched_by:
        facts.append(Fact("Launched by", f"{run.launched_by}, through the remote controller"))
    facts += expiry_facts(run)
    if not (run.delivered or run.removed_at):
        facts.append(Fact("Store", run.store))
    return facts


def _score_facts(run: RunStatus) -> Iterator[Fact]:
    scores_before: Mapping[str, float | None] = {"loss": run.eval_loss_before} | dict(run.scores_before or {})
    scores_after: Mapping[str, float | None] = {"loss": run.eval_loss_after} | dict(run.scores_after or {})
    for name, before in scores_before.items():
        if before is None:
            continue
        pair = run.scores.get(name) or ScorePair(base=None, tuned=None)
        text = f"{before:.3f} before training"
        after = scores_after.get(name)
        if after is not None:
            text += f", {after:.3f} after"
        if pair.base_interval and pair.tuned_interval:
            text += f" (95% intervals: {format_interval(pair.base_interval)}, {format_interval(pair.tuned_interval)})"
        yield Fact(_score_label(name, pair), text)
    if run.best_step and run.best_step != run.result_step and not run.removed_at:
        yield Fact("Best step", f"{run.best_step}, and not the last: `orchestrate fetch {run.id} --best` gets it")
    elif run.best_step == run.result_step and run.best_step not in {None, run.step}:
        yield Fact("Best step", f"{run.best_step}, and not the last: the result has its weights")


def _score_label(name: str, pair: ScorePair) -> str:
    kind, _, reward = name.partition("/")
    return f"  {reward}" if kind == "reward" and reward else score_label(name, pair)


def _describe_peak(attempt: AttemptStatus) -> str:
    scope = "in tensors" if attempt.peak_of == "tensors" else "for the whole process, on a CPU"
    text = f"{attempt.peak_gib:.2f} GiB {scope}"
    if attempt.predicted_peak_gib is not None:
        text += f"; the ledger gave {attempt.predicted_peak_gib:.2f} GiB in tensors"
    return text


def _describe_startup(attempt: AttemptStatus) -> str:
    total = span(sum(attempt.startup_s.values()))
    if attempt.machine_of:
        total += f" on the warm machine of run {attempt.machine_of}"
    parts = [f"{phase} {span(seconds)}" for phase, seconds in attempt.startup_s.items() if round(seconds)]
    return f"{total}: {', '.join(parts)}" if parts else total


def _describe_cost(run: RunStatus | Explanation) -> str:
    if run.rehearsal:
        return f"REHEARSAL: nothing was rented. This machine's time at these prices is {dollars(run.usd)}."
    text = dollars(run.usd)
    if run.overrun_usd:
        text += f", of which {dollars(run.overrun_usd)} is overrun: a machine could not be deleted in time"
    if run.hold_usd:
        text += f", with {dollars(run.hold_usd)} for holding a failed machine"
    return text


def _show_next_step(screen: Console, run: RunStatus) -> None:
    """Say where the result is, or which command gets it, continues the run or explains its end."""
    if run.removed_at:
        print_text(screen, f"\nIt was removed on {run.removed_at.astimezone():%Y-%m-%d at %H:%M}.")
        if run.delivered and run.has_result:
            print_text(screen, f"Its result was put in {run.output_dir}")
    elif run.evaluates and (run.state == "succeeded" or not run.at_rest):
        print_text(screen, f"\n`orchestrate eval {run.id}` adds its scores to run {run.evaluates}.")
    elif run.delivered and run.has_result:
        print_text(screen, f"\nThe result is in {run.output_dir}")
        if run.publication and run.publication.gguf:
            print_text(screen, "Its folder gguf has the files for llama.cpp and Ollama.")
        if run.publication and run.publication.url:
            print_text(screen, f"It is on the Hub at {run.publication.url}")
            for name in run.publication.withheld:
                print_text(screen, f"{name} holds a secret, so it is not there.", "yellow")
    elif run.replaced_by:
        replaced = f"Run {run.replaced_by} has replaced its result in {run.output_dir}."
        print_text(screen, f"\n{replaced} `orchestrate fetch {run.id} --to FOLDER` gets it.")
    elif run.held_back and run.state == "succeeded":
        print_text(screen, f"\n`orchestrate fetch {run.id} --to FOLDER` gets its result.")
    elif run.controller == "remote" and run.state == "succeeded" and run.has_result and not run.message:
        if run.publication and run.publication.url:
            print_text(screen, f"\nThe result is on the Hub at {run.publication.url}")
        print_text(screen, f"\n`orchestrate fetch {run.id}` gets its result.")
    elif run.state == "cancelled" and not run.pipeline:
        print_text(screen, f"\n`orchestrate resume {run.id}` continues it.")
    elif run.at_rest and run.state != "succeeded":
        print_text(screen, f"\n`orchestrate why {run.id}` says what mends it.")


def _verdict(explanation: Explanation) -> str:
    if not explanation.cause:
        return "is going"
    if explanation.cause in {"succeeded", "cancelled"}:
        return explanation.standing
    return f"{explanation.state} ({explanation.cause.replace('_', ' ')})"


def _attempt_row(attempt: AttemptStatus) -> tuple[str, ...]:
    return (
        str(attempt.number),
        attempt.label,
        rate(attempt.usd_per_hour),
        format_steps(attempt.resumed_from, attempt.last_step),
        _duration(attempt.started_at, attempt.ended_at),
        dollars(attempt.usd),
        _end_reason(attempt),
    )


def _evidence_row(attempt: AttemptStatus) -> tuple[str, ...]:
    return str(attempt.number), attempt.label, dollars(attempt.usd), _end_reason(attempt), first_line(attempt.evidence)


def _end_reason(attempt: AttemptStatus) -> str:
    return (attempt.end_reason or "running").replace("_", " ")


def _duration(started_at: datetime, ended_at: datetime | None) -> str:
    until = ended_at or datetime.now(UTC)
    return span((until - started_at).total_seconds())


def _warn_of_machines(screen: Console, run: RunStatus | Explanation) -> None:
    for warning in run.undeleted:
        print_text(screen, warning, "bold red")


def _style(run: RunStatus | Explanation) -> str:
    if run.undeleted:
        return "bold yellow"
    return _STATE_STYLES.get(run.state, "bold")

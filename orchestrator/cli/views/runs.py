"""Runs as text."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from rich.console import Console

from orchestrator.base.wording import dollars, printable, rate, span
from orchestrator.cli.views.tables import print_table, print_text
from orchestrator.run.explanation import Explanation
from orchestrator.run.status import AttemptStatus, RunStatus

ATTEMPTS_EXPLAINED = 20

_STYLES = {"succeeded": "bold green", "failed": "bold red", "stopped": "bold yellow"}


def show_runs(screen: Console, runs: Sequence[RunStatus]) -> None:
    if not runs:
        print_text(screen, "No runs yet. `orchestrate init` writes a job to start from.")
        return
    for run in runs:
        _warn_of_machines(screen, run)
    rows = [
        (
            run.id,
            run.name,
            run.phase or run.state,
            progress(run),
            cost(run),
            f"{run.created_at.astimezone():%Y-%m-%d %H:%M}",
        )
        for run in runs
    ]
    print_table(screen, rows, ("run", "name", "state", "step", "cost", "started"), right=[3])


def show_run(screen: Console, run: RunStatus) -> None:
    _warn_of_machines(screen, run)
    took = span(((run.ended_at or datetime.now(UTC)) - run.created_at).total_seconds())
    state = run.state if run.at_rest else f"is {run.phase}"
    print_text(
        screen,
        f"Run {run.id} ({run.name}) {state} at step {progress(run)}, after {took}",
        _style(run),
    )
    if run.message:
        print_text(screen, run.message)
    if run.attempts:
        screen.print()
        print_table(
            screen,
            map(_attempt_row, run.attempts),
            ("#", "offer", "price", "steps", "time", "cost", "ended"),
            right=[2, 3, 4, 5],
        )
    screen.print()
    facts = []
    scores_before: Mapping[str, float | None] = {"loss": run.eval_loss_before} | dict(run.scores_before or {})
    scores_after: Mapping[str, float | None] = {"loss": run.eval_loss_after} | dict(run.scores_after or {})
    for name, before in scores_before.items():
        if before is not None:
            after = "" if scores_after.get(name) is None else f", {scores_after[name]:.3f} after"
            facts.append((_title(name), f"{before:.3f} before training{after}"))
    if facts:
        facts += [(f"Overlap with {each.name}", str(each)) for each in run.contamination]
    if run.reward is not None:
        facts.append(("Training reward", f"{run.reward:.3f} in the latest step"))
    elif run.loss is not None:
        facts.append(("Training loss", f"{run.loss:.3f} in the latest step"))
    if measured := next((each for each in reversed(run.attempts) if each.peak_gib), None):
        what = "in tensors" if measured.peak_of == "tensors" else "for the whole process, on a CPU"
        predicted = (
            f"; the ledger gave {measured.predicted_peak_gib:.2f} GiB in tensors"
            if measured.predicted_peak_gib is not None
            else ""
        )
        facts.append(("Peak memory", f"{measured.peak_gib:.2f} GiB {what}{predicted}"))
    if run.seconds_left:
        facts.append(("Time left", f"about {span(run.seconds_left)}"))
    facts.append(("Cost", _spent(run)))
    if not run.delivered:
        facts.append(("Store", run.store))
    print_table(screen, facts)
    if run.delivered and run.has_result:
        print_text(screen, f"\nThe result is in {run.output_dir}")
        if run.publication and run.publication.url:
            print_text(screen, f"It is on the Hub at {run.publication.url}")
            for name in run.publication.withheld:
                print_text(screen, f"{name} holds a secret, so it is not there.", "yellow")
    elif run.replaced_by:
        replaced = f"Run {run.replaced_by} has replaced its result in {run.output_dir}."
        print_text(screen, f"\n{replaced} `orchestrate fetch {run.id} --to FOLDER` gets it.")
    elif run.held_back and run.state == "succeeded":
        print_text(screen, f"\n`orchestrate fetch {run.id} --to FOLDER` gets its result.")
    elif run.state == "cancelled":
        print_text(screen, f"\n`orchestrate resume {run.id}` continues it.")
    elif run.at_rest and run.state != "succeeded":
        print_text(screen, f"\n`orchestrate why {run.id}` says what mends it.")
    if run.cause != "adopted" and not run.undeleted and any(each.cleanup == "terminating" for each in run.attempts):
        print_text(screen, "Its machine is being deleted.", "yellow")


def show_explanation(screen: Console, why: Explanation) -> None:
    _warn_of_machines(screen, why)
    verdict = f"{why.state} ({why.cause.replace('_', ' ')})" if why.cause and why.cause != why.state else why.state
    print_text(screen, f"Run {why.id} {verdict if why.cause else 'is going'}. {why.summary}", _style(why))
    if why.evidence:
        print_text(screen, why.evidence)
    ended = [each for each in why.attempts if each.end_reason and each.end_reason != "succeeded"]
    if ended:
        screen.print()
        rows = [
            (str(each.number), each.label, dollars(each.usd), _ending(each), each.evidence.partition("\n")[0])
            for each in ended[-ATTEMPTS_EXPLAINED:]
        ]
        print_table(screen, rows, ("#", "offer", "cost", "ended", "evidence"), right=[2])
    screen.print()
    facts = [("Cost", _spent(why))]
    facts += [("Lost", f"{dollars(why.lost_usd)} on attempts that saved nothing")] * bool(why.lost_usd)
    print_table(screen, [*facts, ("Saved", f"step {why.saved_step}" if why.saved_step else "nothing")])
    print_text(screen, f"\n{why.advice}")
    if why.command:
        screen.print(printable(f"  {why.command}"), soft_wrap=True)


def progress(run: RunStatus) -> str:
    return f"{run.step}/{run.total_steps}" if run.total_steps else str(run.step)


def _title(score: str) -> str:
    kind, _, reward = score.partition("/")
    if reward:
        return f"  {reward}"
    return "Regression loss" if kind == "regression_loss" else f"Held-out {kind.replace('_', ' ')}"


def cost(run: RunStatus) -> str:
    return dollars(run.usd) + (" (rehearsal)" if run.rehearsal else "")


def _spent(run: RunStatus | Explanation) -> str:
    if run.rehearsal:
        return f"REHEARSAL: nothing was rented. This machine's time at these prices is {dollars(run.usd)}."
    overrun = f", of which {dollars(run.overrun_usd)} is overrun: a machine could not be deleted in time"
    return dollars(run.usd) + overrun * bool(run.overrun_usd)


def _ending(attempt: AttemptStatus) -> str:
    return (attempt.end_reason or "").replace("_", " ")


def _attempt_row(attempt: AttemptStatus) -> tuple[str, ...]:
    trained = attempt.last_step > attempt.resumed_from
    return (
        str(attempt.number),
        attempt.label,
        rate(attempt.usd_per_hour),
        f"{attempt.resumed_from + 1}-{attempt.last_step}" if trained else "none",
        span(((attempt.ended_at or datetime.now(UTC)) - attempt.started_at).total_seconds()),
        dollars(attempt.usd),
        _ending(attempt),
    )


def _warn_of_machines(screen: Console, run: RunStatus | Explanation) -> None:
    for warning in run.undeleted:
        print_text(screen, warning, "bold red")


def _style(run: RunStatus | Explanation) -> str:
    return "bold yellow" if run.undeleted else _STYLES.get(run.state, "bold")

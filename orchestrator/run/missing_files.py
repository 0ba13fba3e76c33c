"""What a command says when the files that it needs have left a run's store. No I/O."""

from orchestrator.base.errors import BadInput, Mistake
from orchestrator.run.run import Run


def removal_mistake(run: Run) -> Mistake | None:
    """Say when a run was removed, and where its result may still be. None if it was not."""
    if not run.removed:
        return None
    places = [run.output_dir] if run.delivered and not run.replaced_by else []
    url = published_url(run)
    if url:
        places.append(url)
    fix = f"its result was put in {' and '.join(places)}" if places else "launch its job again"
    return Mistake(f"run {run.id} was removed {run.removed.when}, so its files are no longer in the store", fix)


def require_files(run: Run) -> None:
    """Raise `BadInput` if a run was removed."""
    mistake = removal_mistake(run)
    if mistake:
        raise BadInput(mistake)


def require_unexpired(run: Run, what: str, fix: str) -> None:
    """Raise `BadInput` if `what`, which is some of a run's checkpoints or data, is no longer kept."""
    require_files(run)
    if run.expired:
        problem = f"{what} of run {run.id} expired {run.expired.when}"
        raise BadInput(Mistake(problem, f"{fix}; keep_for in config.yaml says how long they are kept"))


def published_url(run: Run) -> str | None:
    """Give the address on the Hub to which a run's result was pushed, if it was."""
    publication = run.latest_publication
    return publication.url if publication else None

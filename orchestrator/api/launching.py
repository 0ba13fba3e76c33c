"""Starting a run, and starting one again."""

from collections.abc import Iterable

from orchestrator.job.load import JobPath
from orchestrator.job.overrides import Overrides
from orchestrator.run.status import RunStatus, status_of
from orchestrator.store.records import Drill, utc_now
from orchestrator.submit.launching import DryRun, Review, launch_run, preview_launch
from orchestrator.submit.resuming import resume_run


def launch(
    job: JobPath,
    overrides: Overrides = (),
    *,
    rehearse: bool = False,
    remote: bool | None = None,
    preempt_at: Iterable[int] = (),
    kill_at: Iterable[int] = (),
    review: Review | None = None,
) -> RunStatus:
    """Start a run on the best offer that can be launched, and return without waiting for it.

    `remote` chooses the controller. By default it is config.yaml's, but what trains on this computer stays here.
    A job with stages is launched by `pipeline`.
    """
    drills = Drill.at(preempt_at, kill_at)
    run = launch_run(job, overrides, rehearsal=rehearse, remote=remote, drills=drills, review=review)
    return status_of(run, utc_now())


def dry_run(job: JobPath, overrides: Overrides = (), *, rehearse: bool = False, remote: bool | None = None) -> DryRun:
    """Check and plan as `launch` does, and show what it would send. Nothing is stored or rented."""
    return preview_launch(job, overrides, rehearsal=rehearse, remote=remote)


def resume(
    run: str,
    overrides: Overrides = (),
    *,
    review: Review | None = None,
    as_launched: bool = False,
    new_code: bool = False,
    remote: bool | None = None,
) -> RunStatus:
    """Continue a failed, cancelled or stopped run from its newest checkpoint.

    One that is active carries on, with the credentials of this process. If the job's files have changed since the
    launch, it is refused, unless `as_launched` asks for the copies in the store, or `new_code` for the user's code
    as it is now. If `run` is the address of a run's store, that run is taken over, and its former controller stands
    down. `remote` moves a run to the remote controller, or with False to this computer's.

    A run that has succeeded is trained further if the overrides raise `train.steps` or `train.epochs`. That makes a
    new run, which is returned.
    """
    resumed = resume_run(run, overrides, remote=remote, review=review, as_launched=as_launched, new_code=new_code)
    return status_of(resumed, utc_now())

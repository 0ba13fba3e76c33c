"""Starting, following and ending pipelines: jobs that have `stages`."""

from collections.abc import Callable, Iterable, Iterator

from orchestrator.base.errors import BadInput, Mistake
from orchestrator.control.client import ControllerClient
from orchestrator.control.clients import Clients
from orchestrator.job.load import JobFile, JobPath, load_job
from orchestrator.job.overrides import Overrides, as_texts
from orchestrator.market.accounts import owner
from orchestrator.store.records import Drill, utc_now
from orchestrator.workflows.pipelines.draft import PipelineDraft, draft_pipeline, find_open_twin, start_pipeline
from orchestrator.workflows.pipelines.plan import PipelinePlan
from orchestrator.workflows.pipelines.preview import pipeline_trains_here, preview_pipeline
from orchestrator.workflows.pipelines.record import Pipeline, Pipelines
from orchestrator.workflows.pipelines.requests import CancelPipeline
from orchestrator.workflows.pipelines.workflow import PipelineStatus, PipelineWorkflow


def pipeline(
    job: JobPath,
    overrides: Overrides = (),
    *,
    rehearse: bool = False,
    remote: bool | None = None,
    preempt_at: Iterable[int] = (),
    kill_at: Iterable[int] = (),
    review: Callable[[PipelinePlan], None] | None = None,
) -> PipelineStatus:
    """Launch the stages that no earlier launch has finished, and return without waiting for them.

    If a pipeline with the same stages is going, that one is returned. A drill is for each stage that has its step.
    """
    return _launch(job, overrides, Drill.at(preempt_at, kill_at), review, rehearse=rehearse, remote=remote)


def pipeline_resume(
    pipeline: str, overrides: Overrides = (), *, review: Callable[[PipelinePlan], None] | None = None
) -> PipelineStatus:
    """Launch the job of a pipeline that has not succeeded again, as it is now, with its overrides and these."""
    _, found = _find(pipeline, refreshed=True)
    if found.result:
        fix = f"get its result with `orchestrate fetch {found.id}`, or train its last run further: {found.result}"
        raise BadInput(Mistake(f"{found.id} has succeeded already", fix))
    if found.output_dir is None:
        raise BadInput(Mistake(f"{found.id} is a schedule's", "start a night with `orchestrate schedule run NAME`"))
    if found.remote and found.launched_on != owner():
        raise BadInput(Mistake(f"the job of {found.id} is on another computer", "launch your own copy of it"))
    texts = (*found.overrides, *as_texts(overrides))
    return _launch(found.job_file, texts, (), review, rehearse=found.rehearsal, remote=found.remote)


def pipeline_plan(job: JobPath, overrides: Overrides = ()) -> PipelinePlan:
    """Give each stage's best offer and the total, as `plan` does for one run. Raises `NoOffer` if they don't fit."""
    return preview_pipeline(_load(job, overrides))


def pipeline_dry_run(
    job: JobPath, overrides: Overrides = (), *, rehearse: bool = False, remote: bool | None = None
) -> PipelinePlan:
    """Check and price as `pipeline` does, with the offers that can be launched. Nothing is stored or rented."""
    return _draft(job, overrides, (), rehearse=rehearse, remote=remote)[1].plan


def pipeline_status(pipeline: str) -> PipelineStatus:
    """Describe a pipeline. `pipeline` is its id or its job's name, as it is for every function here."""
    client, found = _find(pipeline, refreshed=True)
    return PipelineWorkflow(client.database, found).status(utc_now())


def pipeline_watch(pipeline: str) -> Iterator[PipelineStatus]:
    """Yield a pipeline's status a few times a second, until it has ended.

    The result of a remote controller's pipeline is then fetched, if this computer has launched it.
    """
    client, found = _find(pipeline, refreshed=True)
    while not found.ended_at:
        yield PipelineWorkflow(client.database, found).status(utc_now())
        client.pause()
        found = Pipelines(client.database).get(found.id)
    last = client.database.get(found.current)
    if last.at_rest:
        *_, last = client.follow(last.id)  # Until its machine is deleted.
    is_here = last.delivered and not last.replaced_by and last.output_dir == found.output_dir
    if found.result and found.output_dir and found.launched_on == owner() and not is_here:
        undelivered = PipelineWorkflow(client.database, found).deliver()
        found = found.but(message=found.message or undelivered)
    yield PipelineWorkflow(client.database, found).status(utc_now())


def pipeline_cancel(pipeline: str, *, now: bool = False) -> PipelineStatus:
    """Have its stage save and stop, or with `now` delete its machine. This does not wait for either."""
    client, found = _find(pipeline, refreshed=False)
    current = client.database.get(found.current)
    if pipeline == found.name and not client.database.is_own(current):
        problem = f"you have no pipeline called {found.name}, and {current.launched_by} has"
        raise BadInput(Mistake(problem, f"if you mean theirs, name it by its id: {found.id}"))
    client.submit(CancelPipeline(pipeline=found.id, now=now))
    return pipeline_status(found.id)


def _launch(
    job: JobPath,
    overrides: Overrides,
    drills: tuple[Drill, ...],
    review: Callable[[PipelinePlan], None] | None,
    *,
    rehearse: bool,
    remote: bool | None,
) -> PipelineStatus:
    client, draft = _draft(job, overrides, drills, rehearse=rehearse, remote=remote)
    twin = find_open_twin(Pipelines(client.database), draft)
    if twin:
        return pipeline_status(twin.id)
    if review:
        review(draft.plan)
    return pipeline_status(start_pipeline(client, draft))


def _load(job: JobPath, overrides: Overrides) -> JobFile:
    source = load_job(job, overrides)
    if not source.stages:
        raise BadInput(source.mistake("stages", "is missing", "add it, or launch the job as one run"))
    return source


def _draft(
    job: JobPath, overrides: Overrides, drills: tuple[Drill, ...], *, rehearse: bool, remote: bool | None
) -> tuple[ControllerClient, PipelineDraft]:
    texts = as_texts(overrides)
    source = _load(job, texts)
    client = Clients().choose(remote, trains_here=pipeline_trains_here(source, rehearsal=rehearse))
    if client.has_database:
        client.refreshed()
    return client, draft_pipeline(source, texts, client, rehearsal=rehearse, drills=drills)


def _find(reference: str, *, refreshed: bool) -> tuple[ControllerClient, Pipeline]:
    clients = Clients()
    found = Pipelines(clients.view(refreshed=refreshed)).require(reference)
    return clients.choose(found.remote), found

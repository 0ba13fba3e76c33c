"""A pipeline before it is started: each stage checked and priced, and its run made."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from orchestrator.base.errors import BadInput, Mistake, NoOffer
from orchestrator.base.progress import progress_scope, report
from orchestrator.base.wording import dollars
from orchestrator.catalog.offer import LOCAL
from orchestrator.control.client import ControllerClient, Needs
from orchestrator.job.load import JobFile, refuse
from orchestrator.job.paths import output_folder
from orchestrator.market.binding import Binding
from orchestrator.planning.examine import ExaminedJob
from orchestrator.planning.placement.plan import Plan
from orchestrator.results.delivery import result_prefixes
from orchestrator.run.run import Run
from orchestrator.store.base import StoreUnavailable
from orchestrator.store.manifests import StoredFolder, is_complete
from orchestrator.store.opening import below
from orchestrator.store.records import Drill, utc_now
from orchestrator.store.run_store import TASK
from orchestrator.submit.preflight import find_drill_mistakes
from orchestrator.submit.prepare import Prepared, Preparer, new_id
from orchestrator.submit.pricing import this_month
from orchestrator.workflows.pipelines.plan import PipelinePlan, own_budget, plan_pipeline
from orchestrator.workflows.pipelines.record import PREFIX, Pipeline, Pipelines, Stage
from orchestrator.workflows.pipelines.requests import AddPipeline
from orchestrator.workflows.pipelines.stages import CheckedStage, check_stages


@dataclass(frozen=True)
class PipelineDraft:
    """A pipeline that is checked and priced, and not stored yet."""

    pipeline: Pipeline
    plan: PipelinePlan
    stages: list[CheckedStage]
    prepared: dict[str, Prepared]
    """By name, the stages that are not finished."""
    preparer: Preparer

    @property
    def request(self) -> AddPipeline:
        return AddPipeline(pipeline=self.pipeline, runs=tuple(prepared.run for prepared in self.prepared.values()))

    @property
    def needs(self) -> Needs:
        needs = Needs.of(self.request.runs)
        if self.pipeline.rehearsal:
            return needs
        stores = [*needs.stores, *(stage.earlier.store_url for stage in self.stages if stage.earlier)]
        if self.pipeline.hub_repo:
            stores.append("hf://")
        return needs._replace(stores=tuple(stores))

    @progress_scope()
    def store_bundles(self) -> None:
        """Write the bundle of each new stage to the store."""
        for number, stage in enumerate(self.stages):
            report("Sending the stages to the store", number / len(self.stages))
            if stage.work == "new":
                self.preparer.store(self.prepared[stage.name])


def draft_pipeline(
    source: JobFile,
    overrides: tuple[str, ...],
    client: ControllerClient,
    *,
    rehearsal: bool,
    drills: tuple[Drill, ...] = (),
    scheduled: bool = False,
    scheduled_by: str | None = None,
) -> PipelineDraft:
    """Check and price every stage, and store nothing.

    A `scheduled` pipeline takes up only finished stages, always trains its last, and leaves its result to the gate.
    """
    preparer = Preparer(client, rehearsal=rehearsal, held_back=True, scheduled_by=scheduled_by)
    # Weights are copied within one store, and a stage that rents is the choosier.
    renting = (stage for stage in source.stages if stage.job.resources.providers != (LOCAL,))
    store_url = preparer.store_url = preparer.choose_store(next(renting, source.stages[0])).store_url
    stages = check_stages(
        source,
        lambda stage, model: preparer.check(stage, model=model),
        partial(_usable_runs, preparer, rehearsal=rehearsal, only_finished=scheduled),
        repeats_last=scheduled,
    )
    for stage in stages:
        workload = stage.checked.examined.workload
        if workload.total_steps == max(other.checked.examined.workload.total_steps for other in stages):
            refuse(find_drill_mistakes(drills, workload, rehearsal=rehearsal))

    prepared: dict[str, Prepared] = {}

    def price(stage: CheckedStage, examined: ExaminedJob) -> Plan:
        job = examined.workload.job
        own_drills = drills if rehearsal or job.resources.providers == (LOCAL,) else ()
        prepared[stage.name] = preparer.plan(
            stage.checked._replace(examined=examined), overrides, own_drills, stage.saved_step
        )
        return prepared[stage.name].plan

    now = utc_now()
    plan = plan_pipeline(source, stages, price, now).but(rehearsal=rehearsal)
    _require_room_in_the_month(plan, preparer)
    runs = _chain(stages, prepared, store_url)
    prepared = {name: prepared[name]._replace(run=runs[name]) for name in prepared}
    first = next((stage.run for stage in prepared.values()), None)
    last = stages[-1].checked.examined.source
    pipeline = Pipeline(
        id=f"{PREFIX}{new_id()[:6]}",
        name=plan.name,
        job_file=str(source.path.absolute()),
        overrides=overrides,
        stages=_stage_records(stages, plan),
        budget=plan.budget,
        deadline=plan.deadline,
        rehearsal=rehearsal,
        output_dir=None if scheduled else str(output_folder(last.job, last.folder)),
        hub_repo=last.job.output.hub_repo,
        private=last.job.output.private,
        created_at=now,
        current=first.id if first else stages[-1].run_id,
        remote=bool(client.team_store),
        launched_on=preparer.accounts.owner if client.team_store else None,
    )
    return PipelineDraft(_bound(pipeline, preparer, store_url), plan, stages, prepared, preparer)


def start_pipeline(client: ControllerClient, draft: PipelineDraft) -> str:
    """Store a draft's stages and queue them. Returns the pipeline's id."""
    client.greet()
    draft.store_bundles()
    client.submit(draft.request, draft.needs)
    return draft.pipeline.id


def find_open_twin(pipelines: Pipelines, draft: PipelineDraft) -> Pipeline | None:
    """Find the open pipeline that is running these very stages.

    Raises `BadInput` if a stage is being trained, and following that would not give what was asked for.
    """
    going = next((stage for stage in draft.stages if stage.work == "running"), None)
    if going is None or going.earlier is None:
        return None
    holder = next((pipeline for pipeline in pipelines.open() if pipeline.id == going.earlier.pipeline), None)
    if holder and not holder.cancelled and _terms(holder) == _terms(draft.pipeline):
        return holder
    owner = holder.id if holder else going.run_id
    problem = f"run {owner} is still training stage {going.name}, outside any pipeline"
    if holder:
        how = "and is being cancelled" if holder.cancelled else "with other stages or limits"
        problem = f"{owner} is still at work on stage {going.name}, {how}"
    fix = f"wait for it, or run `orchestrate cancel {owner}`"
    if not pipelines.database.is_own(going.earlier):
        fix = f"wait for it, or ask {going.earlier.launched_by} to cancel it"
    raise BadInput(Mistake(problem, f"{fix}; this command then goes on from there"))


def _terms(pipeline: Pipeline) -> object:
    stages = [(stage.run, stage.gate, stage.most_usd) for stage in pipeline.stages]
    return stages, pipeline.budget, pipeline.deadline is None, pipeline.output_dir, pipeline.hub_repo, pipeline.private


def _usable_runs(preparer: Preparer, key: str, *, rehearsal: bool, only_finished: bool) -> list[Run]:
    """List the runs for a stage's work that this launch could take up."""
    client = preparer.client
    usable = []
    for run in Pipelines(client.database).runs_for_key(key) if client.has_database else ():
        if run.rehearsal != rehearsal or run.removed or run.cause == "adopted":
            continue
        if run.state == "succeeded":
            is_usable = _is_in_its_store(run, preparer)
        else:
            is_usable = not only_finished and (not run.at_rest or _can_be_resumed(run, preparer))
        if is_usable:
            usable.append(run)
    return usable


def _can_be_resumed(run: Run, preparer: Preparer) -> bool:
    is_in_this_store = run.store_url == below(preparer.store_url or "", run.id)
    # This launch's logins would replace those that a colleague's machine has yet to be deleted with.
    is_free = run.settled or preparer.client.database.is_own(run)
    return is_in_this_store and is_free and _is_in_its_store(run, preparer)


def _is_in_its_store(run: Run, preparer: Preparer) -> bool:
    """Tell whether the store still has a run's result, or if it has none its bundle."""
    store = preparer.accounts.store(run.store_url)
    try:
        results = [StoredFolder(store, prefix, run.fingerprint) for prefix in result_prefixes(run, store)]
        return all(map(is_complete, results)) if results else store.get(TASK) is not None
    except StoreUnavailable:
        # A folder that is not there has been deleted. A bucket that does not answer is no reason to pay twice.
        if run.store_url.startswith("file:"):
            return False
        raise


def _chain(stages: Sequence[CheckedStage], prepared: dict[str, Prepared], store_url: str) -> dict[str, Run]:
    """Give each stage's run the id that the next stage knows it by, and say where it finds its weights."""
    runs: dict[str, Run] = {}
    before: Run | None = None
    for stage in stages:
        if stage.name in prepared:
            run = prepared[stage.name].run
            run = run.but(
                id=stage.run_id, store_url=below(store_url, stage.run_id), stage=stage.name, work_key=stage.key
            )
            model = run.workload.model
            if before and model and model.earlier_run:
                earlier_run = model.earlier_run.but(has_base=bool(model.adapter) and before.has_model_in_bundle)
                workload = run.workload.but(model=model.but(earlier_run=earlier_run))
                run = run.but(workload=workload, awaits_weights=before.state != "succeeded")
            runs[stage.name] = run
        before = runs.get(stage.name, stage.earlier)
    return runs


def _stage_records(stages: Sequence[CheckedStage], plan: PipelinePlan) -> tuple[Stage, ...]:
    records = []
    for index, stage in enumerate(stages):
        later = [planned.plan.candidates[0] for planned in plan.stages[index + 1 :] if planned.plan]
        record = Stage(
            name=stage.name,
            run=stage.run_id,
            gate=stage.gate,
            reused=stage.work == "finished",
            attempts_before=len(stage.earlier.attempts) if stage.earlier else 0,
            most_usd=own_budget(stage, plan.budget),
            later_stages_usd=sum(offer.needed_usd for offer in later),
            later_stages_s=3600 * sum(offer.hours for offer in later),
        )
        records.append(record)
    return tuple(records)


def _bound(pipeline: Pipeline, preparer: Preparer, store_url: str) -> Pipeline:
    """Copy a pipeline with the accounts of this shell. A remote controller is sent them."""
    if pipeline.remote:
        return pipeline
    binding = Binding.of(preparer.accounts, (), store_url, ())
    if pipeline.hub_repo and not pipeline.rehearsal:
        binding = binding.but(needs=(*binding.needs, "HF_TOKEN"))
    return pipeline.but(binding=binding)


def _require_room_in_the_month(plan: PipelinePlan, preparer: Preparer) -> None:
    month = this_month(preparer.accounts, preparer.client) if plan.rents else None
    if month and plan.total_usd > month.budget - month.spent:
        problem = f"The stages would cost about {dollars(plan.total_usd)}, and {month}."
        raise NoOffer(problem, "Raise monthly_budget in config.yaml.")

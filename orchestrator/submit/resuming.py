"""Starts a run again from its checkpoint, if its job still is what was launched."""

from pathlib import Path

from orchestrator.base.errors import BadInput, Mistake
from orchestrator.control.client import ControllerClient, Needs
from orchestrator.control.clients import Clients
from orchestrator.control.requests import Restart, ResumeRun
from orchestrator.job.load import JobFile, override_job, refuse
from orchestrator.job.overrides import Overrides, as_texts
from orchestrator.job.paths import output_folder
from orchestrator.market.accounts import Accounts
from orchestrator.run.events import CodeReplaced
from orchestrator.run.missing_files import require_files
from orchestrator.run.run import Run
from orchestrator.store.manifests import checkpoints
from orchestrator.store.records import utc_now
from orchestrator.submit.adoption import (
    FoundRun,
    adopt,
    find_adoption_mistakes,
    find_run_in_store,
    find_unseen_machines,
    is_store_address,
)
from orchestrator.submit.launching import Review
from orchestrator.submit.new_code import NewCode, find_new_code, restore_recorded_code, store_new_code
from orchestrator.submit.preflight import changed_since_launch, find_launch_mistakes, find_resume_mistakes
from orchestrator.submit.prepare import for_controller, plan_launch
from orchestrator.submit.pricing import trains_here, with_past_runs
from orchestrator.submit.store_choice import choose_store
from orchestrator.submit.training_further import asks_for_more_steps, train_further


def resume_run(
    reference: str,
    overrides: Overrides,
    *,
    remote: bool | None,
    review: Review | None,
    as_launched: bool,
    new_code: bool,
) -> Run:
    """Resume the run that `reference` names, and take it over first if its controller is not the one that is wanted.

    A run that has succeeded, and is given more steps, goes on as a new run.
    """
    overrides = as_texts(overrides)
    accounts = Accounts()
    client, found = _find(reference, accounts, remote)
    run = found.run
    require_files(run)
    source = override_job(run.job, Path(run.job_file), overrides)
    if new_code:
        _require_a_pause(run, as_launched=as_launched)
    if asks_for_more_steps(run, source):
        return train_further(run, source, overrides, accounts, client, review)
    mistakes = list(find_resume_mistakes(run, source, adopting=not found.is_ours))
    # Under a remote controller, the logins of whoever resumes a run take the place of all that it has.
    if not found.is_ours or (run.remote and not run.settled):
        mistakes += find_adoption_mistakes(run, source, accounts, client)
    refuse(mistakes)
    if run.remote:
        refuse(find_unseen_machines(run, accounts))

    restart = None
    if run.at_rest and run.state != "succeeded":
        store = accounts.store(run.store_url)
        restore_recorded_code(run, store)
        mended = find_new_code(run, store) if new_code else None
        if not (as_launched or new_code):
            refuse(changed_since_launch(run, store))
        restart = _plan_the_rest(run, source, accounts, client, review)
        if mended:
            store_new_code(run, store, mended.code)
            restart = _with_new_code(restart, run, mended)
        if found.is_ours and run.remote and run.launched_on != accounts.owner:
            restart = restart.but(output_dir=None)

    client.greet()
    adopted = None if found.is_ours else for_controller(adopt(run, source, accounts), client, accounts)
    run = adopted or run
    if restart:
        run = run.but(workload=restart.workload, providers=restart.providers)
    binding = for_controller(run, client, accounts).binding
    request = ResumeRun(run=run.id, resumes=run.resumes, binding=binding, restart=restart, adopted=adopted)
    client.submit(request, Needs.of([run]))
    return client.database.get(run.id)


def _require_a_pause(run: Run, *, as_launched: bool) -> None:
    """Raise `BadInput` unless the run can be given new code."""
    if as_launched:
        raise BadInput(Mistake("is given as well as --as-launched", "keep one of them", "--new-code"))
    if not run.at_rest:
        raise BadInput(
            Mistake(f"run {run.id} is still going", f"first run `orchestrate cancel {run.id}`", "--new-code")
        )
    if run.state == "succeeded":
        raise BadInput(Mistake(f"run {run.id} has succeeded already", "leave it out", "--new-code"))


def _with_new_code(restart: Restart, run: Run, mended: NewCode) -> Restart:
    event = CodeReplaced(
        at=utc_now(),
        step=run.saved_step,
        files=mended.changed_files,
        old_fingerprint=run.workload.code_fingerprint,
        new_fingerprint=mended.code.fingerprint,
    )
    workload = restart.workload.but(code_fingerprint=event.new_fingerprint, sent=mended.code.summary)
    return restart.but(workload=workload, new_code=event, work_key=mended.work_key)


def _find(reference: str, accounts: Accounts, remote: bool | None) -> tuple[ControllerClient, FoundRun]:
    """Find the run, and the controller that is to drive it. A run stays with the one that it has, unless told."""
    clients = Clients()
    if is_store_address(reference):
        found = find_run_in_store(reference, accounts, clients.view())
    else:
        found = FoundRun(clients.find_to_change(reference)[1], is_ours=True)
    run = found.run
    if not found.is_ours:
        return clients.choose(remote, trains_here=trains_here(run.job, rehearsal=run.rehearsal)), found
    if remote in {None, run.remote}:
        return clients.choose(run.remote), found
    return clients.choose(remote), FoundRun(run, is_ours=False)


def _plan_the_rest(
    run: Run, source: JobFile, accounts: Accounts, client: ControllerClient, review: Review | None
) -> Restart:
    """Check and price the steps that are left."""
    workload = with_past_runs(run.workload.but(job=source.job), client)
    environment = accounts.environment
    refuse(
        find_launch_mistakes(source, workload, environment, client, rehearsal=run.rehearsal, held_back=run.held_back)
    )
    store_choice = choose_store(source, accounts, client, rehearsal=run.rehearsal, pinned_url=run.store_url)
    saved = checkpoints(accounts.store(run.store_url))
    saved_step = saved[0].step if saved else 0
    now = utc_now()
    done = run.without_hold(now).progress(saved_step, now)
    plan = plan_launch(
        workload, store_choice, accounts, client, done, rehearsal=run.rehearsal, takes_renewals=run.takes_renewals
    )
    if run.pipeline:
        note = f"This is stage {run.stage} alone. Afterwards, `orchestrate resume {run.pipeline}` does the rest."
        plan = plan.but(notes=(*plan.notes, note))
    if review:
        review(plan)
    output_dir = str(output_folder(source.job, source.folder))
    return Restart(workload=workload, providers=store_choice.providers, output_dir=output_dir)

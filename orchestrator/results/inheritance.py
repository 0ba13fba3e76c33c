"""Copies a run's result into the bundle of a run that starts from it.

A machine's token opens its own run alone, so the weights are copied, within the store.
"""

from pathlib import PurePosixPath

from orchestrator.base.errors import OrchestrateError
from orchestrator.model.folder import is_model_file
from orchestrator.results.delivery import result_prefixes
from orchestrator.run.run import Run
from orchestrator.store.base import Store
from orchestrator.store.manifests import DamagedFolder, StoredFolder, copy_folder
from orchestrator.store.run_store import ADAPTER, MODEL


class NotInherited(OrchestrateError):
    """The earlier run's result is not in its store as it was saved."""


def inherit_weights(run: Run, store: Store, earlier: Run, earlier_store: Store) -> None:
    """Fill a run's bundle with the model and the adapter that it has from `earlier`. It can be repeated."""
    model = run.workload.model
    assert model, "a command starts from no run"
    assert model.earlier_run, "its model is a run's result"
    if earlier.removed:
        raise NotInherited(f"run {earlier.id} was removed {earlier.removed.when}")
    *merged, result = result_prefixes(earlier, earlier_store)
    if model.earlier_run.merged and not merged:
        problem = f"the merge of run {earlier.id} is not in its store"
        raise NotInherited(f"{problem}; `orchestrate publish {earlier.id}` repeats it")
    prefixes = {ADAPTER if model.adapter else MODEL: merged[0] if model.earlier_run.merged else result}
    if model.earlier_run.has_base:
        prefixes[MODEL] = MODEL
    try:
        for target, source in prefixes.items():
            copy_folder(
                StoredFolder(earlier_store, source, earlier.fingerprint),
                StoredFolder(store, target, run.fingerprint),
                only=lambda name: "/" not in name and is_model_file(PurePosixPath(name)),
            )
    except DamagedFolder as damage:
        raise NotInherited(f"the result of run {earlier.id} can't be used: {damage}") from None

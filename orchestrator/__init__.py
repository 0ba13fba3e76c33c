"""Fine-tune language models on the cheapest GPU that fits, and survive losing it.

The names here are the Python API. Each is imported on first use, because the command starts through this file.
"""

from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from orchestrator.api.checks import check as check
    from orchestrator.api.checks import data_dropped as data_dropped
    from orchestrator.api.checks import data_preview as data_preview
    from orchestrator.api.controller import controller as controller
    from orchestrator.api.controller import install_controller as install_controller
    from orchestrator.api.controller import uninstall_controller as uninstall_controller
    from orchestrator.api.judging import Scorecard as Scorecard
    from orchestrator.api.judging import chat as chat
    from orchestrator.api.judging import evaluate as evaluate
    from orchestrator.api.judging import try_prompts as try_prompts
    from orchestrator.api.launching import dry_run as dry_run
    from orchestrator.api.launching import launch as launch
    from orchestrator.api.launching import resume as resume
    from orchestrator.api.pipelines import pipeline as pipeline
    from orchestrator.api.pipelines import pipeline_cancel as pipeline_cancel
    from orchestrator.api.pipelines import pipeline_dry_run as pipeline_dry_run
    from orchestrator.api.pipelines import pipeline_plan as pipeline_plan
    from orchestrator.api.pipelines import pipeline_resume as pipeline_resume
    from orchestrator.api.pipelines import pipeline_status as pipeline_status
    from orchestrator.api.pipelines import pipeline_watch as pipeline_watch
    from orchestrator.api.planning import ledger as ledger
    from orchestrator.api.planning import offers as offers
    from orchestrator.api.planning import plan as plan
    from orchestrator.api.reports import report as report
    from orchestrator.api.results import fetch as fetch
    from orchestrator.api.results import metrics as metrics
    from orchestrator.api.results import publish as publish
    from orchestrator.api.results import write_tensorboard as write_tensorboard
    from orchestrator.api.runs import RunList as RunList
    from orchestrator.api.runs import cancel as cancel
    from orchestrator.api.runs import execute as execute
    from orchestrator.api.runs import logs as logs
    from orchestrator.api.runs import runs as runs
    from orchestrator.api.runs import search_runs as search_runs
    from orchestrator.api.runs import status as status
    from orchestrator.api.runs import wait as wait
    from orchestrator.api.runs import watch as watch
    from orchestrator.api.runs import why as why
    from orchestrator.api.schedules import schedule_add as schedule_add
    from orchestrator.api.schedules import schedule_history as schedule_history
    from orchestrator.api.schedules import schedule_list as schedule_list
    from orchestrator.api.schedules import schedule_next as schedule_next
    from orchestrator.api.schedules import schedule_pause as schedule_pause
    from orchestrator.api.schedules import schedule_remove as schedule_remove
    from orchestrator.api.schedules import schedule_resume as schedule_resume
    from orchestrator.api.schedules import schedule_run as schedule_run
    from orchestrator.api.schedules import schedule_wait as schedule_wait
    from orchestrator.api.shipping import export_gguf as export_gguf
    from orchestrator.api.shipping import serve as serve
    from orchestrator.api.sweeps import compare as compare
    from orchestrator.api.sweeps import sweep as sweep
    from orchestrator.api.sweeps import sweep_cancel as sweep_cancel
    from orchestrator.api.sweeps import sweep_plan as sweep_plan
    from orchestrator.api.sweeps import sweep_status as sweep_status
    from orchestrator.api.sweeps import sweep_watch as sweep_watch
    from orchestrator.base.errors import BadInput as BadInput
    from orchestrator.base.errors import Mistake as Mistake
    from orchestrator.base.errors import NoOffer as NoOffer
    from orchestrator.base.errors import OrchestrateError as OrchestrateError
    from orchestrator.catalog.offer import Offer as Offer
    from orchestrator.catalog.offer import Offers as Offers
    from orchestrator.control.execution import Executed as Executed
    from orchestrator.control.execution import NotExecuted as NotExecuted
    from orchestrator.control.process.service import Service as Service
    from orchestrator.convert.converted import Converted as Converted
    from orchestrator.convert.importing import init_from as init_from
    from orchestrator.convert.skypilot.files import export_skypilot as export_skypilot
    from orchestrator.daemon.visit import schedule_visit as schedule_visit
    from orchestrator.job.starter import init as init
    from orchestrator.job.starter import job_schema as job_schema
    from orchestrator.planning.checks.data import DroppedRow as DroppedRow
    from orchestrator.planning.checks.data import Overlap as Overlap
    from orchestrator.planning.checks.data import PreviewedRow as PreviewedRow
    from orchestrator.planning.checks.data import data_overlap as data_overlap
    from orchestrator.planning.checks.finding import Finding as Finding
    from orchestrator.planning.checks.job import Check as Check
    from orchestrator.planning.memory.ledger import Ledger as Ledger
    from orchestrator.planning.placement.plan import Plan as Plan
    from orchestrator.planning.replay.simulation import Simulation as Simulation
    from orchestrator.planning.replay.simulation import simulate as simulate
    from orchestrator.reports.documents import render as render
    from orchestrator.reports.summary import Report as Report
    from orchestrator.results.delivery import Fetched as Fetched
    from orchestrator.results.exporting import Exported as Exported
    from orchestrator.results.logs import LogLine as LogLine
    from orchestrator.results.talking import Chat as Chat
    from orchestrator.results.talking import Tryout as Tryout
    from orchestrator.run.explanation import Explanation as Explanation
    from orchestrator.run.status import AttemptStatus as AttemptStatus
    from orchestrator.run.status import RunStatus as RunStatus
    from orchestrator.store.records import Publication as Publication
    from orchestrator.submit.launching import DryRun as DryRun
    from orchestrator.upkeep.doctor import Diagnosis as Diagnosis
    from orchestrator.upkeep.doctor import doctor as doctor
    from orchestrator.upkeep.doctor import setup as setup
    from orchestrator.upkeep.hosting import HostedController as HostedController
    from orchestrator.upkeep.hosting import RemovedController as RemovedController
    from orchestrator.upkeep.hosting import controller_down as controller_down
    from orchestrator.upkeep.hosting import controller_up as controller_up
    from orchestrator.upkeep.leaks import FoundMachine as FoundMachine
    from orchestrator.upkeep.leaks import Inventory as Inventory
    from orchestrator.upkeep.leaks import gc as gc
    from orchestrator.upkeep.recovery import Recovery as Recovery
    from orchestrator.upkeep.recovery import recover as recover
    from orchestrator.upkeep.removing import Removed as Removed
    from orchestrator.upkeep.removing import RunToRemove as RunToRemove
    from orchestrator.upkeep.removing import rm as rm
    from orchestrator.upkeep.storage import StoreUsage as StoreUsage
    from orchestrator.web.server import Dashboard as Dashboard
    from orchestrator.web.server import dashboard as dashboard
    from orchestrator.workflows.pipelines.plan import PipelinePlan as PipelinePlan
    from orchestrator.workflows.pipelines.workflow import PipelineStatus as PipelineStatus
    from orchestrator.workflows.schedules.export import Export as Export
    from orchestrator.workflows.schedules.export import schedule_export as schedule_export
    from orchestrator.workflows.schedules.status import ScheduleStatus as ScheduleStatus
    from orchestrator.workflows.schedules.workflow import NightStatus as NightStatus
    from orchestrator.workflows.sweeps.comparison import Comparison as Comparison
    from orchestrator.workflows.sweeps.draft import SweepPlan as SweepPlan
    from orchestrator.workflows.sweeps.workflow import SweepStatus as SweepStatus


@cache
def _modules_by_name() -> dict[str, str]:
    """Read the imports above, which only type checkers run. Rented machines load this file, so it needs no library."""
    import ast
    from pathlib import Path

    tree = ast.parse(Path(__file__).read_text("utf-8"))
    (block,) = (node for node in tree.body if isinstance(node, ast.If) and isinstance(node.test, ast.Name))
    imports = (node for node in block.body if isinstance(node, ast.ImportFrom))
    return {alias.name: str(node.module) for node in imports for alias in node.names}


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "__all__":
            return __dir__()
        if name.startswith("_") or name not in _modules_by_name():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_modules_by_name()[name]), name)

    def __dir__() -> list[str]:
        return sorted(_modules_by_name())

"""The experiment trackers that `train.args.report_to` names."""

from orchestrator.job.spec import Job

# transformers' name for each is also that of its package.
_TRACKERS = ("clearml", "codecarbon", "comet_ml", "dvclive", "mlflow", "swanlab", "trackio", "wandb")


def reporting_packages(job: Job) -> list[str]:
    named = job.train.args.get("report_to")
    return [name for name in _TRACKERS if name in (named if isinstance(named, list) else [named])]

"""The experiment trackers that `train.args.report_to` names."""

from orchestrator.job.spec import Job

# transformers' name for each is also that of its package.
_TRACKERS = ("clearml", "codecarbon", "comet_ml", "dvclive", "mlflow", "swanlab", "trackio", "wandb")


def reporting_packages(job: Job) -> list[str]:
    """List the packages that the job's trackers need."""
    named = job.train.args.get("report_to")
    names = named if isinstance(named, list) else [named]
    return [tracker for tracker in _TRACKERS if tracker in names]

"""The experiment trackers that `train.args.report_to` names."""

from orchestrator.job.spec import Job

# transformers' name for each is also that of its package.
_TRACKERS = ("clearml", "codecarbon", "comet_ml", "dvclive", "mlflow", "swanlab", "trackio", "wandb")


def named_trackers(job: Job) -> list[str]:
    """List the names that the job gives, whether or not they are those of trackers."""
    named = job.train.args.get("report_to")
    if named is None:
        return []
    return [str(name) for name in named] if isinstance(named, list) else [str(named)]


def reporting_packages(job: Job) -> list[str]:
    """List the packages that the job's trackers need."""
    return [tracker for tracker in _TRACKERS if tracker in named_trackers(job)]

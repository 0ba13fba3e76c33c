"""Pipelines: the stages of one job, each a run that starts from the result of the one before."""

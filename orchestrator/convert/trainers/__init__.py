"""The configs of other trainers, read as jobs."""

"""What is recorded when a run's files leave its store, by `orchestrate rm` or after `keep_for`."""

from datetime import datetime

from orchestrator.base.frozen import Frozen


class Removal(Frozen):
    """It is stored before the first file is deleted. From then on, nothing counts on those files."""

    at: datetime
    by: str | None = None
    """The person, for a run of a remote controller."""
    is_done: bool = False
    """False until the last file has gone."""

    @property
    def when(self) -> str:
        """Its time and its person, as the end of a sentence."""
        by = f" by {self.by}" if self.by else ""
        return f"on {self.at.astimezone():%Y-%m-%d at %H:%M}{by}"

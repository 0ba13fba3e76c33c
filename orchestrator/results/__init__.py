"""What a run leaves in its store: logs, metrics and weights, and how those are fetched, merged and published."""

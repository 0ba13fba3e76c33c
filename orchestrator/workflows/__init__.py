"""What owns several runs: sweeps, pipelines, and the nights of schedules."""

"""What owns several runs: sweeps, and the nights of schedules."""

"""What would stop, waste or silently degrade a run, found before anything is rented."""

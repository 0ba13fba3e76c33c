"""The database of runs and its migrations, and the copies from which it can be rebuilt."""

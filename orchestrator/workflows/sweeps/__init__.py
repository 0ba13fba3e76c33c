"""Many runs of one job under one budget, and how they compare."""

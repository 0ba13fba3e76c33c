"""Jobs that start by the clock, the gate that judges their results, and the morning digest."""

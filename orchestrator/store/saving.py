"""How often to save under `checkpoint.every: auto`. The plan counts on the same rule that the agent follows."""

import math

from orchestrator.base.frozen import Frozen

SHORTEST_S = 60.0
LONGEST_S = 3600.0

# These stand in until a save has been timed.
SAVE_OVERHEAD_S = 1.0
SAVE_GIB_PER_S = 0.2


class SaveTerms(Frozen):
    """What saving costs on a machine, and what it guards against."""

    losses_per_hour: float = 0.1
    usd_per_hour: float = 0
    transfer_usd_per_gib: float = 0
    predicted_gib: float = 0

    def interval_s(self, pause_s: float | None = None, upload_s: float = 0, size_gib: float | None = None) -> float:
        """Find the interval at which saves and redone work together cost least, by Young's formula.

        A save costs the time that training pauses, and the machine time that its transfer would have paid for.
        """
        if size_gib is None:
            size_gib = self.predicted_gib
        cost_s = predicted_pause_s(size_gib) if pause_s is None else pause_s
        if self.usd_per_hour:
            cost_s += 3600 * size_gib * self.transfer_usd_per_gib / self.usd_per_hour
        return max(best_interval_s(cost_s, self.losses_per_hour), upload_s)


def predicted_pause_s(size_gib: float) -> float:
    """Predict how long training pauses to save a checkpoint of this size."""
    return SAVE_OVERHEAD_S + size_gib / SAVE_GIB_PER_S


def best_interval_s(cost_s: float, losses_per_hour: float) -> float:
    """Apply Young's formula to a save that costs `cost_s`, within the shortest and the longest interval."""
    best_s = math.sqrt(2 * cost_s * 3600 / losses_per_hour)
    # A ranking calls this for every offer, and `min` and `max` are slower.
    if best_s > LONGEST_S:
        return LONGEST_S
    if best_s < SHORTEST_S:
        return SHORTEST_S
    return best_s

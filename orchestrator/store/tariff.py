"""The prices of a machine's traffic. The plan, the agent and the controller all go by them."""

from orchestrator.base.frozen import Frozen


class Tariff(Frozen):
    """What requests and transfers cost for one machine and store. Sending to the store is priced in `SaveTerms`."""

    write_usd: float = 0
    """One request that writes or lists."""
    read_usd: float = 0
    receive_usd_per_gib: float = 0
    """From the store to the machine."""
    deliver_usd_per_gib: float = 0
    """From the store to the user."""
    publish_usd_per_gib: float = 0
    """From the machine to the Hub."""
    result_usd: float = 0
    """What it is predicted to cost to store, deliver and publish the result."""

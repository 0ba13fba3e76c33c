"""The variables by which an attempt's processes find each other. They are those of torchrun."""

import socket
from contextlib import suppress

import psutil

from orchestrator_training.channel import AttemptSpec


def rank_variables(spec: AttemptSpec, rank: int) -> dict[str, str]:
    """On a single machine, where the agent starts each."""
    if (gpus := spec.assignment.gpus) == 1:
        return {}
    ranks = dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
    return ranks | dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(gpus)) | {"MASTER_ADDR": spec.first_node}


def torchrun_variables(spec: AttemptSpec) -> dict[str, str]:
    """With these, `torchrun train.py` needs no flags to span the nodes."""
    if spec.assignment.nodes == 1:
        return {}
    places = {"NODE_RANK": str(spec.node), "MASTER_ADDR": spec.first_node, "MASTER_PORT": str(spec.port)}
    places |= {"NNODES": str(spec.assignment.nodes), "NPROC_PER_NODE": str(spec.assignment.gpus)}
    return {**places, **{f"PET_{name}": value for name, value in places.items()}}


def network_variables(spec: AttemptSpec) -> dict[str, str]:
    """Gloo would go by the host's name, which often leads to loopback. NCCL chooses well, but never loopback."""
    if spec.assignment.processes == 1:
        return {}
    if spec.first_node.startswith("127."):
        return dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), socket.if_indextoname(1))
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        # This sends nothing. It only has the kernel choose a route.
        probe.connect((spec.first_node, 1))
        for name, addresses in psutil.net_if_addrs().items():
            if any(each.address == probe.getsockname()[0] for each in addresses):
                return {"GLOO_SOCKET_IFNAME": name}
    return {}

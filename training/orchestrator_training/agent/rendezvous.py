"""The environment variables by which an attempt's processes find each other. They are those of torchrun."""

import socket
from contextlib import suppress

import psutil

from orchestrator_training.channel import AttemptSpec


def rank_variables(spec: AttemptSpec, rank: int) -> dict[str, str]:
    """The variables of one process on a single machine, where the agent itself starts each."""
    gpus = spec.assignment.gpus
    if gpus == 1:
        return {}
    return {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(gpus),
        "LOCAL_WORLD_SIZE": str(gpus),
        "MASTER_ADDR": spec.first_node,
    }


def torchrun_variables(spec: AttemptSpec) -> dict[str, str]:
    """The variables with which `torchrun train.py` needs no flags to span the nodes."""
    if spec.assignment.nodes == 1:
        return {}
    variables = {
        "NODE_RANK": str(spec.node),
        "MASTER_ADDR": spec.first_node,
        "MASTER_PORT": str(spec.port),
        "NNODES": str(spec.assignment.nodes),
        "NPROC_PER_NODE": str(spec.assignment.gpus),
    }
    return variables | {f"PET_{name}": value for name, value in variables.items()}


def network_variables(spec: AttemptSpec) -> dict[str, str]:
    """The variables that name the network interface which leads to the first node.

    Gloo would go by the host's name, which often leads to loopback. NCCL chooses well, but never loopback.
    """
    if spec.assignment.processes == 1:
        return {}
    if spec.first_node.startswith("127."):
        loopback = socket.if_indextoname(1)
        return {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        # This sends nothing. It only has the kernel choose a route.
        probe.connect((spec.first_node, 1))
        own_address = probe.getsockname()[0]
        for interface, addresses in psutil.net_if_addrs().items():
            if any(address.address == own_address for address in addresses):
                return {"GLOO_SOCKET_IFNAME": interface}
    return {}

"""Refuses every connection that is not to loopback. It is on PYTHONPATH, so child processes have it too."""

import ipaddress
import os
import sys


def is_loopback(host):
    host = host.decode() if isinstance(host, bytes) else host
    try:
        return host in {None, "", "localhost"} or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def refuse_others(event, arguments):
    if event in {"socket.connect", "socket.sendto"} and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in {"socket.getaddrinfo", "socket.gethostbyname"}:
        host = arguments[0]
    else:
        return
    if not is_loopback(host):
        raise ConnectionRefusedError(f"tests may reach loopback only, not {host}")


def start_warm():
    """A fork has the module already, and carries on."""
    if "WARM_START" in os.environ and "warm_start" not in sys.modules:
        import warm_start

        warm_start.stand_in()


sys.addaudithook(refuse_others)
# Under runpy, sys.argv names this file and not the program.
if __name__ == "sitecustomize":
    start_warm()

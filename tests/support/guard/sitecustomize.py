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


sys.addaudithook(refuse_others)

if "WARM_START" in os.environ and "warm_start" not in sys.modules:
    import warm_start

    warm_start.stand_in()

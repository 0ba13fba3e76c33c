"""Has this machine follow the run that another node of its cluster launches with the `local` provider.

An exported SkyPilot task runs this on every node but the first. No controller can reach those, so each finds the run in
the store, and starts an agent for each attempt.
"""

import argparse
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

from orchestrator.base.home import home
from orchestrator.store.base import StoreUnavailable
from orchestrator.store.opening import below, open_store
from orchestrator.store.records import EndReason, NodeReport
from orchestrator.store.run_store import TASK, RunStore
from orchestrator_training.channel import PEER_TIMEOUT


def find_live_run(url: str) -> str | None:
    """The store of the run under `url` whose first node is heard from. A restarted task leaves dead ones."""
    store, give_up_at = open_store(url), time.monotonic() + PEER_TIMEOUT.total_seconds()
    heard: dict[str, NodeReport] = {}
    said = ""
    while time.monotonic() < give_up_at:
        try:
            for name in [key.partition("/")[0] for key in store.list("") if key.partition("/")[2] == TASK]:
                run = RunStore(open_store(found := below(url, name)))
                current = control.current if (control := run.control()) else None
                if current and (first := run.node(current.attempt, 0)) and heard.setdefault(name, first) != first:
                    return found
        except StoreUnavailable as error:
            # The first node may have yet to create the bucket.
            if said != (said := str(error)):
                print(f"Waiting for the store: {said}", flush=True)
        time.sleep(store.poll_s)
    return None


def follow(url: str, arguments: list[str]) -> None:
    """Until the run has succeeded or come to rest."""
    run, served, idle_since = RunStore(open_store(url)), 0, time.monotonic()
    while time.monotonic() - idle_since < PEER_TIMEOUT.total_seconds():
        with suppress(StoreUnavailable):
            if not ((control := run.control()) and control.current):
                return
            if control.current.attempt > served:
                served = control.current.attempt
                with tempfile.TemporaryDirectory(prefix="node-", dir=home()) as folder:
                    _run_agent([url, str(served), folder, *arguments])
                idle_since = time.monotonic()
            if (outcome := run.outcome(served)) and outcome.reason is EndReason.SUCCEEDED:
                return
        time.sleep(run.store.poll_s)


def _run_agent(arguments: list[str]) -> None:
    agent = subprocess.Popen([sys.executable, "-P", "-m", "orchestrator_training.agent", *arguments])
    try:
        agent.wait()
    finally:
        # If this process is being ended, that is a notice to the agent, and all nodes save.
        agent.terminate()
        agent.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", help="the first node's checkpoint.store, as an address")
    parser.add_argument("--node", type=int, required=True, help="this machine's place in its cluster")
    parser.add_argument("--first-node", required=True, help="address of the cluster's node 0")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if (url := find_live_run(options.store)) is None:
        sys.exit(f"No run has appeared in {options.store}. All nodes must be able to read and write that store.")
    # How the run ends is for the first node to say. A failure here would have SkyPilot end that node too.
    follow(url, [f"--node={options.node}", f"--first-node={options.first_node}"])


if __name__ == "__main__":
    main()

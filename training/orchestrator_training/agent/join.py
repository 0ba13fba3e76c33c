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
from orchestrator.store.base import Store, StoreUnavailable
from orchestrator.store.opening import below, open_store
from orchestrator.store.records import EndReason, NodeReport
from orchestrator.store.run_store import TASK, RunStore
from orchestrator_training.channel import PEER_TIMEOUT


def find_live_run(url: str) -> str | None:
    """Wait for a run under `url` whose first node keeps reporting, and return the address of its store.

    A restarted task leaves dead runs there. Returns None if no live one appears.
    """
    store = open_store(url)
    give_up_at = time.monotonic() + PEER_TIMEOUT.total_seconds()
    earliest_reports: dict[str, NodeReport] = {}
    printed_error = ""
    while time.monotonic() < give_up_at:
        try:
            for run_id in _list_runs(store):
                run_url = below(url, run_id)
                report = _first_node_report(RunStore(open_store(run_url)))
                if report is None:
                    continue
                earliest = earliest_reports.setdefault(run_id, report)
                if report != earliest:
                    return run_url
        except StoreUnavailable as error:
            # The first node may have yet to create the bucket.
            if str(error) != printed_error:
                printed_error = str(error)
                print(f"Waiting for the store: {error}", flush=True)
        time.sleep(store.poll_s)
    return None


def follow(url: str, agent_options: list[str]) -> None:
    """Run an agent for each attempt, until the run has succeeded or come to rest."""
    run = RunStore(open_store(url))
    attempt = 0
    idle_since = time.monotonic()
    while time.monotonic() - idle_since < PEER_TIMEOUT.total_seconds():
        with suppress(StoreUnavailable):
            control = run.control()
            if control is None or control.current is None:
                return
            if control.current.attempt > attempt:
                attempt = control.current.attempt
                with tempfile.TemporaryDirectory(prefix="node-", dir=home()) as folder:
                    _run_agent([url, str(attempt), folder, *agent_options])
                idle_since = time.monotonic()
            outcome = run.outcome(attempt)
            if outcome and outcome.reason is EndReason.SUCCEEDED:
                return
        time.sleep(run.store.poll_s)


def _list_runs(store: Store) -> list[str]:
    split_keys = (key.partition("/") for key in store.list(""))
    return [run_id for run_id, _, name in split_keys if name == TASK]


def _first_node_report(run: RunStore) -> NodeReport | None:
    control = run.control()
    if control is None or control.current is None:
        return None
    return run.node(control.current.attempt, 0)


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
    url = find_live_run(options.store)
    if url is None:
        sys.exit(f"No run has appeared in {options.store}. All nodes must be able to read and write that store.")
    # How the run ends is for the first node to say. A failure here would have SkyPilot end that node too.
    follow(url, [f"--node={options.node}", f"--first-node={options.first_node}"])


if __name__ == "__main__":
    main()

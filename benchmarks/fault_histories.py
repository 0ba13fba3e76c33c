"""Plays seeded histories of faults against the real controller: python benchmarks/fault_histories.py [COUNT [FIRST]]

With --sweeps, each history also has a sweep, whose trials pass machines on. With --team, two people work through a
remote controller. --guest=NAME puts that provider beside AWS, in RunPod's place. With --holds, more runs fail, and
their machines are held.
"""

import logging
import os
import sys
import tempfile
import time
from collections import Counter
from multiprocessing import Pool
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.simulation.history import History
from tests.simulation.team import TeamHistory
from tests.simulation.test_histories import play


def outcome(seed: int) -> Counter[str]:
    guest = next((word.removeprefix("--guest=") for word in sys.argv if word.startswith("--guest=")), "runpod")
    kind = TeamHistory if "--team" in sys.argv else History
    try:
        return Counter(
            play(seed, with_a_sweep="--sweeps" in sys.argv, kind=kind, guest=guest, with_holds="--holds" in sys.argv)
        )
    except AssertionError as violation:
        print(violation, flush=True)
        return Counter(VIOLATIONS=1)


def main(count: int = 10_000, first: int = 0) -> int:
    logging.getLogger("orchestrator.control.process.reconciler").addFilter(
        lambda record: not record.msg.startswith("deleting")
    )
    logging.getLogger("orchestrator.control.remote.client").disabled = True
    logging.getLogger("orchestrator.control.process.link").disabled = True
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as home:
        os.environ["ORCHESTRATE_HOME"] = home
        with Pool() as pool:
            counts = sum(pool.imap_unordered(outcome, range(first, first + count), 10), Counter[str]())
    for name, times in sorted(counts.items()):
        print(f"{times:>9,}  {name}")
    print(f"{count:,} histories in {time.monotonic() - started:.0f} s, {counts['VIOLATIONS']} with a violation")
    return bool(counts["VIOLATIONS"])


if __name__ == "__main__":
    sys.exit(main(*(int(word) for word in sys.argv[1:] if not word.startswith("--"))))

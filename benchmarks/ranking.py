"""Times the ranking of 10,000 made-up offers: python benchmarks/ranking.py"""

import random
import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from orchestrator.catalog.gpus import gpu_table
from orchestrator.catalog.offer import Offer
from orchestrator.planning.placement.rank import rank
from tests.support.jobs import offer_of, workload_of

JOBS = {
    "LoRA of an 8B": workload_of("meta-llama/Llama-3.1-8B", 2000),
    "QLoRA of a 70B, with limits": workload_of(
        "meta-llama/Llama-3.1-70B", 2000, tuning="qlora", limits={"budget": 300, "deadline": "48h", "max_hourly": 20}
    ),
    "LoRA of a 3B, with its store outside AWS": workload_of("Qwen/Qwen2.5-3B", 2000).but(store_url="hf://buckets/a/b"),
}


def made_up(number: int, chance: random.Random) -> Offer:
    count, market = chance.choice((1, 1, 2, 4, 8)), chance.choice(("spot", "on_demand"))
    return offer_of(
        chance.choice(sorted(gpu_table())),
        count * chance.uniform(0.2, 5),
        provider=(provider := chance.choice(("aws", "aws", "runpod", "machine.dev"))),
        instance=f"type-{number}",
        region=f"region-{chance.randrange(30)}",
        gpu_count=count,
        ram_gib=count * chance.choice((32, 128)),
        market=market,
        interruption_rate=chance.choice((0.025, 0.075, 0.125, 0.175, 0.25))
        if (provider, market) == ("aws", "spot")
        else None,
    )


def main() -> None:
    chance = random.Random(0)
    offers = [made_up(number, chance) for number in range(10_000)]
    for name, workload in JOBS.items():
        times_ms = []
        for _ in range(9):
            started = time.perf_counter()
            ranking = rank(workload, offers)
            times_ms.append(1000 * (time.perf_counter() - started))
            fitting = len(ranking.candidates)
            del ranking
        print(f"{name}: {fitting:,} fit; median {statistics.median(times_ms):.0f} ms, most {max(times_ms):.0f} ms")


if __name__ == "__main__":
    main()

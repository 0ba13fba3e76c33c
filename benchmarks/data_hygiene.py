"""Time and memory of the data checks, and their speed and recall against a plain datasketch MinHash pass.

    .venv/bin/pip install datasketch
    .venv/bin/python benchmarks/data_hygiene.py [--rows 100000 1000000] [--datasketch-up-to 100000]

Rows are made up: 80 words from a Zipf vocabulary. One in 20 repeats an earlier row with one to three words changed,
and counts as a duplicate if their word 3-grams have a Jaccard similarity of 0.8 or more. Our time is all of reading,
normalising, deduplicating, decontaminating against 1,000 questions, splitting and hashing. datasketch only reads and
deduplicates, with 128 permutations; its threshold is lowered until its recall is ours.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import numpy as np

WORDS, VOCABULARY, SIMILAR = 80, 50_000, 0.8


def shingles(words: list[str]) -> set[str]:
    return {" ".join(words[start : start + 3]) for start in range(len(words) - 2)}


def made_up(count: int, seed: int) -> Iterator[tuple[list[str], bool | None]]:
    """Each row's words, and whether it is a duplicate. That is None for an edited row that falls short of one."""
    chance = np.random.default_rng(seed)
    vocabulary = np.array(
        ["".join(chance.choice(list("abcdefghijklmnopqrstuvwxyz"), 3 + n % 6)) for n in range(VOCABULARY)]
    )
    weights = np.cumsum(1 / np.arange(1, VOCABULARY + 1))
    recent: deque[list[str]] = deque(maxlen=5000)
    for number in range(count):
        words = vocabulary[np.searchsorted(weights, chance.random(WORDS) * weights[-1])].tolist()
        if number % 20 < 19:
            recent.append(words)
            yield words, False
            continue
        original = recent[chance.integers(len(recent))]
        places = chance.choice(WORDS, chance.integers(1, 4), replace=False)
        edited = [words[place] if place in places else word for place, word in enumerate(original)]
        ours, theirs = shingles(edited), shingles(original)
        yield edited, len(ours & theirs) >= SIMILAR * len(ours | theirs) or None


def write(path: Path, count: int, seed: int) -> list[bool | None]:
    truth = []
    with path.open("w") as file:
        for words, is_duplicate in made_up(count, seed):
            print(json.dumps({"prompt": " ".join(words[:40]), "completion": " ".join(words[40:])}), file=file)
            truth.append(is_duplicate)
    return truth


def with_ours(folder: Path) -> list[int]:
    from orchestrator.data.dataset import load_dataset
    from orchestrator.job.load import load_job

    dataset = load_dataset(load_job(folder / "job.yaml"))
    assert dataset.fingerprint
    return [row for drop in dataset.drops if drop.reason != "contaminated" for row in drop.rows.tolist()]


def with_datasketch(folder: Path, threshold: float) -> list[int]:
    from datasketch import MinHash, MinHashLSH

    index, empty, dropped = MinHashLSH(threshold, num_perm=128), MinHash(128), []
    with (folder / "rows.jsonl").open() as lines:
        for number, row in enumerate(map(json.loads, lines)):
            # Copying spares it the making of its permutations, which would be most of its time.
            sketch = empty.copy()
            sketch.update_batch([gram.encode() for gram in shingles(f"{row['prompt']} {row['completion']}".split())])
            if index.query(sketch):
                dropped.append(number)
            else:
                index.insert(number, sketch)
    return dropped


def measured(folder: Path, side: str, truth: list[bool | None]) -> tuple[float, float]:
    done = subprocess.run([sys.executable, __file__, "--side", side, str(folder)], capture_output=True, check=True)
    seconds, gib, dropped = json.loads(done.stdout)
    recall = sum(truth[row] is True for row in dropped) / truth.count(True)
    wrong = sum(truth[row] is False for row in dropped)
    name = side if side == "ours" else f"datasketch at {side}"
    print(
        f"{len(truth):>9,} rows  {name:18} {seconds:6.1f} s  {gib:.2f} GiB  recall {recall:.2%}  {wrong} wrong",
        flush=True,
    )
    return seconds, recall


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--datasketch-up-to", type=int, default=100_000)
    parser.add_argument("--side", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        side, folder, started = options.side[0], Path(options.side[1]), time.process_time()
        dropped = with_ours(folder) if side == "ours" else with_datasketch(folder, float(side))
        gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
        print(json.dumps([time.process_time() - started, gib, dropped]))
        return
    for count in options.rows:
        with tempfile.TemporaryDirectory() as name:
            truth = write((folder := Path(name)) / "rows.jsonl", count, 0)
            write(folder / "test.jsonl", 1000, 1)
            (folder / "job.yaml").write_text("model: any\ndata: {train: rows.jsonl, benchmarks: test.jsonl}")
            seconds, recall = measured(folder, "ours", truth)
            for threshold in ("0.6", "0.5") if count <= options.datasketch_up_to else ():
                theirs, their_recall = measured(folder, threshold, truth)
                if their_recall >= recall - 0.002:
                    print(f"{theirs / seconds:.1f} times as fast at the same recall; the target is 5")
                    break


if __name__ == "__main__":
    main()

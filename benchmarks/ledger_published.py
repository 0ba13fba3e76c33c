"""python benchmarks/ledger_published.py published_runs.csv

Sets the ledger beside GPU peaks that others have published, and says of the other rows why they don't compare.
"""

import csv
import sys
from collections import Counter
from pathlib import Path

from orchestrator.job.spec import Job
from orchestrator.model.lookup import known_configs
from orchestrator.model.shape import Shape
from orchestrator.planning.memory.ledger import Ledger, make_ledger

Row = dict[str, str]


def shape_of(row: Row) -> Shape | None:
    name = row["model"].casefold()
    found = (config for hub_id, config in known_configs().items() if hub_id.casefold().endswith(f"/{name}"))
    return next(map(Shape.from_config, found), None)


def obstacle(row: Row) -> str | None:
    if not row["peak_gib"]:
        return "no peak is given"
    if row["adapter"] == "full":
        return "full tuning in pure bf16, or with a fused or offloaded optimizer"
    if "full logits" in row["source"]:
        return "the full logits are built"
    if not row["grad_ckpt"] or not row["rank"]:
        return "checkpointing or the adapter is not stated"
    return None if shape_of(row) else "the model's shape is not bundled"


def ledger_of(row: Row, shape: Shape) -> Ledger:
    train = {
        "batch_size": row["micro_batch"],
        "micro_batch": int(row["micro_batch"]),
        "max_length": row["seq_len"],
        "activation_checkpointing": row["grad_ckpt"] != "false",
        "optimizer": "adamw_8bit" if "8bit" in row["optimizer"] else "adamw",
    }
    targets = [name if name == "all-linear" else f"{name}_proj" for name in row["targets"].split()]
    engine = "unsloth" if row["framework"].startswith("unsloth") else "trl"
    keys = {"method": row["method"], "tuning": row["adapter"], "engine": engine, "train": train}
    return make_ledger(Job.model_validate(keys | {"lora": {"rank": row["rank"], "targets": targets}}), shape)


def main(path: str) -> None:
    rows = list(csv.DictReader(Path(path).read_text("utf-8").splitlines()))
    for row in rows:
        if not obstacle(row) and (shape := shape_of(row)):
            ledger = ledger_of(row, shape)
            print(
                f"{row['framework']:18} {row['model']:16} {row['adapter']:5} r{row['rank']:2}",
                f"{row['micro_batch']}x{row['seq_len']}: published {float(row['peak_gib']):5.1f} GiB,",
                f"tensor peak {ledger.tensor_peak_gib:5.1f} (loss head {ledger.terms_gib['loss_head']:.1f}),",
                f"required {ledger.required_gib:5.1f}",
            )
    for reason, count in Counter(filter(None, map(obstacle, rows))).most_common():
        print(f"{count} rows: {reason}")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 2 else sys.exit(__doc__)

"""A GPU's memory when it ran out, beside the ledger."""

from itertools import zip_longest

from rich.console import Console

from orchestrator.cli.views.tables import print_heading, print_table, print_text
from orchestrator.reports.wording import SMALLEST_TERM_GIB
from orchestrator.run.out_of_memory import MeasuredMemory, OutOfMemory, PredictedMemory

Row = tuple[str, str]


def show_out_of_memory(screen: Console, memory: OutOfMemory) -> None:
    """Show the ledger's terms and what was measured side by side, what their gap suggests, and what would need less."""
    print_heading(screen, f"The memory of attempt {memory.attempt}'s {memory.gpu}")
    columns = {}
    if memory.predicted:
        columns["the ledger"] = _predicted_rows(memory.predicted)
    earlier = {"peak of earlier steps": memory.earlier_peak_gib} if memory.earlier_peak_gib else {}
    if memory.measured:
        columns["measured at the failure"] = _rows(_measured_figures(memory.measured) | earlier)
    elif memory.sampled:
        sampled = {"highest reading": memory.sampled.peak_gib, "GPU": memory.sampled.total_gib}
        columns["measured before the failure"] = _rows(earlier | sampled)
    elif earlier:
        columns["measured before the failure"] = _rows(earlier)
    if columns:
        rows = [sum(cells, ()) for cells in zip_longest(*columns.values(), fillvalue=("", ""))]
        print_table(screen, rows, [cell for title in columns for cell in (title, "GiB")], right=[1, 3])
        screen.print()
    print_text(screen, f"{memory.finding}\n{memory.advice}")
    if memory.savings_gib:
        print_text(screen, "By the ledger, these need less in a new run, and change its result:")
        print_table(screen, [(f"--set {name}", f"saves {gib:.1f} GiB") for name, gib in memory.savings_gib.items()])


def _predicted_rows(predicted: PredictedMemory) -> list[Row]:
    terms = {name.replace("_", " "): gib for name, gib in predicted.terms_gib.items() if gib >= SMALLEST_TERM_GIB}
    totals = {"= tensors": predicted.tensor_peak_gib, "overhead": predicted.overhead_gib, "GPU": predicted.room_gib}
    return _rows(terms | totals)


def _measured_figures(measured: MeasuredMemory) -> dict[str, float]:
    return {
        "allocated": measured.allocated_gib,
        "requested": measured.requested_gib,
        "= tensors, at least": measured.needed_gib,
        "reserved by PyTorch": measured.reserved_gib,
        "outside PyTorch": measured.outside_gib,
        "free": measured.free_gib,
        "GPU": measured.total_gib,
    }


def _rows(figures: dict[str, float]) -> list[Row]:
    return [(name, f"{gib:.2f}") for name, gib in figures.items()]

"""Works out why a trainer or a command ended. No I/O."""

import signal

from orchestrator.store.records import EndReason
from orchestrator_training.channel import Ended, classify_error


def explain_exit(
    what: str, status: int, *, said: Ended | None, stop: Ended | None, last_lines: str, oom_killed: bool
) -> Ended:
    """Give the reason and the evidence for the exit of the process that messages call `what`.

    `said` is how the process itself reported its end, and `stop` is why the agent wanted it to end.
    `oom_killed` is whether the kernel has killed any process for lack of memory meanwhile.
    """
    if said and said.reason is EndReason.SUCCEEDED:
        return said
    if stop:
        has_own_failure = said is not None and said.reason is not EndReason.PREEMPTED
        # A machine that shuts down, or a stop that ends the first of several processes, makes the others fail.
        if not has_own_failure or status < 0 or stop.reason is EndReason.PREEMPTED:
            return stop
    error_text = said.evidence if said else last_lines
    # PyTorch says "killed by signal: Killed" of a data loader's worker.
    if oom_killed and (status == -signal.SIGKILL or "Killed" in error_text):
        return Ended(reason=EndReason.HOST_OUT_OF_MEMORY, evidence=f"the kernel killed {what} for lack of memory")
    if said:
        return said
    if -status in {signal.SIGKILL, signal.SIGTERM}:
        return Ended(reason=EndReason.HOST_FAULT, evidence=f"{what} was ended by {signal.Signals(-status).name}")
    evidence = f"{what} {describe_exit(status)}\n{last_lines}".rstrip()
    return Ended(reason=classify_error(evidence), evidence=evidence)


def last_words(output: str, shown: str) -> str:
    """Add a GPU's out-of-memory error to the lines that are `shown`, if torchrun's summary has pushed it out."""
    before_the_summary, summary, _ = output.rpartition("ChildFailedError")
    errors = [line for line in before_the_summary.splitlines() if "OutOfMemoryError: CUDA out of memory" in line]
    if summary and errors and errors[-1] not in shown:
        return f"{errors[-1]}\n{shown}"
    return shown


def describe_exit(status: int) -> str:
    """Put an exit status in words, such as "exited with status 1"."""
    if status < 0:
        return f"crashed: {signal.strsignal(-status)}"
    return f"exited with status {status}"

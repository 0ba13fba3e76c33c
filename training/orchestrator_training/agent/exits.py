"""Why a trainer or a command ended. No I/O."""

import signal

from orchestrator.store.records import EndReason
from orchestrator_training.agent.processes import describe_exit
from orchestrator_training.channel import Ended, classify_error


def explain_exit(
    what: str, status: int, *, said: Ended | None, stop: Ended | None, last_lines: str, oom_killed: bool
) -> Ended:
    """`said` is the process's own last word, and `stop` is why the agent wanted it to end."""
    if said and said.reason is EndReason.SUCCEEDED:
        return said
    # A machine that shuts down, or a stop that ends the first of several processes, makes the others fail.
    if stop and (not said or said.reason is EndReason.PREEMPTED or status < 0 or stop.reason is EndReason.PREEMPTED):
        return stop
    # PyTorch says "killed by signal: Killed" of a data loader's worker.
    if oom_killed and (status == -signal.SIGKILL or "Killed" in (said.evidence if said else last_lines)):
        return Ended(reason=EndReason.HOST_OUT_OF_MEMORY, evidence=f"the kernel killed {what} for lack of memory")
    if said:
        return said
    if -status in {signal.SIGKILL, signal.SIGTERM}:
        return Ended(reason=EndReason.HOST_FAULT, evidence=f"{what} was ended by {signal.Signals(-status).name}")
    evidence = f"{what} {describe_exit(status)}\n{last_lines}".rstrip()
    return Ended(reason=classify_error(evidence), evidence=evidence)

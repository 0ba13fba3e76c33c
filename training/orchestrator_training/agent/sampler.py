"""Measures the machine every few seconds, whatever trains on it, and puts the readings into the heartbeat."""

import os
import random
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import psutil

from orchestrator.store.readings import GpuReading, MachineReading
from orchestrator.store.records import utc_now
from orchestrator_training.agent.gauges import CpuGauge, GpuGauge, read_host_memory
from orchestrator_training.agent.host import visible_devices
from orchestrator_training.agent.own_io import OWN_IO
from orchestrator_training.agent.recorder import Recorder, TokenRate
from orchestrator_training.agent.reporter import Reporter
from orchestrator_training.channel import AttemptSpec, Event, Saved, Stepped

SAMPLE_EVERY_S = 5.0


class Sampler:
    """Takes readings on a thread of its own while it is entered. Nothing waits for it, and none of its errors leave it.

    `other_nodes` gives the latest reading of each other node of a cluster, or None for one that has sent none.
    """

    def __init__(self, spec: AttemptSpec, reporter: Reporter) -> None:
        self.other_nodes: Callable[[], Sequence[MachineReading | None]] = tuple
        assignment = spec.assignment
        job = spec.task.job
        self._total_steps = spec.task.total_steps
        self._reporter = reporter
        self._gpus = GpuGauge("" if assignment.on_cpu else visible_devices(assignment, {**os.environ, **job.env}))
        self._cpu = CpuGauge()
        self._began_at = time.monotonic()
        self._recorder = Recorder(utc_now())
        self._token_rate = TokenRate(is_command=bool(job.command))
        self._recorder_lock = threading.Lock()
        self._closed = threading.Event()

    def __enter__(self) -> "Sampler":
        threading.Thread(target=self._keep_sampling, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._gpus.kill()

    def has_started(self, process: psutil.Process) -> bool:
        """Whether a process is part of a reading, and so no part of the work."""
        query = self._gpus.process
        with suppress(OSError):
            return query is not None and os.getpgid(process.pid) == query.pid
        return False

    def observe(self, event: Event) -> None:
        """Take note of one of the trainer's events."""
        with self._recorder_lock:
            if isinstance(event, Saved):
                self._recorder.add_checkpoint()
            elif isinstance(event, Stepped):
                at_s = time.monotonic() - self._began_at
                self._recorder.add_step(at_s, event, is_last=event.step == (event.total_steps or self._total_steps))
                rate = self._token_rate.add(at_s, event.seconds, event.metrics)
                self._reporter.update(tokens_per_second=rate)

    def _keep_sampling(self) -> None:
        has_failed = False
        while not self._closed.is_set():
            try:
                with OWN_IO.paused():
                    self._sample()
            except Exception as error:
                if not has_failed:
                    self._reporter.log(f"The machine's readings are incomplete, and training goes on: {error!r}")
                has_failed = True
            # At a fixed pace, the readings could keep falling on the same part of a step.
            self._closed.wait(SAMPLE_EVERY_S * random.uniform(0.8, 1.2))

    def _sample(self) -> None:
        gpus = self._gpus.read()
        memory = read_host_memory()
        host_gib, host_total_gib = (round(count / 2**30, 2) for count in memory)
        own = MachineReading(gpus=gpus, host_gib=host_gib, host_total_gib=host_total_gib)
        reading = merge_nodes(own, self.other_nodes())
        cpu_s = self._cpu.read()
        with self._recorder_lock:
            at_s = time.monotonic() - self._began_at
            readings = self._recorder.add(at_s, reading, self._reporter.heartbeat.phase, cpu_s)
        if not self._closed.is_set():
            self._reporter.update(readings=readings)


def merge_nodes(first: MachineReading, others: Sequence[MachineReading | None]) -> MachineReading:
    """Make one reading of a cluster's. The GPUs of a node that has sent none keep their places, as unknown."""
    unknown = MachineReading(gpus=(GpuReading(),) * len(first.gpus))
    nodes = [first, *(other or unknown for other in others)]
    fullest = max(nodes, key=lambda node: (node.host_gib or 0) / (node.host_total_gib or 1))
    return fullest.but(gpus=tuple(gpu for node in nodes for gpu in node.gpus))

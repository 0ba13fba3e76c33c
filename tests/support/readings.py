"""A stand-in for nvidia-smi, and machines whose readings pass through the real recorder on a clock of our own."""

import os
from itertools import cycle

from orchestrator.store.folder import FolderStore
from orchestrator.store.readings import GpuReading, MachineReading
from orchestrator.store.records import utc_now
from orchestrator_training.agent.recorder import Recorder
from orchestrator_training.channel import Stepped

SAMPLE_S = 5


def gpu_line(index, percent, used_mib, total_mib=24576, mig="[N/A]"):
    return f"{index}, GPU-{index}a1b2c3d-0000-4000-8000-00000000000{index}, {mig}, {percent}, {used_mib}, {total_mib}"


def give_nvidia_smi(folder, script):
    """Returns the variables under which the sampler's query runs this script. Other queries get no lines."""
    folder.mkdir(exist_ok=True)
    (folder / "nvidia-smi").write_text(f'#!/bin/sh\ncase "$*" in *utilization.gpu*) ;; *) exit 0;; esac\n{script}\n')
    (folder / "nvidia-smi").chmod(0o755)
    return {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}


class Recording:
    """Each method lets some seconds pass, and returns the recording."""

    def __init__(self, gpu_gib=18.0, cores=1.0, began_at=None):
        self.recorder, self.at_s, self.step, self.readings = Recorder(began_at or utc_now()), 0, 0, None
        self.gpu_gib, self.host_gib, self.cores = gpu_gib, 9.0, cores

    def spend(self, seconds, *percents, phase="training"):
        """There is one percent for each GPU."""
        gpus = tuple(
            GpuReading() if percent is None else GpuReading(percent=percent, used_gib=self.gpu_gib, total_gib=24)
            for percent in percents
        )
        for _ in range(seconds // SAMPLE_S):
            self.at_s += SAMPLE_S
            reading = MachineReading(gpus=gpus, host_gib=self.host_gib, host_total_gib=32)
            self.readings = self.recorder.add(self.at_s, reading, phase, self.cores * SAMPLE_S)
        return self

    def train(self, seconds, *percents, step_s=10, rewards_s=0, pause=(0, "training"), is_last=False):
        """The GPUs do nothing during rewards, and in the pause of that length and phase which follows each step."""
        nothing = [0] * len(percents)
        until_s = self.at_s + seconds
        while self.at_s < until_s:
            self.spend(step_s - rewards_s, *percents).spend(rewards_s, *nothing)
            self.step += 1
            event = Stepped(step=self.step, seconds=step_s, rewards_s=rewards_s, metrics={})
            self.recorder.add_step(self.at_s, event, is_last=is_last)
            self.spend(pause[0], *nothing, phase=pause[1])
        return self


def pass_measured_time(office, minutes, *percents, **options):
    """Let the office's one machine train with readings. A percent may be a list, of which each minute takes one."""
    (machine,) = office.machines.values()
    if not hasattr(machine, "recording"):
        machine.recording = Recording(began_at=office.now)
    turns = [cycle(percent if isinstance(percent, list) else [percent]) for percent in percents]
    for _ in range(minutes):
        machine.recording.train(60, *map(next, turns), **options)
        machine.beat = machine.beat.but(readings=machine.recording.readings, loss=0.4321, tokens_per_second=12345.6)
        office.pass_time(minutes=1)
    return machine.recording


def record_store_requests(monkeypatch):
    """Returns a list that gets each key and prefix of logs or metrics which a folder, at S3's pace, is asked for."""
    requests = []

    def recorded(method):
        def call(store, key):
            if "/logs/" in key or "/metrics/" in key:
                requests.append(key)
            return method(store, key)

        return call

    monkeypatch.setattr(FolderStore, "slowest_report_s", 30)
    for name in ("get", "list"):
        monkeypatch.setattr(FolderStore, name, recorded(getattr(FolderStore, name)))
    return requests

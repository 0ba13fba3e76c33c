"""Kills a local run's trainer, agent and controller at random moments."""

import random
import time
from collections import Counter
from contextlib import suppress
from functools import partial

import psutil

import orchestrator
from orchestrator.state.database import Database
from tests.support.processes import controller_of, first_of, machine_processes, until

VICTIMS = ("trainer", "agent", "controller")


def run_through_kills(job, home, count, seed):
    """How often each was killed, and the run's last status.

    The hooks' STEP_S must be set, or a tiny model would finish between two kills.
    """
    chance, kills = random.Random(seed), Counter()
    victims = [VICTIMS[number % 3] for number in range(count)]
    chance.shuffle(victims)
    run = orchestrator.launch(job, ["resources.providers=local", "limits.max_attempts=1000"])
    while victims and (run := orchestrator.status(run.id)).state != "succeeded":
        # Three attempts without a checkpoint stop a run, as they should.
        if run.at_rest:
            assert run.cause == "no_progress", run.message
            orchestrator.resume(run.id)
        # Half of the kills fall into start-up, and the others among steps, saves and uploads.
        if victims[-1] != "controller" and chance.random() < 0.5:
            until(partial(_is_training, Database(), run.id))
            time.sleep(chance.uniform(0, 0.3))
        else:
            time.sleep(chance.uniform(0, 2))
        with suppress(psutil.NoSuchProcess):
            if process := _find(victims[-1], home):
                process.kill()
                kills[victims.pop()] += 1
    while (run := orchestrator.wait(run.id, 600)).cause == "no_progress":
        orchestrator.resume(run.id)
    return kills, run


def _is_training(database, run_id):
    run = database.get(run_id)
    return run.at_rest or (run.current and run.current.last_step > run.current.resumed_from)


def _find(victim, home):
    if victim == "controller":
        return controller_of(home)
    return first_of(machine_processes(home), lambda each: f"orchestrator_training.{victim}" in each.cmdline())

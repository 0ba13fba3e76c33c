"""The real trainer without an agent: in this process, or with several ranks in processes of their own."""

import gc
import json
import os
import queue
import shutil
from contextlib import suppress
from dataclasses import dataclass

from orchestrator.catalog.offer import Offers
from orchestrator.control.decisions.assignment import MarketView
from orchestrator.control.decisions.next_attempt import choose_next_attempt
from orchestrator.job.batching import sides
from orchestrator.job.load import load_job
from orchestrator.planning.examine import examine
from orchestrator.planning.memory.layout import can_flatten, fills_by_tokens
from orchestrator.run.attempt import Attempt
from orchestrator.run.run import Run
from orchestrator.store.folder import FolderStore
from orchestrator.store.records import Assignment, utc_now
from orchestrator.store.run_store import RunStore
from orchestrator.submit.bundle import write_bundle
from orchestrator_training.agent.preparation import prepare
from orchestrator_training.agent.processes import CommandRunner
from orchestrator_training.agent.trainer_process import TRAINER, TrainerProcess
from orchestrator_training.channel import AttemptSpec
from tests.support.guard.warm_start import cache_lookups
from tests.support.jobs import ROWS, write_rows
from tests.support.preloaded import train_as_ranks

PAIRS = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "then then ?"} for row in ROWS]
REWARDS = """\
def says_is(completions, **_):
    return [sum(word in {"it", "is"} for word in text.split()) + len(text) / 100 for text in completions]
"""
METHODS = {
    "sft": (ROWS, {}),
    "dpo": (PAIRS, {}),
    "grpo": (ROWS[:13], {"grpo": {"rewards": ["rewards.py:says_is"], "generations": 2, "max_completion_length": 4}}),
}


class Killed(BaseException):
    pass


class Listener:
    """The agent's end of the channel."""

    def __init__(self, stop_at=None, kill_at=None):
        self.events = []
        self.stop_asked = self.save_asked = False
        self.stop_at, self._kill_at = stop_at, kill_at

    def defer_stops(self):
        pass

    allow_stops = defer_stops

    def send(self, event):
        self.events.append(event)
        if event.kind == "stepped":
            self.stop_asked |= event.step == self.stop_at
            if event.step == self._kill_at:
                raise Killed


class Silent:
    def update(self, **_):
        pass


@dataclass
class Attempted:
    order: AttemptSpec
    events: list
    log: str = ""

    def of_kind(self, kind):
        return [event for event in self.events if event.kind == kind]

    @property
    def steps(self):
        return [event.step for event in self.of_kind("stepped")]

    @property
    def saved(self):
        return [event.step for event in self.of_kind("saved")]

    @property
    def scores(self):
        return self.of_kind("evaluated")[0].scores, self.of_kind("finished")[0].scores

    @property
    def weights(self):
        from safetensors.torch import load_file

        paths = list(self.order.result.glob("*.safetensors"))
        assert paths
        return {name: tensor for path in paths for name, tensor in load_file(path).items()}

    def history(self, name):
        return {event.step: event.metrics[name] for event in self.of_kind("stepped")}

    def distance(self, other):
        ours, theirs = self.weights, other.weights
        assert ours.keys() == theirs.keys()
        differing = [name for name in ours if not ours[name].equal(theirs[name])]
        return max(((ours[name] - theirs[name]).abs().max().item() for name in differing), default=0)


class Bench:
    """A job as `launch` bundles it. With the default rows, an epoch has six steps."""

    def __init__(self, folder, model, method="sft", rows=None, *overrides, **keys):
        self.folder, self._attempts = folder, 0
        folder.mkdir(parents=True, exist_ok=True)
        default_rows, settings = METHODS[method]
        write_rows(folder / "rows.jsonl", rows or default_rows)
        if not (folder / "rewards.py").exists():
            (folder / "rewards.py").write_text(REWARDS)
        train = {"steps": 10, "batch_size": 4, "max_length": 32, "learning_rate": 1e-2}
        if method == "grpo":
            # A random model hardly ever stops within its few tokens.
            train["args"] = {"mask_truncated_completions": False}
        job = {"model": str(model), "data": {"train": "rows.jsonl"}, "train": train, **settings, **keys}
        (folder / "job.yaml").write_text(json.dumps(job))
        _, self.workload, dataset, code, *_ = examine(load_job(folder / "job.yaml", overrides))
        self._store = FolderStore(folder / "store")
        places = {"job_file": "", "store_url": self._store.url, "output_dir": "", "providers": ("local",)}
        run = Run(id="r", workload=self.workload, fingerprint="job", created_at=utc_now(), **places)
        write_bundle(self._store, run, dataset, code)
        self._run = run

    def planned(self, offer):
        """The terms that the planner gives an attempt on that offer."""
        attempt = choose_next_attempt(self._run, MarketView(Offers(offers=(offer,))), utc_now())
        assert isinstance(attempt, Attempt), attempt
        return attempt.assignment.model_dump(exclude={"attempt"}) | {"every": "1000000 steps"}

    def prepared(self, after=None, **terms):
        """On a new machine, with the newest checkpoint of the attempt `after`."""
        self._attempts += 1
        defaults = {"micro_batch": 2, "precision": "fp32", "on_cpu": True, "every": "4 steps"}
        job, terms = self.workload.sized_job, defaults | terms
        # Laid out as the planner would, but with steps of several micro-batches and with one layer recomputed.
        if not job.command and terms.get("engine", "trl") == "trl" and "flattened" not in terms:
            layout = {"flattened": can_flatten(job, self.workload.shape), "recomputed_layers": 1}
            if fills_by_tokens(job):
                layout["micro_batch_tokens"] = terms["micro_batch"] * sides(job) * job.max_length
            terms = layout | terms
        assignment = Assignment(attempt=self._attempts, **terms)
        folder = self.folder / f"machine-{self._attempts}"
        order = AttemptSpec(task=RunStore(self._store).task(), assignment=assignment, folder=folder)
        prepared = prepare(self._store, order, Silent(), CommandRunner(print, lambda: None), rented=False)
        if after and (step := after.saved[-1] if after.saved else 0):
            shutil.copytree(after.order.checkpoint(step), order.restored)
            return prepared._replace(spec=prepared.spec.but(start_step=step))
        return prepared

    def train(self, after=None, *, stop_at=None, kill_at=None, tamper=None, **terms):
        from accelerate.state import AcceleratorState

        from orchestrator_training.trainer.training import train

        order, link = self.prepared(after, **terms).spec, Listener(stop_at, kill_at)
        if tamper:
            tamper(order.restored)
        cache_lookups()
        # accelerate remembers the precision of the last trainer in this process.
        AcceleratorState._reset_state(reset_partial_state=True)
        # Each trainer collects garbage, and would otherwise search all that the libraries and earlier tests hold.
        gc.freeze()
        with suppress(Killed):
            link.send(train(order, link))
        return Attempted(order, link.events)

    def train_as_ranks(self, after=None, *, stop_at=None, **terms):
        order, _, environment = self.prepared(after, **terms)
        return Attempted(order, *train_as_ranks(order, environment, Listener(stop_at)))

    def train_in_processes(self, **terms):
        """As the agent starts them."""
        order, python, environment = self.prepared(**terms)
        command, lines, events = (python, *TRAINER), [], []
        trainer = TrainerProcess(command, order, environment, lines.append)
        try:
            while (status := trainer.exit_status()) is None:
                with suppress(queue.Empty):
                    events.append(trainer.events.get(timeout=0.1))
        finally:
            trainer.kill()
        assert status == 0, os.linesep.join(lines)
        return Attempted(order, events, os.linesep.join(lines))

"""A SkyPilot task as a job with its own command."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from orchestrator.base.errors import BadInput, Mistake, quoted
from orchestrator.base.masking import looks_secret
from orchestrator.catalog.registry import cloud_names
from orchestrator.convert.converted import NotCarried
from orchestrator.convert.skypilot.names import (
    SKYPILOT_VARIABLES,
    cloud_name,
    export_lines,
    gpu_from_skypilot,
)
from orchestrator.job.document import PlainScalar, with_yaml_types
from orchestrator.job.explain import explain
from orchestrator.job.paths import resolve
from orchestrator.job.spec import Job

_WHY_LEFT_OUT = {
    "file_mounts": "put small files in workdir, and fetch the others under setup",
    "resources.autostop": "a machine always ends with its command",
    "resources.instance_type": "the plan chooses the cheapest that fits",
    "resources.job_recovery": "a run always resumes",
    "resources.ports": "machines have no inbound ports",
}
_PLACE_KEYS = ("infra", "cloud", "region", "zone")
# SkyPilot reads YAML 1.1.
_TRUE = ("true", "yes", "on")
_FALSE = ("false", "no", "off", "none")


class TaskReader:
    """Translates a task into the keys of a job, in `job`, and lists in `not_carried` what has no place there.

    Keys are taken out of the task as they are carried over, so what remains was not.
    """

    def __init__(self, task: dict[str, Any], file: Path, folder: Path) -> None:
        self.job: dict[str, Any] = {}
        self.not_carried: list[NotCarried] = []
        self._task = {key: value for key, value in task.items() if value is not None}
        self._file = file
        self._carry_over("name", "name", self._task.pop("name", None))
        nodes = with_yaml_types(self._task.pop("num_nodes", 1))
        self._read_scripts(nodes)
        self._read_workdir(folder)
        self._read_variables()
        self._read_resources(nodes if isinstance(nodes, int) else 1)
        if nodes != 1:
            self._carry_over("num_nodes", "resources.nodes", nodes)
        for key, value in self._task.items():
            label = key
            if key == "file_mounts" and isinstance(value, dict):
                label += f" ({', '.join(value)})"
            self._leave_out(label, _WHY_LEFT_OUT.get(key))

    def _carry_over(self, task_key: str, job_key: str, value: Any) -> None:
        """Set a key of the job, or leave the task's key out if the job can't take its value."""
        if value in (None, [], {}):
            return
        section, _, name = job_key.rpartition(".")
        try:
            Job.model_validate({section: {name: value}} if section else {name: value})
        except ValidationError as error:
            self._leave_out(task_key, next(explain(error)).problem)
            return
        holder = self.job.setdefault(section, {}) if section else self.job
        holder[name] = value

    def _leave_out(self, key: str, why: str | None) -> None:
        setting = NotCarried(key=key, reason=why or "a job has no such key")
        if setting not in self.not_carried:
            self.not_carried.append(setting)

    def _keep_of_type(self, kind: type, key: str, value: Any) -> list[Any]:
        entries = _as_list(value)
        kept = [entry for entry in entries if isinstance(entry, kind)]
        if len(kept) < len(entries):
            self._leave_out(key, f"what is not {'text' if kind is str else 'a section'}")
        return kept

    def _pop_script(self, key: str) -> str:
        return "\n".join(self._keep_of_type(str, key, self._task.pop(key, None)))

    def _read_scripts(self, nodes: object) -> None:
        setup = self._pop_script("setup")
        run = self._pop_script("run")
        if not run.strip():
            fix = "give a SkyPilot task with a run: key"
            raise BadInput(Mistake("has no command to run", fix, str(self._file)))
        # A script that the command starts may read them too.
        given = {name: value for name, value in SKYPILOT_VARIABLES.items() if name in run or nodes != 1}
        self._carry_over("setup", "setup", setup or None)
        self._carry_over("run", "command", "\n".join([*export_lines(given), run]))
        for key, text, known in (("setup", setup, {}), ("run", run, given)):
            for name in sorted(set(re.findall(r"\bSKYPILOT_\w+", text)) - set(known)):
                self._leave_out(key, f"{name} is not set")
            if re.search(r"\bconda\b|sky_workdir", text):
                self._leave_out(key, "machines have neither conda nor ~/sky_workdir; it starts in a copy of workdir")
        if nodes != 1 and "SKYPILOT_NODE_IPS" in run:
            self._leave_out("run", "SKYPILOT_NODE_IPS holds only the first node's address")

    def _read_workdir(self, folder: Path) -> None:
        named = self._task.pop("workdir", None)
        if not isinstance(named, str):
            why = "check the repository out, and name its folder" if named else "none is named"
            self._leave_out("workdir", f"{why}; the job file's folder is sent")
            return
        if named.startswith(("/", "~")):
            self._carry_over("workdir", "workdir", named)
            return
        # SkyPilot counts from where it is started, which is usually here or beside the task.
        candidates = [resolve(named, start) for start in (Path.cwd(), self._file.absolute().parent)]
        path = next(filter(os.path.isdir, candidates), candidates[0])
        self._carry_over("workdir", "workdir", os.path.relpath(path, folder))

    def _read_variables(self) -> None:
        envs = self._pop_variables("envs")
        secrets = self._pop_variables("secrets")
        secrets |= {name: value for name, value in envs.items() if value is None or looks_secret(name)}
        for name, value in secrets.items():
            if value:
                self._leave_out(name, "a job holds no secret's value, so export it before a launch")
        self._carry_over("secrets", "secrets", list(secrets))
        for name, value in envs.items():
            if name not in secrets:
                self._carry_over(f"envs.{name}", f"env.{name}", value)

    def _pop_variables(self, key: str) -> dict[str, Any]:
        variables = self._task.pop(key, {})
        if not isinstance(variables, dict):
            variables = dict.fromkeys(map(str, _as_list(variables)))
        if not all(name.isidentifier() for name in variables):
            self._leave_out(key, "those whose names are not a variable's")
        return {name: value for name, value in variables.items() if name.isidentifier()}

    def _read_resources(self, nodes: int) -> None:
        shared = self._task.pop("resources", {})
        if not isinstance(shared, dict):
            self._leave_out("resources", "it is not a section")
            return
        choices = self._expand_choices(shared)
        self._read_accelerators(_pop_from_all(choices, "accelerators"))
        places = [tuple(choice.pop(key, None) for key in _PLACE_KEYS) for choice in choices]
        self._read_places(places, nodes)
        self._read_market(_pop_from_all(choices, "use_spot"))
        for task_key, job_key in (("cpus", "cpus"), ("memory", "ram"), ("disk_size", "disk")):
            minimum = self._pop_common_value(choices, task_key)
            if minimum:
                minimum = PlainScalar(str(minimum).removesuffix("+"))
            self._carry_over(f"resources.{task_key}", f"resources.{job_key}", minimum)
        usd_per_hour = with_yaml_types(self._pop_common_value(choices, "max_hourly_cost"))
        if isinstance(usd_per_hour, int | float):
            usd_per_hour = round(usd_per_hour * nodes, 4)
        self._carry_over("resources.max_hourly_cost", "limits.max_hourly", usd_per_hour)
        image = self._pop_common_value(choices, "image_id")
        if str(image).startswith("docker:"):
            self._carry_over("resources.image_id", "image", image.removeprefix("docker:"))
        elif image:
            self._leave_out("resources.image_id", "only a docker: image can be used")
        for choice in choices:
            for key, value in choice.items():
                if value is not None:
                    self._leave_out(f"resources.{key}", _WHY_LEFT_OUT.get(f"resources.{key}"))

    def _expand_choices(self, shared: dict[str, Any]) -> list[dict[str, Any]]:
        """List the alternatives under `any_of` and `ordered`, each with the keys that they share."""
        if "ordered" in shared:
            self._leave_out("resources.ordered", "its choices are kept, and the plan orders them")
        alternatives = []
        for key in ("any_of", "ordered"):
            alternatives += self._keep_of_type(dict, f"resources.{key}", shared.pop(key, None))
        return [shared | alternative for alternative in alternatives] or [shared]

    def _pop_common_value(self, choices: list[dict[str, Any]], key: str) -> Any:
        """Take a key out of every choice, and return its value if they agree on it."""
        values = _pop_from_all(choices, key)
        if any(value != values[0] for value in values):
            self._leave_out(f"resources.{key}", "the choices differ in it")
            return None
        return values[0]

    def _read_market(self, use_spot: list[Any]) -> None:
        words = {str(value).lower() for value in use_spot}
        if words - {*_TRUE, *_FALSE}:
            self._leave_out("resources.use_spot", "it is neither true nor false")
        markets = {"spot" if word in _TRUE else "on_demand" for word in words}
        if len(markets) == 1:
            self._carry_over("resources.use_spot", "resources.market", markets.pop())

    def _read_accelerators(self, values: list[Any]) -> None:
        key = "resources.accelerators"
        gpus = []
        counts = set()
        sizes = []
        for text in _accelerator_texts(values):
            name, _, count = text.partition(":")
            size = re.fullmatch(r"(?i)(?:nvidia:)?(\d{1,4}) ?GB\+?(?::(\d{1,4}))?", text)
            gpu = gpu_from_skypilot(name)
            if size:
                # A card has less usable memory than its name says.
                sizes.append(round(int(size[1]) * 0.9, 1))
                counts.add(int(size[2] or 1))
            elif gpu and re.fullmatch(r" *\d{1,4}|", count):
                gpus.append(gpu)
                counts.add(int(count or 1))
            else:
                self._leave_out(key, f"{quoted(text)} is not a GPU that orchestrate knows")
        if not gpus and not sizes:
            self._leave_out(key, "no GPU is asked for, so the cheapest is rented; set resources.gpus or resources.vram")
        if gpus and sizes:
            self._leave_out(key, "GPUs are asked for by name and by memory, and only the memory is kept")
        if len(counts) > 1:
            self._leave_out(key, f"the counts differ, and the largest, {max(counts)}, is kept")
        if sizes:
            self._carry_over(key, "resources.vram", min(sizes))
        else:
            self._carry_over(key, "resources.gpus", list(dict.fromkeys(gpus)))
        if counts - {1}:
            self._carry_over(key, "resources.gpu_count", max(counts))

    def _read_places(self, places: list[tuple[Any, ...]], nodes: int) -> None:
        """Set the providers and regions, from each choice's values of `_PLACE_KEYS`."""
        providers = []
        regions = []
        for infra, *parts in places:
            if infra and any(parts):
                self._leave_out("resources.infra", "it is kept, and cloud, region and zone beside it are not")
            if infra:
                parts = str(infra).split("/")
            provider, region = self._provider_and_region(parts, nodes)
            providers.append(provider)
            regions.append(region)
        if all(providers):
            self._carry_over("resources.infra", "resources.providers", list(dict.fromkeys(providers)))
        if all(regions):
            self._carry_over("resources.infra", "resources.regions", list(dict.fromkeys(map(str, regions))))
        elif any(regions):
            self._leave_out("resources.infra", "only some choices name a region; set resources.regions")

    def _provider_and_region(self, parts: list[Any], nodes: int) -> tuple[str | None, Any]:
        """Translate a cloud, its region and its zone. None stands for any provider or any region."""
        cloud, *within = (None if part == "*" else part for part in parts)
        if cloud:
            cloud = cloud_name(cloud)
        is_ours_alone = cloud in cloud_names() and cloud != "aws"
        if is_ours_alone and nodes > 1:
            self._leave_out("resources.infra", f"{cloud} rents one machine at a time")
            return None, None
        is_native = cloud in cloud_names() and nodes == 1
        # SkyPilot's offers name regions and no zones. Beyond AWS, its regions are not those of our own providers.
        if cloud == "aws" and is_native:
            depth = 2
        elif is_ours_alone:
            depth = 0
        else:
            depth = 1
        for place in filter(None, within[depth:]):
            self._leave_out("resources.infra", f"no offer names {place}")
        narrowest = next(filter(None, reversed(within[:depth])), None)
        if is_native:
            return cloud, narrowest
        if cloud:
            return "skypilot", narrowest or cloud
        return None, narrowest


def _pop_from_all(choices: list[dict[str, Any]], key: str) -> list[Any]:
    return [choice.pop(key, None) for choice in choices]


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _accelerator_texts(value: Any) -> Iterable[str]:
    if isinstance(value, dict):
        return [f"{name}:{count}" if count else name for name, count in value.items()]
    if isinstance(value, list):
        return [text for entry in value for text in _accelerator_texts(entry)]
    return _as_list(value)

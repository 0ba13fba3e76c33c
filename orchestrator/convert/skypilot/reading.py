"""A SkyPilot task as a job with its own command."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from orchestrator.base.errors import BadInput, Mistake, quoted
from orchestrator.base.masking import looks_secret
from orchestrator.convert.skypilot.names import NATIVE_CLOUDS, SKYPILOT_VARIABLES, cloud_name, export_lines, our_gpu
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
_PLACE = ("infra", "cloud", "region", "zone")
_TRUE, _FALSE = ("true", "yes", "on"), ("false", "no", "off", "none")
"""SkyPilot reads YAML 1.1."""


class TaskReader:
    """Keys are taken out of the task as they are carried over, so what remains was not."""

    def __init__(self, task: dict[str, Any], file: Path, folder: Path) -> None:
        self.job: dict[str, Any] = {}
        self.left_out: list[str] = []
        self._task, self._file = {key: value for key, value in task.items() if value is not None}, file
        self._carry_over("name", "name", self._task.pop("name", None))
        self._read_scripts(nodes := with_yaml_types(self._task.pop("num_nodes", 1)))
        self._read_workdir(folder)
        self._read_variables()
        self._read_resources(nodes if isinstance(nodes, int) else 1)
        self._carry_over("num_nodes", "resources.nodes", None if nodes == 1 else nodes)
        for key, value in self._task.items():
            mounts = f" ({', '.join(value)})" if key == "file_mounts" and isinstance(value, dict) else ""
            self._leave_out(key + mounts, _WHY_LEFT_OUT.get(key))

    def _carry_over(self, theirs: str, ours: str, value: Any) -> None:
        if value in (None, [], {}):
            return
        section, _, name = ours.rpartition(".")
        try:
            Job.model_validate({section: {name: value}} if section else {name: value})
        except ValidationError as error:
            self._leave_out(theirs, next(explain(error)).problem)
        else:
            (self.job.setdefault(section, {}) if section else self.job)[name] = value

    def _leave_out(self, key: str, why: str | None) -> None:
        if (line := f"{key}: {why or 'a job has no such key'}") not in self.left_out:
            self.left_out.append(line)

    def _keep_of_type(self, kind: type, key: str, value: Any) -> list[Any]:
        if not all(isinstance(each, kind) for each in _as_list(value)):
            self._leave_out(key, f"what is not {'text' if kind is str else 'a section'}")
        return [each for each in _as_list(value) if isinstance(each, kind)]

    def _read_scripts(self, nodes: object) -> None:
        setup, run = ("\n".join(self._keep_of_type(str, key, self._task.pop(key, None))) for key in ("setup", "run"))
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
        if not isinstance(named := self._task.pop("workdir", None), str):
            why = "check the repository out, and name its folder" if named else "none is named"
            self._leave_out("workdir", f"{why}; the job file's folder is sent")
            return
        # SkyPilot counts from where it is started, which is usually here or beside the task.
        places = [resolve(named, each) for each in (Path.cwd(), self._file.absolute().parent)]
        path = next(filter(os.path.isdir, places), places[0])
        self._carry_over("workdir", "workdir", named if named.startswith(("/", "~")) else os.path.relpath(path, folder))

    def _read_variables(self) -> None:
        envs, secrets = (self._pop_variables(key) for key in ("envs", "secrets"))
        secrets |= {name: value for name, value in envs.items() if value is None or looks_secret(name)}
        for name in (name for name, value in secrets.items() if value):
            self._leave_out(name, "a job holds no secret's value, so export it before a launch")
        self._carry_over("secrets", "secrets", list(secrets))
        for name in (name for name in envs if name not in secrets):
            self._carry_over(f"envs.{name}", f"env.{name}", envs[name])

    def _pop_variables(self, key: str) -> dict[str, Any]:
        value = self._task.pop(key, {})
        named = value if isinstance(value, dict) else dict.fromkeys(map(str, _as_list(value)))
        if not all(name.isidentifier() for name in named):
            self._leave_out(key, "those whose names are not a variable's")
        return {name: each for name, each in named.items() if name.isidentifier()}

    def _read_resources(self, nodes: int) -> None:
        shared = self._task.pop("resources", {})
        if not isinstance(shared, dict):
            self._leave_out("resources", "it is not a section")
            return
        if "ordered" in shared:
            self._leave_out("resources.ordered", "its choices are kept, and the plan orders them")
        listed = [self._keep_of_type(dict, f"resources.{key}", shared.pop(key, None)) for key in ("any_of", "ordered")]
        choices = [shared | each for some in listed for each in some] or [shared]

        def taken(key: str) -> list[Any]:
            return [each.pop(key, None) for each in choices]

        self._read_accelerators(taken("accelerators"))
        self._read_places(list(zip(*map(taken, _PLACE), strict=True)), nodes)
        words = {str(each).lower() for each in taken("use_spot")}
        if words - {*_TRUE, *_FALSE}:
            self._leave_out("resources.use_spot", "it is neither true nor false")
        spot = {each in _TRUE for each in words}
        self._carry_over("", "resources.market", None if len(spot) > 1 else "spot" if True in spot else "on_demand")
        for theirs, ours in (("cpus", "cpus"), ("memory", "ram"), ("disk_size", "disk")):
            least = self._common_value(theirs, taken(theirs))
            self._carry_over(
                f"resources.{theirs}", f"resources.{ours}", least and PlainScalar(str(least).removesuffix("+"))
            )
        hourly = with_yaml_types(self._common_value("max_hourly_cost", taken("max_hourly_cost")))
        hourly = round(hourly * nodes, 4) if isinstance(hourly, int | float) else hourly
        self._carry_over("resources.max_hourly_cost", "limits.max_hourly", hourly)
        if str(image := self._common_value("image_id", taken("image_id"))).startswith("docker:"):
            self._carry_over("resources.image_id", "image", image.removeprefix("docker:"))
        elif image:
            self._leave_out("resources.image_id", "only a docker: image can be used")
        for key in (f"resources.{key}" for each in choices for key, value in each.items() if value is not None):
            self._leave_out(key, _WHY_LEFT_OUT.get(key))

    def _common_value(self, key: str, values: list[Any]) -> Any:
        if any(each != values[0] for each in values):
            self._leave_out(f"resources.{key}", "the choices differ in it")
            return None
        return values[0]

    def _read_accelerators(self, values: list[Any]) -> None:
        key, gpus, counts, sizes = "resources.accelerators", [], set(), []
        for text in (text for value in values for text in _accelerator_texts(value)):
            name, _, count = text.partition(":")
            if size := re.fullmatch(r"(?i)(?:nvidia:)?(\d{1,4}) ?GB\+?(?::(\d{1,4}))?", text):
                # A card has less usable memory than its name says.
                sizes.append(round(int(size[1]) * 0.9, 1))
                counts.add(int(size[2] or 1))
            elif (gpu := our_gpu(name)) and re.fullmatch(r" *\d{1,4}|", count):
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
        self._carry_over(key, "resources.gpus", None if sizes else list(dict.fromkeys(gpus)))
        self._carry_over(key, "resources.vram", min(sizes, default=None))
        self._carry_over(key, "resources.gpu_count", max(counts) if counts - {1} else None)

    def _read_places(self, places: list[tuple[Any, ...]], nodes: int) -> None:
        providers, regions = [], []
        for infra, *parts in places:
            if infra and any(parts):
                self._leave_out("resources.infra", "it is kept, and cloud, region and zone beside it are not")
            cloud, *within = (None if each == "*" else each for each in (str(infra).split("/") if infra else parts))
            cloud = cloud and cloud_name(cloud)
            if cloud == "runpod" and nodes > 1:
                self._leave_out("resources.infra", "RunPod rents one machine at a time")
                cloud, within = None, []
            is_native = cloud in NATIVE_CLOUDS and nodes == 1
            providers.append(cloud and (cloud if is_native else "skypilot"))
            # SkyPilot's offers name regions and no zones, and its RunPod regions are countries.
            depth = 2 if cloud == "aws" and is_native else 0 if cloud == "runpod" else 1
            for place in filter(None, within[depth:]):
                self._leave_out("resources.infra", f"no offer names {place}")
            within = within[:depth]
            regions.append(next(filter(None, reversed(within)), None if is_native else cloud))
        if all(providers):
            self._carry_over("resources.infra", "resources.providers", list(dict.fromkeys(providers)))
        if all(regions):
            self._carry_over("resources.infra", "resources.regions", list(dict.fromkeys(map(str, regions))))
        elif any(regions):
            self._leave_out("resources.infra", "only some choices name a region; set resources.regions")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _accelerator_texts(value: Any) -> Iterable[str]:
    if isinstance(value, dict):
        return [f"{name}:{count}" if count else name for name, count in value.items()]
    return [text for each in value for text in _accelerator_texts(each)] if isinstance(value, list) else _as_list(value)

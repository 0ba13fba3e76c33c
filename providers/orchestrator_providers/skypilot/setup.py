"""Finds or makes SkyPilot's environment, and asks it which clouds the user can reach."""

import re
import shutil
import subprocess
import sys
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from orchestrator.base.errors import BadInput, Mistake, quoted
from orchestrator.base.masking import Masker
from orchestrator.base.wording import listed
from orchestrator.convert.skypilot.names import cloud_name
from orchestrator.market.provider import Fault, ProviderError, SetupOptions
from orchestrator.market.settings import save_provider_settings
from orchestrator_providers.skypilot.engine import Engine, state_folder
from orchestrator_providers.skypilot.settings import LEFT_OUT, OWN_CLUSTERS, SkyPilotSettings

VERSIONS = ">=0.14,<0.15"
"""With no bound, pip can settle on a release that is years old."""
NAME_A_CLOUD = "name yours, as in `orchestrate setup skypilot --cloud gcp --cloud lambda`"


def own_python() -> Path:
    return state_folder() / "venv" / "bin" / "python"


def set_up(options: SetupOptions, settings: SkyPilotSettings, environment: Mapping[str, str]) -> Iterator[str]:
    asked = [cloud_name(name) for each in options.clouds for name in each.split(",")]
    for name in asked:
        if name in LEFT_OUT:
            raise BadInput(Mistake(f"{name} is not used: {LEFT_OUT[name]}", NAME_A_CLOUD, "--cloud"))
        if name == "runpod" or not re.fullmatch("[a-z]+", name):
            fix = "use `orchestrate setup runpod`" if name == "runpod" else NAME_A_CLOUD
            raise BadInput(Mistake(f"{quoted(name)} is not a cloud that is reached through SkyPilot", fix, "--cloud"))
    clouds = list(dict.fromkeys((*settings.clouds, *asked)))
    engine = yield from _engine(options.python or settings.python, clouds, environment)
    yield f"Using SkyPilot {engine.call('version').result} in {engine.python.parents[1]}. Checking its credentials."
    found, said = engine.call("check", clouds=clouds)
    usable = [name for name in found if name not in ("runpod", *LEFT_OUT) and (name in clouds or not clouds)]
    if (lacking := [name for name in asked if name not in usable]) or not usable:
        yield said.strip()
        which = listed(lacking) if lacking else "any cloud"
        raise ProviderError(
            Fault.CREDENTIALS, f"SkyPilot can't use {which}; follow its advice above, and run this again"
        )
    # The first look at a catalog downloads it, which a plan has no time for.
    engine.call("catalog", clouds=[name for name in usable if name not in OWN_CLUSTERS])
    theirs = {} if engine.python == own_python() else {"python": str(engine.python)}
    save_provider_settings("skypilot", {"clouds": usable, **theirs})
    if dropped := [name for name in settings.clouds if name not in (*usable, *LEFT_OUT)]:
        yield f"SkyPilot can't use {listed(dropped)} any more. Mend the credentials, and add it again with --cloud."
    yield f"Ready: {listed(usable, 'and')}."
    yield from (f"{obstacle}." for obstacle in map(settings.obstacle, usable) if obstacle)
    if "aws" in usable:
        yield "The first launch on AWS creates the role orchestrate-node, with which a cluster ends itself."
    described = {each.infra.partition("/")[0] for each in settings.machines}
    for name in (name for name in usable if name in OWN_CLUSTERS and name not in described):
        yield f"{name} has no price list. Describe its machines under providers.skypilot.machines in config.yaml:"
        yield f"  - {{infra: {name}/NAME, gpu: H100, gpu_count: 8, nodes: 4, cpus: 64, ram: 512GiB, usd_per_hour: ...}}"


def _engine(named: str | None, clouds: Sequence[str], environment: Mapping[str, str]) -> Generator[str, None, Engine]:
    if named:
        return Engine(Path(named).expanduser().absolute(), environment)
    if not own_python().exists() and (command := shutil.which("sky", path=environment.get("PATH"))):
        with suppress(ProviderError):
            (theirs := Engine(Path(command).resolve().with_name("python"), environment)).call("version")
            return theirs
    if not clouds:
        raise BadInput(Mistake("SkyPilot is installed for the clouds that you use, and none is named", NAME_A_CLOUD))
    yield f"Installing SkyPilot for {listed(clouds, 'and')} into {own_python().parents[1]}. It takes a few minutes."
    pip = [own_python(), "-m", "pip", "install", "--quiet", f"skypilot[{','.join(clouds)}]{VERSIONS}"]
    for step in ([sys.executable, "-m", "venv", own_python().parents[1]], pip):
        done = subprocess.run(list(map(str, step)), env=environment, capture_output=True, text=True, check=False)
        if done.returncode:
            # Where Python lacks ensurepip, venv says so on stdout.
            said = Masker(environment)(done.stdout + done.stderr)[-600:].strip()
            raise ProviderError(Fault.CREDENTIALS, f"SkyPilot could not be installed: {said}")
    return Engine(own_python(), environment)

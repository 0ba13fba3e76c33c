"""The wheel, installed outside the checkout. Its dependencies are borrowed; benchmarks/install.py installs them too."""

import json
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from orchestrator.job.starter import task_names

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True)
    return next(folder.glob("*.whl"))


def test_it_holds_its_licence_its_types_and_every_task(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert len([name for name in names if name.endswith(("/py.typed", "/licenses/LICENSE"))]) == 4
    assert sorted(Path(name).stem for name in names if "/tasks/" in name and name.endswith(".yaml")) == task_names()


def test_it_holds_every_providers_prices(wheel):
    snapshots = {path.relative_to(ROOT / "providers").as_posix() for path in ROOT.glob("providers/*/*/prices.csv")}
    assert set() < snapshots <= set(zipfile.ZipFile(wheel).namelist())


@pytest.mark.training
def test_it_writes_a_job_and_rehearses_it(wheel, tmp_path, tiny_model):
    venv.create(prefix := tmp_path / "venv", symlinks=True)
    install = [sys.executable, "-m", "pip", "--python", prefix, "install", "-q", "--no-deps", "--no-index", wheel]
    subprocess.run(install, check=True)
    (next(prefix.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    def run(program, *arguments):
        return subprocess.check_output([prefix / "bin" / program, *arguments], cwd=tmp_path, text=True)

    assert run("python", "-c", "import orchestrator; print(orchestrator.__file__)").startswith(str(prefix))
    assert run("orchestrate", "--version") == f"orchestrate {wheel.name.split('-')[1]}\n"
    run("orchestrate", "init", "--model", tiny_model)
    done = json.loads(run("orchestrate", "launch", "job.yaml", "--rehearse", "--set", "train.steps=2", "--json"))
    assert (done["state"], (tmp_path / "out" / "quickstart" / "adapter_config.json").exists()) == ("succeeded", True)

import ast
import re
import subprocess
import sys
from pathlib import Path

from orchestrator_training import boot

ROOT = Path(__file__).parents[2]
REQUIREMENTS = ROOT / "training" / "orchestrator_training" / "requirements"


def pins(path):
    return {re.sub(r"[_.](?=.*==)", "-", pin).lower() for pin in path.read_text().split()}


def test_machines_get_the_versions_that_are_tested():
    assert pins(REQUIREMENTS / "agent.txt") < pins(REQUIREMENTS / "trl.txt") < pins(ROOT / "constraints.txt")
    assert boot.UV in pins(ROOT / "constraints.txt")
    assert boot.UV in (ROOT / "training" / "Dockerfile").read_text()


def test_the_boot_program_runs_on_an_old_python():
    assert ast.parse(Path(boot.__file__).read_text(), feature_version=(3, 8))


def test_each_environment_has_what_the_agent_and_the_trainer_import():
    for name in ("trl", "trl-vllm", "unsloth", "unsloth-vllm"):
        packages = {pin.partition("==")[0] for pin in pins(REQUIREMENTS / f"{name}.txt")}
        assert {"bitsandbytes", "math-verify", "pydantic", "ruamel-yaml", "tensorboard", *name.split("-")} <= packages


def test_unsloth_has_the_plugin_with_which_vllm_loads_4_bits_and_no_xformers_that_cannot_load():
    with_vllm, without = (pins(REQUIREMENTS / f"{name}.txt") for name in ("unsloth-vllm", "unsloth"))
    assert any(pin.startswith("vllm-bnb-plugin==") for pin in with_vllm)
    assert not [pin for pin in with_vllm | without if pin.startswith(("xformers=", "mslk="))]
    assert "xformers" in (REQUIREMENTS / "excluded.txt").read_text().splitlines()


def test_the_agent_needs_only_its_own_pins_and_the_callback_only_transformers():
    absent = "jinja2 numpy webencodings pathspec platformdirs rich tensorboard torch typer"
    code = f"import sys; sys.modules.update(dict.fromkeys({absent!r}.split()))"
    modules = "orchestrator_training.agent.supervisor, orchestrator.results.hub"
    subprocess.run([sys.executable, "-c", f"{code}; import {modules}"], check=True)
    absent_there = "import sys; sys.modules.update(dict.fromkeys(['webencodings', 'pathspec', 'platformdirs']))"
    subprocess.run([sys.executable, "-c", f"{absent_there}; import orchestrator.rendering.renderer"], check=True)
    subprocess.run([sys.executable, "-c", f"{absent_there}; import orchestrator_training.export.convert"], check=True)
    tree = ast.parse(Path(boot.__file__).with_name("callback.py").read_text(), feature_version=(3, 9))
    assert not [node for node in ast.walk(tree) if "orchestrator" in (getattr(node, "module", None) or "")]

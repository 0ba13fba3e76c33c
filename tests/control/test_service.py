import os
import plistlib
import shutil
import subprocess
from pathlib import Path

import pytest

import orchestrator
from orchestrator.control.process import service
from tests.support.jobs import mistakes_of, write_job
from tests.support.processes import orchestrate, orchestrate_json


@pytest.fixture(autouse=True)
def calls(tmp_path, monkeypatch):
    """Stand-ins for the service managers, and a state folder with an awkward name."""
    (tmp_path / "bin").mkdir()
    for name in ("systemctl", "launchctl"):
        (tmp_path / "bin" / name).write_text(f'#!/bin/sh\necho "$*" >> {tmp_path}/calls\nexit ${{STATUS:-0}}\n')
        (tmp_path / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    monkeypatch.setenv("ORCHESTRATE_HOME", str(tmp_path / '50% "of" $mine'))
    monkeypatch.setenv("RUNPOD_API_KEY", "planted-secret")
    return lambda: (tmp_path / "calls").read_text().splitlines()


def says_that_none_is_installed(folder):
    return "controller install" in " ".join(orchestrator.plan(write_job(folder)).notes)


@pytest.mark.parametrize("is_mac", [False, True])
def test_a_service_is_written_started_and_removed(tmp_path, calls, monkeypatch, is_mac):
    monkeypatch.setattr(service, "_is_mac", lambda: is_mac)
    assert says_that_none_is_installed(tmp_path)
    installed = orchestrator.install_controller()
    written = Path(installed.file).read_bytes()
    assert (installed.running, b"planted" in written, says_that_none_is_installed(tmp_path)) == (True, False, False)
    if is_mac:
        assert plistlib.loads(written)["EnvironmentVariables"]["ORCHESTRATE_HOME"] == os.environ["ORCHESTRATE_HOME"]
        assert calls()[-1].startswith("bootstrap gui/")
    else:
        assert b'50%% \\"of\\" $mine"' in written
        assert calls()[-2:] == ["--user enable orchestrate", "--user restart orchestrate"]
    orchestrator.uninstall_controller()
    assert not Path(installed.file).exists()


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="it needs systemd")
def test_systemd_accepts_the_unit():
    unit = orchestrate_json("controller", "install", "--no-start")["file"]
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert (done.returncode, "orchestrate.service" in done.stderr) == (0, False), done.stderr


def test_a_service_that_cannot_be_started_says_what_is_left_to_do(monkeypatch):
    monkeypatch.setenv("STATUS", "1")
    assert "ctl failed" in orchestrate("controller", "install", expect=1).stdout


def test_the_controller_reads_variables_from_the_users_file():
    path = service.home() / service.ENVIRONMENT_FILE
    path.write_text("# keys\r\nexport A_KEY='a b'\r\n\r\nB = c=d\r\n", "utf-16")
    assert {"A_KEY": "a b", "B": "c=d"}.items() <= service.own_environment().items()
    path.write_text("A=one # mine\nB='a # b' # quoted\nC=p#ss${HOME}\n")
    assert {"A": "one", "B": "a # b", "C": "p#ss${HOME}"}.items() <= service.own_environment().items()
    path.write_text("A=1\nplanted-secret\n")
    (mistake,) = mistakes_of(orchestrator.controller, once=True)
    assert (mistake.line, "planted" in str(mistake)) == (2, False)

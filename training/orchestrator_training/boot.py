"""The first program on a rented machine: python3 boot.py FOLDER SPEC [OPTIONS OF THE AGENT].

It installs what the agent needs, fetches the secrets and the bundled code, and becomes the agent. It travels in the
launch request and runs on whatever Python the machine has, so it is short, and uses only the library of Python 3.8.
"""

from __future__ import annotations

import base64
import faulthandler
import json
import os
import shutil
import subprocess
import sys
import time
import zipfile
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

UV = "uv==0.13.15"
PYTHON = "3.11"
RENEW = "--renew"
LONGEST_S = 900


def unmet(pins: list[str]) -> list[str]:
    """List the pins that this Python lacks. A build label such as +cpu makes no difference."""

    def installed(name: str) -> str | None:
        try:
            return metadata.version(name).split("+")[0]
        except metadata.PackageNotFoundError:
            return None

    return [pin for pin in pins if installed(pin.split("==")[0]) != pin.split("==")[1]]


def find_uv(folder: Path) -> str:
    """Return the path of uv, which is installed into `folder` if need be."""
    own = folder / "uv" / "bin" / "uv"
    found = str(own) if own.exists() else shutil.which("uv")
    if found:
        return found
    if subprocess.call([sys.executable, "-m", "pip", "install", "-q", "--target", str(folder / "uv"), UV]):
        subprocess.check_call([sys.executable, "-m", "venv", str(folder / "uv")])
        subprocess.check_call([str(own.with_name("pip")), "install", "-q", UV])
    return str(own)


def load_secrets(spec: dict[str, Any]) -> None:
    """Move the secrets from the launch request, or from SSM, into the environment."""
    packed = os.environ.pop("ORCHESTRATE_SECRETS", "")
    if packed:
        os.environ.update(json.loads(base64.b64decode(packed)))
    if "ssm" in spec:
        import boto3

        ssm = boto3.client("ssm", region_name=spec["ssm"]["region"])
        for name in spec["ssm"]["names"]:
            value = ssm.get_parameter(Name=name, WithDecryption=True)["Parameter"]["Value"]
            os.environ[name.rsplit("/", 1)[1]] = base64.b64decode(value).decode()
            ssm.delete_parameter(Name=name)


def use_the_runs_session(folder: Path) -> None:
    """Have every AWS client get its keys from `renew`, also in the agent of an earlier release."""
    session = folder / "session.json"
    config = folder / "aws-config"
    session.touch(0o600)
    session.write_text(os.environ.pop("ORCHESTRATE_RUN_SESSION"))
    config.write_text(f'[default]\ncredential_process = "{sys.executable}" "{__file__}" {RENEW} "{session}"\n')
    os.environ["AWS_CONFIG_FILE"] = str(config)


def renew(path: Path) -> None:
    """Print the session's keys. It is renewed with over half an hour left, to outlast a break in the network."""
    import boto3

    session = json.loads(path.read_text())
    if session["Expiration"] - time.time() < 2400:
        keys = (session[name] for name in ("AccessKeyId", "SecretAccessKey", "SessionToken"))
        sts = boto3.Session(*keys).client("sts", session["region"])
        new = sts.assume_role(RoleArn=session["role"], RoleSessionName="orchestrate")["Credentials"]
        session.update(new, Expiration=new["Expiration"].timestamp())
        draft = path.with_suffix(f".{os.getpid()}")
        draft.touch(0o600)
        draft.write_text(json.dumps(session))
        draft.replace(path)
    # botocore asks again 15 minutes before the time that it is told.
    ends = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(session["Expiration"] - 1200))
    print(json.dumps({**session, "Version": 1, "Expiration": ends}))


def fetch_code(url: str, target: Path) -> None:
    parts = urlsplit(url)
    key = parts.path.strip("/") + "/bundle/code.zip"
    if parts.scheme == "file":
        shutil.copyfile("/" + unquote(key, errors="surrogateescape"), target)
        return
    if parts.scheme == "hf":
        from huggingface_hub import HfApi

        namespace, name, key = key.split("/", 2)
        HfApi().download_bucket_files(f"{namespace}/{name}", [(key, target)], raise_on_missing_files=True)
        return
    import boto3
    from botocore.config import Config

    query = dict(parse_qsl(parts.query))
    names = ("access_key_id", "secret_access_key", "session_token")
    keys = {f"aws_{name}": os.environ.get(f"ORCHESTRATE_S3_{name.upper()}") for name in names}
    style = Config(s3={"addressing_style": "path" if "endpoint" in query else "auto"})
    s3 = boto3.Session().client("s3", query.get("region"), endpoint_url=query.get("endpoint"), config=style, **keys)
    s3.download_file(parts.netloc, key, str(target))


def main(folder: Path, packed_spec: str, *options: str) -> None:
    # An install or a download that hangs must not keep the machine. The timer ends with each exec.
    faulthandler.dump_traceback_later(LONGEST_S, exit=True)
    spec = json.loads(base64.b64decode(packed_spec))
    venv = folder / "venv"
    # A prebuilt image has the packages already.
    if Path(sys.prefix) != venv and unmet(spec["pins"]):
        print("Installing the agent's packages.", flush=True)
        uv = find_uv(folder)
        python = str(venv / "bin" / "python")
        subprocess.check_call([uv, "venv", "-q", "--clear", "--python", PYTHON, str(venv)])
        subprocess.check_call([uv, "pip", "install", "-q", "--no-deps", "--python", python, *spec["pins"]])
        os.execv(python, [python, __file__, str(folder), packed_spec, *options])
    load_secrets(spec)
    if "ORCHESTRATE_RUN_SESSION" in os.environ:
        use_the_runs_session(folder)
    fetch_code(spec["store"], folder / "code.zip")
    # A machine that goes on to a sweep's next trial has the last one's code.
    shutil.rmtree(folder / "code", ignore_errors=True)
    with zipfile.ZipFile(folder / "code.zip") as code:
        code.extractall(folder / "code")
    paths = [str(folder / "code"), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, dict.fromkeys(paths)))
    if "signer" in spec:
        os.environ["ORCHESTRATE_EXEC_SIGNER"] = spec["signer"]
    print("Starting the agent.", flush=True)
    agent = [sys.executable, "-m", "orchestrator_training.agent"]
    agent += [spec["store"], str(spec["attempt"]), str(folder / "work")]
    if "metadata" in spec:
        agent += ["--metadata", spec["metadata"]]
    if spec.get("rented", True):
        agent.append("--rented")
    os.execv(sys.executable, [*agent, *options])


if __name__ == "__main__":
    if sys.argv[1] == RENEW:
        renew(Path(sys.argv[2]))
    else:
        main(Path(sys.argv[1]).resolve(), *sys.argv[2:])

"""Starts an OpenAI-compatible server for a finished run on this computer: vLLM, or llama.cpp's."""

import ipaddress
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from orchestrator.base.errors import BadInput, Mistake, OrchestrateError
from orchestrator.base.home import home
from orchestrator.job.gguf import GgufType
from orchestrator.job.values import InvalidValue, pick
from orchestrator.results.converting import gguf_name, template_options
from orchestrator.results.exporting import Say, get_gguf, run_export_step
from orchestrator.results.programs import SERVER, built_program, find_missing_program, find_program, own_tools
from orchestrator.results.whole_model import get_whole_model, require_trained_model
from orchestrator.run.run import Run
from orchestrator.store.manifests import DamagedFolder
from orchestrator.store.opening import open_store

ServerChoice = Literal["auto", "vllm", "llama.cpp"]

LOOPBACK = "127.0.0.1"
PORT = 8000
API_KEY = "ORCHESTRATE_SERVE_KEY"
SERVED_GGUF: GgufType = "q8_0"
"""For a job without `output.gguf`. It changes the answers least of the quantizations, and needs no quantizer."""
STOP_GRACE_S = 20


class _Server(NamedTuple):
    """A server's command, without its address, and the variables that it gets."""

    name: str
    command: list[str]
    variables: dict[str, str]


def serve_run(run: Run, host: str, port: int, server: str, arguments: Sequence[str], say: Say) -> None:
    """Serve the run's result until the server ends or this is interrupted. `arguments` go to the server."""
    try:
        server = pick(server, get_args(ServerChoice))
    except InvalidValue as wrong:
        raise BadInput(Mistake(wrong.problem, wrong.fix, key="--server")) from None
    require_trained_model(run)
    for option in ("--host", "--port"):
        if any(argument.partition("=")[0] == option for argument in arguments):
            raise BadInput(Mistake("stands after --, where it would not be checked", "put it before --", key=option))
    host = _check_address(host, port)
    uses_vllm = server == "vllm" or (server == "auto" and _has_nvidia_gpu())
    try:
        with tempfile.TemporaryDirectory(dir=home(), prefix="serving-") as scratch:
            chosen = (_prepare_vllm if uses_vllm else _prepare_llama_cpp)(run, Path(scratch), say)
            address = f"[{host}]" if ":" in host else host
            say(f"Starting {chosen.name}. The model {run.name} will be at http://{address}:{port}/v1 until Ctrl-C.")
            status = _run_server(chosen, ["--host", host, "--port", str(port), *arguments])
    except (DamagedFolder, OSError) as error:
        raise OrchestrateError(f"Run {run.id} can't be served: {error}.") from None
    if status:
        raise OrchestrateError(f"{chosen.name} ended with status {status}. Its output is above.")


def _check_address(host: str, port: int) -> str:
    """Return the host as an IP address, if it is safe and possible to listen there."""
    try:
        address = ipaddress.ip_address(LOOPBACK if host == "localhost" else host)
    except ValueError:
        raise BadInput(Mistake("is not an IP address", f"give one such as {LOOPBACK}", key="--host")) from None
    if not address.is_loopback and not os.environ.get(API_KEY):
        problem = f"anyone who can reach {host} could use the model"
        raise BadInput(Mistake(problem, f"export {API_KEY} with a key that clients must send", key="--host"))
    if not 0 < port < 2**16:
        raise BadInput(Mistake(f"{port} is not a port", "give a number from 1 to 65535", key="--port"))
    try:
        socket.create_server((str(address), port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        problem = f"port {port} of {host} can't be used: {os.strerror(error.errno or 0)}"
        raise BadInput(Mistake(problem, "choose another with --port")) from None
    return str(address)


def _has_nvidia_gpu() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in {"", "-1"}:
        return False
    try:
        return bool(subprocess.check_output(["nvidia-smi", "--list-gpus"], stderr=subprocess.DEVNULL, timeout=30))
    except (OSError, subprocess.SubprocessError):
        return False


def _prepare_vllm(run: Run, scratch: Path, say: Say) -> _Server:
    """An adapter is merged, because vLLM would take the base's template and stop tokens, and no head of its own."""
    say("Getting the result as a whole model.")
    model = get_whole_model(run, open_store(run.store_url), scratch)
    installed = shutil.which("vllm", path=os.pathsep.join((str(Path(sys.executable).parent), *os.get_exec_path())))
    command = [installed] if installed else _own_program("vllm")
    command += ["serve", str(model), f"--served-model-name={run.name}", "--max-model-len", "auto"]
    options = template_options(run.job)
    if options:
        command += ["--default-chat-template-kwargs", json.dumps(options)]
    if run.job.is_on("trust_remote_code"):
        command.append("--trust-remote-code")
    # Its workers meet at that address. The sampler is compiled on first use, with an nvcc that few computers have.
    defaults = {"VLLM_HOST_IP": LOOPBACK, "VLLM_NO_USAGE_STATS": "1", "VLLM_USE_FLASHINFER_SAMPLER": "0"}
    return _Server("vLLM", command, defaults | _with_key("VLLM_API_KEY"))


def _prepare_llama_cpp(run: Run, scratch: Path, say: Say) -> _Server:
    missing = find_missing_program(SERVER)
    if missing:
        raise BadInput(missing)
    quantization = run.job.output.gguf or SERVED_GGUF
    model = get_gguf(run, open_store(run.store_url), quantization, scratch, say) / gguf_name(quantization)
    program = find_program(own_tools(), SERVER)
    if program is None:
        run_export_step(run, [*_own_program("llama_cpp"), SERVER], say)
        program = built_program(own_tools(), SERVER)
    command = [str(program), "--model", str(model), "--alias", run.name, "--jinja"]
    options = template_options(run.job)
    if options:
        command += ["--chat-template-kwargs", json.dumps(options)]
    return _Server("llama.cpp", command, _with_key("LLAMA_API_KEY"))


def _own_program(module: str) -> list[str]:
    return [sys.executable, "-P", "-u", "-m", f"orchestrator_training.export.{module}", str(own_tools())]


def _with_key(variable: str) -> dict[str, str]:
    """Give this process's variables, with the key under the server's name for it. Other users can read a command."""
    key = os.environ.get(API_KEY)
    return {**os.environ, variable: key} if key else dict(os.environ)


def _run_server(server: _Server, arguments: Sequence[str]) -> int:
    """Wait for the server, and return its status. It does not outlast an interruption."""
    with subprocess.Popen([*server.command, *arguments], env=server.variables, stdin=subprocess.DEVNULL) as process:
        try:
            return process.wait()
        finally:
            process.terminate()
            try:
                process.wait(STOP_GRACE_S)
            except subprocess.TimeoutExpired:
                process.kill()

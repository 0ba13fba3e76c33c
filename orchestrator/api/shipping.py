"""Putting a result to use."""

import os
from collections.abc import Sequence
from pathlib import Path

from orchestrator.control.clients import Clients
from orchestrator.job.paths import resolve
from orchestrator.results.exporting import Exported, Say, export_run
from orchestrator.results.serving import LOOPBACK, PORT, serve_run


def export_gguf(
    run: str,
    to: str | os.PathLike[str] | None = None,
    *,
    quantization: str | None = None,
    force: bool = False,
    say: Say = lambda _: None,
) -> Exported:
    """Write a run's result as a GGUF file, with a Modelfile for Ollama, to the folder `to` or to ID-gguf.

    `quantization` defaults to the job's `output.gguf`, or q4_k_m. `force` replaces files. `say` is told each step.
    """
    _, found = Clients().find(run, for_a_result=True)
    folder = resolve(os.fspath(to or f"{found.id}-gguf"), Path.cwd())
    return export_run(found, folder, quantization, force=force, say=say)


def serve(
    run: str,
    *,
    host: str = LOOPBACK,
    port: int = PORT,
    server: str = "auto",
    arguments: Sequence[str] = (),
    say: Say = lambda _: None,
) -> None:
    """Serve a run's result with the OpenAI API, until interrupted.

    `server` is vllm, llama.cpp, or auto for vLLM where there is an NVIDIA GPU. It gets the `arguments` too.
    """
    _, found = Clients().find(run, for_a_result=True)
    serve_run(found, host, port, server, arguments, say)

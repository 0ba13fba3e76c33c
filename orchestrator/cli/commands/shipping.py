"""`export gguf` and `serve`: put a result to use."""

import signal
import sys
from typing import Annotated

import typer

import orchestrator
from orchestrator.base.wording import printable
from orchestrator.cli.options import AsJson, Force, RunArgument
from orchestrator.cli.output import print_json


def gguf(
    run: RunArgument,
    to: Annotated[str | None, typer.Option(metavar="FOLDER", help="Default: ID-gguf, after the run's id.")] = None,
    quantization: Annotated[
        str | None, typer.Option(metavar="TYPE", help="Default: the job's output.gguf, or q4_k_m.")
    ] = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Write a run's result as a GGUF file for llama.cpp, with a Modelfile for Ollama.

    Example: orchestrate export gguf quickstart --to ollama
    """
    from orchestrator.cli.views.results import show_exported

    _clean_up_when_ended()
    exported = orchestrator.export_gguf(run, to, quantization=quantization, force=force, say=_say)
    if as_json:
        print_json(exported)
    else:
        show_exported(exported)


def serve(
    run: RunArgument,
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[-- OPTIONS]", help="Passed on to the server.")
    ] = None,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Any but loopback needs ORCHESTRATE_SERVE_KEY.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="NUMBER", help="The port to listen on.")] = 8000,
    server: Annotated[
        str, typer.Option(metavar="NAME", help="vllm, llama.cpp, or auto: vLLM where there is an NVIDIA GPU.")
    ] = "auto",
) -> None:
    """Serve a run's result on this computer, with the OpenAI API.

    Example: orchestrate serve quickstart --port 8080
    """
    _clean_up_when_ended()
    orchestrator.serve(run, host=host, port=port, server=server, arguments=arguments or (), say=_say)


def _say(step: str) -> None:
    print(printable(step), file=sys.stderr)


def _clean_up_when_ended() -> None:
    """Treat `kill` and a closed terminal as Ctrl-C, so that no server and no copy of the model is left behind."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)

"""One job file, from examples to a model that is judged and that llama.cpp answers with.

    .venv/bin/python benchmarks/examples_to_gguf.py [FOLDER]

It rehearses SFT and then DPO of SmolLM2-135M-Instruct under one budget, and each stage is preempted once. The rows are
model-written. It needs the package index, for lm-evaluation-harness and llama.cpp's converter, and llama.cpp on
PATH. FOLDER keeps the job, the state and the result.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx2

TASKS = Path(__file__).parents[1] / "tasks"
COMMAND = Path(sys.executable).with_name("orchestrate")
JOB = """\
name: support
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: tickets.jsonl}
lora: {rank: 8}
train: {batch_size: 4}
evaluation: {scorers: [exact_match], tasks: [team.yaml], tasks_as_chat: true, max_answer_tokens: 24}
limits: {budget: $1}
output: {dir: out, gguf: q4_k_m}
stages:
  - name: sft
    train: {steps: 20, learning_rate: 2e-3}
  - name: dpo
    data: {train: replies.jsonl, holdout: 0.2}
    train: {steps: 6, learning_rate: 3e-4}
    gate: {metrics: [reward_accuracy]}
"""
TASK = """\
task: team
dataset_path: json
dataset_kwargs: {data_files: {test: unseen.jsonl}}
test_split: test
output_type: generate_until
doc_to_text: prompt
doc_to_target: team
generation_kwargs: {until: [","], max_gen_toks: 8}
metric_list: [{metric: exact_match}]
"""
UNSEEN = {
    "My card was billed for a plan that I cancelled.": "billing",
    "The invoice shows the wrong amount.": "billing",
    "The courier left my package at another house.": "shipping",
    "My order has been in transit for three weeks.": "shipping",
    "I am locked out after too many login attempts.": "account",
    "I want to change the password on my profile.": "account",
}
QUESTIONS = {f"Route this ticket: {ticket}": f"team: {team}" for ticket, team in UNSEEN.items()}


def write_job(folder: Path) -> None:
    for name in ("tickets.jsonl", "replies.jsonl"):
        shutil.copy(TASKS / name, folder)
    rows = ({"prompt": prompt, "team": team} for prompt, team in QUESTIONS.items())
    (folder / "unseen.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "team.yaml").write_text(TASK)
    (folder / "job.yaml").write_text(JOB)


def ask_llama_cpp(gguf: Path) -> Iterator[str]:
    """Put the task's questions to a file, with nothing of ours in between."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["llama-server", "--model", str(gguf), "--jinja", "--port", str(port), "--threads", "1"]
    with (
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server,
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=300) as client,
    ):
        try:
            while not is_ready(client):
                assert server.poll() is None, "llama-server has ended"
                time.sleep(0.5)
            for prompt in QUESTIONS:
                question = {"messages": [{"role": "user", "content": prompt}], "temperature": 0, "max_tokens": 24}
                (choice,) = client.post("/v1/chat/completions", json=question).json()["choices"]
                assert choice["finish_reason"] == "stop", choice
                yield choice["message"]["content"]
        finally:
            server.terminate()


def is_ready(client: httpx2.Client) -> bool:
    try:
        return client.get("/health").is_success
    except httpx2.TransportError:
        return False


def orchestrate(*arguments: str | Path) -> Any:
    return json.loads(subprocess.run([COMMAND, *arguments, "--json"], stdout=subprocess.PIPE, check=True).stdout)


def measure(folder: Path) -> None:
    write_job(folder)
    os.environ.update(ORCHESTRATE_HOME=str(folder / "home"), ORCHESTRATE_OFFLINE="1")
    pipeline = orchestrate("launch", folder / "job.yaml", "--rehearse", "--preempt-at", "3")
    for stage in pipeline["stages"]:
        print(f"{stage['name']}: {[(attempt['last_step'], attempt['end_reason']) for attempt in stage['attempts']]}")
    trained = [answer["tuned"] for answer in orchestrate("try", "support", *QUESTIONS)["answers"]]
    print("The trained weights answer:", *trained, sep="\n  ")
    unquantized, _ = orchestrate("export", "gguf", "support", "--quantization", "f16", "--to", folder / "f16")["files"]
    for gguf in (folder / "out" / "gguf" / "model-q4_k_m.gguf", Path(unquantized)):
        answers = list(ask_llama_cpp(gguf))
        print(f"llama.cpp answers from {gguf.name}, of {gguf.stat().st_size / 1e6:.0f} MB:", *answers, sep="\n  ")
        same = sum(answer == ours for answer, ours in zip(answers, trained, strict=True))
        right = sum(map(str.startswith, answers, QUESTIONS.values()))
        print(f"Of {len(answers)}, {same} are those of the trained weights, and {right} name the right team.")


def main() -> None:
    if not shutil.which("llama-server"):
        sys.exit("llama-server is not on PATH. Install llama.cpp, from Homebrew or conda-forge.")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        folder = Path(sys.argv[1] if sys.argv[1:] else temporary).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        measure(folder)


if __name__ == "__main__":
    main()

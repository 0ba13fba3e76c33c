"""After training: the result goes to the store, then it is merged and converted, and then it is pushed."""

import math
import os
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from orchestrator.base.masking import Masker
from orchestrator.base.wording import counted, listed
from orchestrator.job.gguf import WRITTEN_BY_CONVERTER, GgufType
from orchestrator.results.card import CARD, model_card
from orchestrator.results.converting import GGUF_FOLDER, gguf_command
from orchestrator.results.merging import add_adapter, merge_command
from orchestrator.results.programs import QUANTIZER, find_program, has_compiler, own_tools
from orchestrator.store.manifests import files_in, folder_gib
from orchestrator.store.records import Publication, utc_now
from orchestrator.store.run_store import (
    RunStore,
    best_prefix,
    gguf_prefix,
    merged_prefix,
    result_prefix,
    unfinished_prefix,
)
from orchestrator_training.agent.compiler import install_with_apt
from orchestrator_training.agent.exits import describe_exit
from orchestrator_training.agent.preparation import PreparedMachine
from orchestrator_training.agent.processes import AttemptStopped, CommandRunner
from orchestrator_training.agent.reporter import Reporter
from orchestrator_training.agent.retry import RETRY_FOR_S, with_retries
from orchestrator_training.agent.script_files import TRAINING_ARGS
from orchestrator_training.agent.stray_files import MAX_BYTES, MAX_FILES, StrayFiles
from orchestrator_training.agent.traffic import TrafficMeter
from orchestrator_training.agent.uploads import Uploader


class _NotPublished(Exception):
    """The merge, the conversion or the push has not happened. The message tells the user why."""


@contextmanager
def _as_not_published(step: str) -> Iterator[None]:
    """Keep a stop or a full disk from ending an attempt whose result is stored."""
    try:
        yield
    except AttemptStopped as stop:
        raise _NotPublished(f"{step} was cut short: {stop}.") from stop
    except OSError as error:
        raise _NotPublished(f"{step} failed: {error}.") from error


class ResultPublisher:
    """Stores, merges, converts and pushes what an attempt has produced.

    It is made before training, to see what the working folder holds by then.
    """

    def __init__(
        self,
        run: RunStore,
        prepared: PreparedMachine,
        reporter: Reporter,
        traffic: TrafficMeter,
        commands: CommandRunner,
        uploader: Uploader,
        *,
        rented: bool,
    ) -> None:
        self._rented = rented
        self._run = run
        self._prepared = prepared
        self._reporter = reporter
        self._traffic = traffic
        self._commands = commands
        self._uploader = uploader
        self._spec = prepared.spec
        self._job = prepared.spec.task.job
        self._base = str(self._spec.model_folder or self._spec.task.model)
        self._attempt = prepared.spec.assignment.attempt
        self._in_working_folder = StrayFiles(self._spec.user_code, self._job.secrets)
        self._in_checkpoint_folder = StrayFiles(self._spec.restored, self._job.secrets)

    def publish(self) -> None:
        """Store the result, then merge, convert and push it if the job asks for that.

        Once the result is in the store the run has succeeded, whatever becomes of the rest.
        """
        result = self._spec.result
        output = self._job.output
        if self._spec.task.evaluates:
            self._reporter.update(has_result=False)
            result.mkdir(exist_ok=True)
            self._upload(result_prefix(self._attempt), result)
            return
        if self._job.command:
            if not files_in(result):
                self._publish_stray_files()
                return
            self._drop_arguments_with_secrets()
        needs_card = output.hub_repo or not self._job.command
        if needs_card and not (result / CARD).exists():
            (result / CARD).write_text(self._model_card(), "utf-8")
        self._upload(result_prefix(self._attempt), result)
        self._store_best()
        if output.merge or output.gguf or output.hub_repo:
            self._finish()

    def store_unfinished(self, unsaved_files: Collection[str]) -> None:
        """Store the output of a user's own command that has not succeeded, and its saves that no checkpoint has."""
        result = self._spec.result
        if files_in(result):
            self._drop_arguments_with_secrets()
            has_output = True
        else:
            has_output = self._collect(self._in_working_folder, "the working folder")
        saves = self._in_checkpoint_folder.move_into(result / "checkpoint", set(unsaved_files))
        if not (has_output or saves.moved):
            return
        with suppress(AttemptStopped):
            if self._upload(unfinished_prefix(self._attempt), result, retry_for_s=RETRY_FOR_S):
                self._reporter.note(f"`orchestrate fetch {self._spec.task.run_id}` gets what the command has written.")

    def _store_best(self) -> None:
        """Store the weights that scored best, if they are not the result. A checkpoint has them too, so it may fail."""
        summary = self._reporter.heartbeat.summary
        if summary and summary.best_step and summary.best_step != summary.step:
            with suppress(AttemptStopped):
                self._upload(best_prefix(self._attempt), self._spec.best, RETRY_FOR_S, summary.best_step)

    def _publish_stray_files(self) -> None:
        """Store what a command has written elsewhere as its result, since its output folder is empty."""
        has_work = self._collect(self._in_working_folder, "the working folder")
        has_saves = self._collect(self._in_checkpoint_folder, "ORCHESTRATE_CHECKPOINT_DIR", "checkpoint")
        if not (has_work or has_saves):
            self._reporter.update(has_result=False)
            self._reporter.note("The command left nothing in ORCHESTRATE_OUTPUT_DIR, so there is no result.")
        elif self._job.output.hub_repo:
            self._reporter.note(f"They may hold data, so they are not pushed to {self._job.output.hub_repo}.")
        self._upload(result_prefix(self._attempt), self._spec.result)

    def _drop_arguments_with_secrets(self) -> None:
        for path in files_in(self._spec.result).values():
            if path.name == TRAINING_ARGS and self._reporter.holds_a_secret(path.read_text("latin-1")):
                path.unlink()
                self._reporter.note(f"{TRAINING_ARGS} holds a secret, so it is left out of the result.")

    def _collect(self, stray_files: StrayFiles, origin: str, subfolder: str = "") -> bool:
        """Move stray files into the empty output folder, and tell the user. Returns whether there were any."""
        moved, left_out = stray_files.move_into(self._spec.result / subfolder)
        if moved:
            kept = counted(len(moved), "file")
            self._reporter.note(f"ORCHESTRATE_OUTPUT_DIR is empty. Kept in its place: {kept} written to {origin}.")
        if left_out:
            names = left_out[:3]
            if len(left_out) > 3:
                names.append(f"{len(left_out) - 3:,} more")
            limit = f"{MAX_BYTES / 2**30:.0f} GiB in {MAX_FILES:,} files"
            self._reporter.note(f"At most {limit} are kept of {origin}, which leaves out {listed(names, 'and')}.")
        return bool(moved)

    def _model_card(self) -> str:
        assignment = self._reporter.assignment
        now = utc_now()
        hours = (now - (assignment.started_at or now)).total_seconds() / 3600
        usd = assignment.usd_before + hours * assignment.allowance.usd_per_hour + self._traffic.total_usd(assignment)
        usd += assignment.tariff.result_usd
        return model_card(self._spec.task, self._reporter.heartbeat, usd, assignment.attempt)

    def _finish(self) -> None:
        output = self._job.output
        # The controller goes by this if the machine is lost from here on.
        steps = {"the merge": output.merge, "the conversion": output.gguf, "the push": output.hub_repo}
        pending = listed([step for step, is_wanted in steps.items() if is_wanted])
        self._reporter.update(publication=Publication(error=f"The machine ended before {pending} was done."))
        with_retries(self._reporter.flush)
        publication = Publication()
        errors = []
        if output.merge:
            try:
                self._merge()
                publication = publication.but(merged=True)
            except _NotPublished as error:
                errors.append(str(error))
        folder = self._spec.merged if publication.merged else self._spec.result
        if output.gguf and not errors:
            try:
                self._convert(output.gguf, folder)
                publication = publication.but(gguf=True)
            except _NotPublished as error:
                errors.append(str(error))
        if output.hub_repo and self._spec.task.rehearsal:
            self._reporter.note(f"A rehearsal pushes nothing to {output.hub_repo}.")
        elif output.hub_repo:
            from orchestrator.results.hub import files_with_secrets

            withheld = files_with_secrets(folder, Masker(os.environ, self._job.secrets))
            publication = publication.but(withheld=withheld)
            try:
                publication = publication.but(url=self._push(output.hub_repo, folder, withheld))
            except _NotPublished as error:
                errors.append(str(error))
        error_text = self._reporter.sanitize("\n".join(errors))
        self._reporter.update(publication=publication.but(error=error_text))

    def _merge(self) -> None:
        """Merge the adapter into its base, and store that. Raises `_NotPublished`."""
        spec = self._spec
        with _as_not_published("The merge"):
            self._write_merged()
            add_adapter(spec.result, spec.merged)
            # It can be repeated from the result, so it is not worth a long wait for the store.
            if not self._upload(merged_prefix(self._attempt), spec.merged, retry_for_s=RETRY_FOR_S):
                raise _NotPublished("The store did not take the merge.")

    def _write_merged(self) -> None:
        spec = self._spec
        self._reporter.update(phase="merging")
        self._run_step(
            "The merge", merge_command(spec.task, self._base, spec.result, spec.merged, self._prepared.python)
        )

    def _convert(self, quantization: GgufType, published: Path) -> None:
        """Write and store the GGUF file, and add it to the folder that is `published`. Raises `_NotPublished`."""
        spec = self._spec
        folder = spec.folder / GGUF_FOLDER
        model = spec.result if self._job.tuning == "full" else spec.merged
        with _as_not_published("The conversion to GGUF"):
            if not model.exists():
                self._write_merged()
            self._reporter.update(phase="converting")
            tools = spec.folder.parent if self._rented else own_tools()
            can_quantize = quantization in WRITTEN_BY_CONVERTER or has_compiler() or find_program(tools, QUANTIZER)
            if self._rented and not can_quantize:
                install_with_apt(["g++"], QUANTIZER, spec.folder, self._prepared.environment, self._commands)
            command = gguf_command(spec.task, self._base, model, folder, quantization, tools, self._prepared.python)
            self._run_step("The conversion to GGUF", command)
            if not self._upload(gguf_prefix(self._attempt), folder, retry_for_s=RETRY_FOR_S):
                raise _NotPublished("The store did not take the GGUF file.")
            folder.rename(published / GGUF_FOLDER)

    def _run_step(self, step: str, command: list[str]) -> None:
        status = self._commands.run(command, self._spec.folder, self._prepared.environment)
        if status:
            raise _NotPublished(f"{step} {describe_exit(status)}: {self._reporter.tail(1)}")

    def _push(self, repo: str, folder: Path, withheld: tuple[str, ...]) -> str:
        """Push a folder to the Hub, and return its address there. Raises `_NotPublished`."""
        from orchestrator.results.hub import PushRefused, push

        control = with_retries(self._run.control)
        if not (control and control.current_assignment(self._attempt)):
            raise _NotPublished("The push was left to the attempt that replaced this one.")
        if control.cancel:
            raise _NotPublished("The push was not made, because the run was cancelled.")
        self._reporter.update(phase="publishing")
        self._traffic.add_onward(folder_gib(folder) * self._spec.assignment.tariff.publish_usd_per_gib)
        message = f"Run {self._spec.task.run_id}"
        try:
            return push(folder, repo, os.environ, private=self._job.output.private, message=message, withheld=withheld)
        except PushRefused as error:
            raise _NotPublished(f"The push to {repo} failed: {error}.") from error

    def _upload(self, prefix: str, folder: Path, retry_for_s: float = math.inf, step: int = 0) -> bool:
        """Upload a folder that the user is to fetch. Returns whether the store took it in time."""
        heartbeat = self._reporter.heartbeat
        step = step or (heartbeat.summary.step if heartbeat.summary else heartbeat.step)
        self._reporter.update(phase="uploading")
        self._traffic.add_onward(folder_gib(folder) * self._spec.assignment.tariff.deliver_usd_per_gib)
        give_up_at = time.monotonic() + retry_for_s
        return self._uploader.upload(prefix, folder, step, lambda: time.monotonic() > give_up_at)

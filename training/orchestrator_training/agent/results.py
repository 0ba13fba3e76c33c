"""After training: the result goes to the store, then it is merged, and then it is pushed."""

import math
import os
import sys
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from orchestrator.base.masking import Masker
from orchestrator.base.wording import counted, listed
from orchestrator.results.card import CARD, model_card
from orchestrator.results.merging import add_adapter, merge_command
from orchestrator.store.manifests import files_in, folder_gib
from orchestrator.store.records import Publication, utc_now
from orchestrator.store.run_store import RunStore, merged_prefix, result_prefix, unfinished_prefix
from orchestrator_training.agent.preparation import PreparedMachine
from orchestrator_training.agent.processes import AttemptStopped, CommandRunner, describe_exit
from orchestrator_training.agent.reporter import Reporter
from orchestrator_training.agent.retry import PATIENCE_S, with_retries
from orchestrator_training.agent.script_files import ARGUMENTS
from orchestrator_training.agent.stray_files import MOST_BYTES, MOST_FILES, StrayFiles
from orchestrator_training.agent.uploads import Uploader


class ResultPublisher:
    """It is made before training, to see what the working folder holds by then."""

    def __init__(
        self, run: RunStore, prepared: PreparedMachine, reporter: Reporter, commands: CommandRunner, uploader: Uploader
    ) -> None:
        self._run, self._prepared, self._reporter, self._commands = run, prepared, reporter, commands
        self._spec, self._uploader = prepared.spec, uploader
        self._in_the_working_folder = StrayFiles(self._spec.user_code, self._spec.task.job.secrets)
        self._in_the_checkpoint_folder = StrayFiles(self._spec.restored, self._spec.task.job.secrets)

    def keep_the_unfinished(self, untaken: Collection[str]) -> None:
        """Store the output of a user's own command that has not succeeded, and its saves that no checkpoint has."""
        has_some = self._look_over_the_output() or self._take(self._in_the_working_folder, "the working folder")
        saved, _ = self._in_the_checkpoint_folder.move_into(self._spec.result / "checkpoint", set(untaken))
        if has_some or saved:
            spec = self._spec
            with suppress(AttemptStopped):
                if self._upload(unfinished_prefix(spec.assignment.attempt), spec.result, patience_s=PATIENCE_S):
                    self._reporter.note(f"`orchestrate fetch {spec.task.run_id}` gets what the command has written.")

    def finish(self) -> None:
        """Once the result is in the store the run has succeeded, whatever becomes of the rest."""
        spec, output = self._spec, self._spec.task.job.output
        if spec.task.job.command and not self._look_over_the_output():
            has_some = self._take(self._in_the_working_folder, "the working folder")
            has_some |= self._take(self._in_the_checkpoint_folder, "ORCHESTRATE_CHECKPOINT_DIR", "checkpoint")
            if not has_some:
                self._reporter.update(has_result=False)
                self._reporter.note("The command left nothing in ORCHESTRATE_OUTPUT_DIR, so there is no result.")
            elif output.hub_repo:
                self._reporter.note(f"They may hold data, so they are not pushed to {output.hub_repo}.")
            self._upload(result_prefix(spec.assignment.attempt), spec.result)
            return
        if not (spec.result / CARD).exists() and (output.hub_repo or not spec.task.job.command):
            (spec.result / CARD).write_text(self._card(), "utf-8")
        self._upload(result_prefix(spec.assignment.attempt), spec.result)
        if not (output.merge or output.hub_repo):
            return
        # The controller goes by this if the machine is lost from here on.
        self._reporter.update(publication=Publication(error="The machine ended before the merge or the push was done."))
        with_retries(self._reporter.flush)
        errors = [self._merge()] if output.merge else []
        publication = Publication(merged=errors == [""])
        if output.hub_repo and spec.task.rehearsal:
            self._reporter.note(f"A rehearsal pushes nothing to {output.hub_repo}.")
        elif output.hub_repo:
            from orchestrator.results.hub import files_with_secrets

            folder = spec.merged if publication.merged else spec.result
            withheld = files_with_secrets(folder, Masker(os.environ, spec.task.job.secrets))
            url, error = self._push(output.hub_repo, folder, withheld)
            publication, errors = publication.but(url=url, withheld=withheld), [*errors, error]
        self._reporter.update(
            publication=publication.but(error=self._reporter.sanitize("\n".join(filter(None, errors))))
        )

    def _look_over_the_output(self) -> bool:
        """False if there is none."""
        files = files_in(self._spec.result).values()
        for path in (path for path in files if path.name == ARGUMENTS):
            if self._reporter.holds_a_secret(path.read_text("latin-1")):
                path.unlink()
                self._reporter.note(f"{ARGUMENTS} holds a secret, so it is left out of the result.")
        return bool(files)

    def _take(self, leftovers: StrayFiles, origin: str, subfolder: str = "") -> bool:
        """Put them in the empty output folder. False if there are none."""
        moved, left = leftovers.move_into(self._spec.result / subfolder)
        if moved:
            kept = counted(len(moved), "file")
            self._reporter.note(f"ORCHESTRATE_OUTPUT_DIR is empty. Kept in its place: {kept} written to {origin}.")
        if left:
            names = listed([*left[:3], *[f"{len(left) - 3:,} more"] * (len(left) > 3)], "and")
            limit = f"{MOST_BYTES / 2**30:.0f} GiB in {MOST_FILES:,} files"
            self._reporter.note(f"At most {limit} are kept of {origin}, which leaves out {names}.")
        return bool(moved)

    def _card(self) -> str:
        assignment, now = self._reporter.assignment, utc_now()
        hours = (now - (assignment.started_at or now)).total_seconds() / 3600
        usd = assignment.usd_before + hours * assignment.allowance.usd_per_hour + self._reporter.traffic_usd
        usd += assignment.tariff.result_usd
        return model_card(self._spec.task, self._reporter.heartbeat, usd, assignment.attempt)

    def _merge(self) -> str:
        """Returns what went wrong."""
        spec, task = self._spec, self._spec.task
        self._reporter.update(phase="merging")
        base, python = str(spec.model_folder or task.model), self._prepared.python or sys.executable
        try:
            command = merge_command(task, base, spec.result, spec.merged, python)
            if status := self._commands.run(command, spec.folder, self._prepared.environment):
                return f"The merge {describe_exit(status)}: {''.join(list(self._reporter.last_lines)[-1:])}"
            add_adapter(spec.result, spec.merged)
            # It can be repeated from the result, so it is not worth a long wait for the store.
            if not self._upload(merged_prefix(spec.assignment.attempt), spec.merged, patience_s=PATIENCE_S):
                return "The store did not take the merge."
        except AttemptStopped as stop:
            return f"The merge was cut short: {stop}."
        except OSError as error:
            return f"The merge failed: {error}."
        return ""

    def _push(self, repo: str, folder: Path, withheld: tuple[str, ...]) -> tuple[str | None, str]:
        from orchestrator.results.hub import PushRefused, push

        task, control = self._spec.task, with_retries(self._run.control)
        if not (control and control.names(self._spec.assignment.attempt)):
            return None, "The push was left to the attempt that replaced this one."
        if control.cancel:
            return None, "The push was not made, because the run was cancelled."
        self._reporter.update(phase="publishing")
        self._reporter.count_onward(folder_gib(folder) * self._spec.assignment.tariff.publish_usd_per_gib)
        try:
            message = f"Run {task.run_id}"
            return push(
                folder, repo, os.environ, private=task.job.output.private, message=message, withheld=withheld
            ), ""
        except PushRefused as error:
            return None, f"The push to {repo} failed: {error}."

    def _upload(self, prefix: str, folder: Path, patience_s: float = math.inf) -> bool:
        heartbeat = self._reporter.heartbeat
        step = heartbeat.summary.step if heartbeat.summary else heartbeat.step
        self._reporter.update(phase="uploading")
        self._reporter.count_onward(folder_gib(folder) * self._spec.assignment.tariff.deliver_usd_per_gib)
        give_up_at = time.monotonic() + patience_s
        return self._uploader.send(prefix, folder, step, is_outdated=lambda: time.monotonic() > give_up_at)

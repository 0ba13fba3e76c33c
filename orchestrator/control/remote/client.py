"""How commands reach a remote controller: letters go into the store, and its database comes out.

A request that spends money follows a greeting, and lapses with it. So a launch that no controller answers has written
nothing that could rent a machine later, and no two computers' clocks are ever compared.
"""

import logging
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import cached_property

from filelock import FileLock

from orchestrator.base.errors import BadInput, Mistake, OrchestrateError
from orchestrator.base.masking import Masker
from orchestrator.base.wording import span
from orchestrator.control.client import NO_NEEDS, POLL_S, ControllerClient, Doubt, Needs, Oversight
from orchestrator.control.exec_keys import team_exec_key
from orchestrator.control.remote.mailbox import Mailbox
from orchestrator.control.remote.records import (
    IDLE_HEAD_EVERY,
    PROTOCOL,
    SILENT_AFTER,
    SLOWEST_LOOK_S,
    Answer,
    Head,
    Letter,
)
from orchestrator.control.remote.secrets import lasting_aws_keys, logins_to_send, seal
from orchestrator.control.remote.state import catch_up, last_head
from orchestrator.control.requests import Request
from orchestrator.market.accounts import Accounts
from orchestrator.market.binding import Environment
from orchestrator.market.hosting import ControllerHost
from orchestrator.market.provider import ProviderError
from orchestrator.market.store_urls import team_store_url
from orchestrator.state.database import DatabaseLost
from orchestrator.state.replica import Replica, replica_path
from orchestrator.store.base import StoreUnavailable
from orchestrator.store.records import utc_now

ANSWER_LIMIT_S = 45
"""Longer than a greeting lasts, so that a request which is given up can no longer be applied."""
START_LIMIT_S = 420
"""For a hosted controller, whose machine may have to be made."""
START_EVERY_S = 15
RESEND_AFTER_S = 5
GREETING_KEPT_S = 10
TRIES = 3

log = logging.getLogger(__name__)


class NoAnswer(OrchestrateError):
    """No controller has answered in time, and nothing has been asked of one."""


class Unconfirmed(OrchestrateError):
    """A request has been sent, and it is not known what has become of it."""


class RemoteClient(ControllerClient):
    """The way to the controller that serves config.yaml's `store`."""

    is_on_another_computer = True

    def __init__(
        self,
        accounts: Accounts | None = None,
        *,
        elapsed_s: Callable[[], float] | None = None,
        sleep: Callable[[float], None] | None = None,
    ) -> None:
        self._accounts = accounts or Accounts()
        self.team_store: str = team_store_url(self._accounts)
        self.mailbox = Mailbox(self.team_store, self._accounts)
        self._elapsed_s, self._sleep = elapsed_s or time.monotonic, sleep or time.sleep
        self._greeting: tuple[str, float] | None = None
        self._read_at_s: float | None = None
        self._started_at_s: float | None = None
        self._patience_s = ANSWER_LIMIT_S
        self._warnings: set[str] = set()
        self._unreadable: Doubt | None = None

    @property
    def database(self) -> Replica:
        """The published state. While the store can't be reached, the last copy serves, with a warning."""
        if self._read_at_s is None:
            self._read_if_possible()
        return self._replica

    @property
    def has_database(self) -> bool:
        return self.head is not None

    @property
    def head(self) -> Head | None:
        """The controller's last word, or None if the store has never had one."""
        return last_head(self.database)

    @property
    def place(self) -> str:
        head = self.head
        return f"the remote controller on {head.computer}" if head else "the remote controller"

    @property
    def can_train(self) -> bool:
        head = self.head
        return head is None or head.can_train

    @property
    def grants_one_run(self) -> bool:
        head = self.head
        return head is None or head.grants_one_run

    def monthly_budget(self, accounts: Accounts) -> float | None:
        head = self.head
        return head.monthly_budget if head else accounts.settings.monthly_budget

    def keep_for(self, accounts: Accounts) -> timedelta | None:
        head = self.head
        return head.keep_for if head else None

    def why_not(self, provider: str) -> str | None:
        head = self.head
        needed = self._accounts.provider(provider).secret_variables
        if head is None or provider in head.providers:
            return None
        if not needed:
            return "its login can't be sent to the remote controller, so set it up on that computer"
        if "AWS_ACCESS_KEY_ID" in needed and not lasting_aws_keys(self._accounts.environment):
            return "your login is temporary, and the remote controller has none of its own"
        return None

    @property
    def owner(self) -> str | None:
        head = self.head
        return head.owner if head else None

    def exec_key(self) -> bytes:
        head = self.head
        assert head, "a run of the remote controller is known only from its head"
        return team_exec_key(head.public_key, self._accounts.settings.team_key)

    def latest(self) -> Replica:
        self._read()
        return self._replica

    def catch_up(self) -> None:
        if self._read_at_s is None or self._elapsed_s() - self._read_at_s >= self.mailbox.store.poll_s:
            self._read_if_possible()

    def refreshed(self) -> Replica:
        """Return the published state, and see to a controller that runs need and that is not there."""
        self.catch_up()
        absence = self.absence()
        if absence:
            self._warn("absent", absence)
            self._start_the_host()
        return self._replica

    def absence(self) -> str | None:
        """Give a warning if runs need the controller, and it is not there."""
        head = self.head
        if head is None or not head.is_needed:
            return None
        silence = utc_now() - head.at
        if not head.has_left and silence < SILENT_AFTER:
            return None
        return (
            f"Nothing has come from {self.place} for {span(max(silence.total_seconds(), 0))}, so this may be out of "
            "date. Machines keep to their limits meanwhile, and a lost one is not replaced."
        )

    def oversight(self) -> Oversight:
        self.catch_up()
        head = self.head
        if self._unreadable:
            return Oversight((self._unreadable,))
        if head is None:
            return Oversight()
        is_hosted = self.mailbox.host() is not None
        silence = utc_now() - head.at
        absence = self.absence()
        if absence is None and not head.has_left and silence >= IDLE_HEAD_EVERY + SILENT_AFTER:
            absence = f"Nothing has come from {self.place} for {span(silence.total_seconds())}. It was idle then."
        command = "orchestrate controller --serve"
        if is_hosted:
            command = "orchestrate status" if head.is_needed else "orchestrate doctor"
        if absence:
            return Oversight((Doubt("The remote controller is silent", absence, command),))
        has_duties = self._replica.query("SELECT 1 FROM schedules WHERE NOT json_extract(document, '$.paused')")
        if head.has_left and has_duties and not is_hosted:
            text = "None of its schedules fires until it runs again."
            return Oversight((Doubt("The remote controller has left", text, command, hides_machines=False),))
        return Oversight(has_own_machine=is_hosted and not head.has_left)

    def will_be_there(self) -> bool:
        """Whether a controller is serving, or its host wakes it when a schedule is due."""
        head = self.head
        with suppress(StoreUnavailable):
            if self._host:
                return True
        return head is not None and not head.has_left and utc_now() - head.at < IDLE_HEAD_EVERY + SILENT_AFTER

    def pause(self, seconds: float = POLL_S) -> None:
        self._sleep(seconds)
        self.refreshed()

    def greet(self) -> None:
        """Return once a controller of this release has answered. Raises `NoAnswer` if none does."""
        if self._greeting and self._elapsed_s() - self._greeting[1] < GREETING_KEPT_S:
            return
        self.mailbox.store.create()
        letter = Letter(id=_new_id())
        self._send_despite_errors(letter)
        if self._await_answer(letter) is None:
            with suppress(StoreUnavailable):
                self.mailbox.delete_letters([letter.id])
            fix = "`orchestrate doctor` checks it" if self._host else "start one with `orchestrate controller --serve`"
            raise NoAnswer(
                f"No controller has answered in {self._store_name} within {span(self._patience_s)}. "
                f"Nothing was rented, and nothing will be.\n  fix: {fix}, or pass --here to use this computer's"
            )
        head = self.head
        if head and head.protocol < PROTOCOL:
            problem = f"{self.place} is of an older release than this command"
            fix = "upgrade orchestrate there and start it again; `orchestrate controller up` does that for a hosted one"
            raise BadInput(Mistake(problem, fix))
        self._greeting = letter.id, self._elapsed_s()

    def submit(self, request: Request, needs: Needs = NO_NEEDS, environment: Environment | None = None) -> None:
        if request.can_wait:
            self._submit_for_whenever(request)
            return
        accounts = self._accounts if environment is None else Accounts(environment, self._accounts.settings)
        logins = logins_to_send(accounts, needs)
        for _ in range(TRIES):
            self.greet()
            head = self.head
            assert head, "a controller has answered"
            assert self._greeting, "a controller has answered"
            sealed = seal(logins, needs.secrets, head.public_key) if request.keys else None
            letter = _letter_of(request).but(greeting=self._greeting[0], environment=sealed)
            self._send_despite_errors(letter)
            answer = self._await_answer(letter)
            if answer is None:
                raise self._take_back(request)
            if not answer.is_too_late:
                answer.raise_if_refused()
                return
            self._greeting = None
        raise NoAnswer(
            "The remote controller keeps restarting, or is too slow. Nothing was rented, and nothing will be."
        )

    def _send_despite_errors(self, letter: Letter) -> None:
        """A write that fails may have arrived all the same. If it has not, the wait for its answer repeats it."""
        with suppress(StoreUnavailable):
            self.mailbox.send(letter)

    def _submit_for_whenever(self, request: Request) -> None:
        letter = _letter_of(request)
        self.mailbox.send(letter)
        answer = self._await_answer(letter)
        if answer is None:
            raise Unconfirmed(
                f"No controller has answered in {self._store_name}. The request waits there for the next one. "
                "Machines keep to their limits meanwhile.\n  fix: start one with `orchestrate controller --serve`"
            )
        answer.raise_if_refused()

    def _take_back(self, request: Request) -> Unconfirmed:
        """Have whatever an unanswered request may have started ended, and say so."""
        problem = f"The answer of {self.place} has not come, so it may or may not have taken the request."
        undo = request.undo()
        if undo:
            with suppress(StoreUnavailable):
                self.mailbox.send(_letter_of(undo))
                return Unconfirmed(f"{problem} If it has, a cancel that waits in the store ends the work.")
        return Unconfirmed(f"{problem} Look with `orchestrate status` once it is back.")

    def _await_answer(self, letter: Letter) -> Answer | None:
        """Wait for an answer that no later controller can have missed. A letter that has got lost is sent again."""
        sent_at_s = self._elapsed_s()
        trouble: StoreUnavailable | None = None
        while self._elapsed_s() - sent_at_s < self._patience_s:
            self._sleep(self.mailbox.store.poll_s / 6)
            try:
                head = self._read()
                answer = self._answer_to(letter) if head else None
                if head and answer and self.mailbox.listing().terms[-1] == head.term:
                    return answer
                waited_s = self._elapsed_s() - sent_at_s
                if waited_s > RESEND_AFTER_S and not answer and letter.id not in self.mailbox.listing().letters:
                    self.mailbox.send(letter)
                if head is None or head.has_left or waited_s > SLOWEST_LOOK_S + RESEND_AFTER_S:
                    self._start_the_host()
                trouble = None
            except StoreUnavailable as error:
                trouble = error
        if trouble:
            self._warn("store", Masker(self._accounts.environment)(str(trouble)))
        return None

    def _answer_to(self, letter: Letter) -> Answer | None:
        found = self._replica.query("SELECT document FROM answers WHERE request = ?", letter.id)
        return Answer.model_validate_json(found[0][0]) if found else None

    def _start_the_host(self) -> None:
        now_s = self._elapsed_s()
        if self._started_at_s is not None and now_s - self._started_at_s < START_EVERY_S:
            return
        self._started_at_s = now_s
        try:
            if self._host:
                self._host.start()
                self._warn("starting", "Starting the hosted controller.")
                self._patience_s = START_LIMIT_S
        except (ProviderError, StoreUnavailable) as error:
            problem = Masker(self._accounts.environment)(str(error))
            self._warn("host", f"The hosted controller could not be started: {problem}")

    def _read_if_possible(self) -> None:
        try:
            self._read()
        except StoreUnavailable as error:
            self._read_at_s = self._elapsed_s()
            problem = Masker(self._accounts.environment)(str(error))
            self._unreadable = Doubt.unreadable(f"The team's runs are as this computer last saw them: {problem}")
            self._warn("store", self._unreadable.text)

    def _read(self) -> Head | None:
        with FileLock(self._replica.path.with_name("reading.lock")):
            head = catch_up(self._replica, self.mailbox)
        self._replica.forget_parsed_runs()
        self._unreadable = None
        self._read_at_s = self._elapsed_s()
        return head

    def _warn(self, subject: str, text: str) -> None:
        if subject not in self._warnings:
            self._warnings.add(subject)
            log.warning("%s", text)

    @cached_property
    def _replica(self) -> Replica:
        path = replica_path(self.team_store)
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            return Replica(path)
        except DatabaseLost:
            Replica.delete(path)
            return Replica(path)

    @cached_property
    def _host(self) -> ControllerHost | None:
        name = self.mailbox.host()
        return self._accounts.provider(name).controller_host(self.team_store) if name else None

    @property
    def _store_name(self) -> str:
        return self.team_store.partition("?")[0]


def _new_id() -> str:
    """The time comes first, so that one person's letters are read in their order."""
    return f"{time.time_ns():020d}-{secrets.token_hex(6)}"


def _letter_of(request: Request) -> Letter:
    return Letter(id=_new_id(), kind=type(request).__name__, request=request.model_dump(mode="json"))

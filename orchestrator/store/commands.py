"""The commands that `orchestrate exec` runs on a machine, and their output. `run_store.py` lists the keys.

A command lies under `control/`, which a machine lists anyway and which its token can't write. Its key names the attempt
and the node, so no other machine takes it. It is wanted for as long as that key exists. Others may be able to
write there, so it is signed, and the machine has the signer's public key from its launch.
"""

import base64
import json
import re
import uuid
from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Literal, NamedTuple

from orchestrator.base.frozen import Frozen
from orchestrator.store.base import Store
from orchestrator.store.records import Record
from orchestrator.store.run_store import ANNOUNCED, attempt_prefix, new_mark, read_record, write_record

SIGNER = "ORCHESTRATE_EXEC_SIGNER"
"""The variable in which an agent finds the public key whose commands it obeys."""
MOST_OUTPUT_BYTES = 4 * 2**20
STARTED_WITHIN = timedelta(minutes=15)
"""A command whose sender was killed is not started after this. S3 allows two clocks to differ by as much."""

Ending = Literal["exited", "time_limit", "output_limit", "withdrawn", "machine_ended", "not_started"]

_KEY = re.compile(r"control/exec-(\d{4})-(\d+)-([0-9a-f]{32})\.json")


class Command(Record):
    """A program to run on a machine, with its arguments."""

    arguments: tuple[str, ...]
    timeout_s: float
    sent_at: datetime
    sent_by: str
    signature: str = ""

    def signed(self, key: bytes, store: Store, address: "CommandAddress") -> "Command":
        """Copy it with a signature, which holds at that address in that run's store and nowhere else."""
        from nacl.signing import SigningKey

        signature = SigningKey(key).sign(self._statement(store, address)).signature
        return self.but(signature=base64.b64encode(signature).decode())

    def is_signed_by(self, signer: str, store: Store, address: "CommandAddress") -> bool:
        from nacl.exceptions import CryptoError
        from nacl.signing import VerifyKey

        try:
            key = VerifyKey(base64.b64decode(signer))
            key.verify(self._statement(store, address), base64.b64decode(self.signature))
        except (CryptoError, ValueError):
            return False
        return True

    def _statement(self, store: Store, address: "CommandAddress") -> bytes:
        """A run keeps its agent, so these bytes must stay the same in later releases."""
        fields = [self.arguments, float(self.timeout_s), self.sent_at.isoformat(), self.sent_by]
        return json.dumps([store.url, address.key, *fields]).encode()


class CommandEnd(Frozen):
    """How a command has ended."""

    ending: Ending
    exit_code: int | None = None
    """As a shell gives it. Set if it has `exited`."""
    why: str = ""
    """Set if it was `not_started`."""


class OutputPart(Record):
    """What a command has printed since the part before. The first is written before it starts, so that it runs once."""

    command: Command | None = None
    """Set in the first, as the record of who has run what."""
    stdout: str = ""
    stderr: str = ""
    end: CommandEnd | None = None


class CommandAddress(NamedTuple):
    """Which command is meant, and for which machine it is."""

    attempt: int
    node: int
    id: str

    @classmethod
    def new(cls, attempt: int, node: int) -> "CommandAddress":
        return cls(attempt, node, uuid.uuid4().hex)

    @property
    def key(self) -> str:
        return f"control/exec-{self.attempt:04d}-{self.node}-{self.id}.json"

    def part_key(self, number: int) -> str:
        return f"{attempt_prefix(self.attempt)}exec/{self.id}/{number:06d}.json"


def signer_of(key: bytes) -> str:
    """Give the public half of an Ed25519 key that signs commands."""
    from nacl.signing import SigningKey

    return base64.b64encode(bytes(SigningKey(key).verify_key)).decode()


def commands_among(control_keys: Iterable[str], attempt: int, node: int) -> list[CommandAddress]:
    """Pick the commands for one machine from a listing of `control/`."""
    matches = filter(None, map(_KEY.fullmatch, control_keys))
    addresses = (CommandAddress(int(match[1]), int(match[2]), match[3]) for match in matches)
    return [address for address in addresses if (address.attempt, address.node) == (attempt, node)]


def send_command(store: Store, address: CommandAddress, command: Command) -> None:
    store.put_many({address.key: command.model_dump_json().encode(), ANNOUNCED: new_mark()})


def withdraw_command(store: Store, address: CommandAddress, *, may_be_running: bool) -> None:
    """Remove a command. The machine ends one that is running, and never starts one that it has not seen."""
    store.delete(address.key)
    if may_be_running:
        store.put(ANNOUNCED, new_mark())


def read_command(store: Store, address: CommandAddress) -> Command | None:
    return read_record(store, address.key, Command)


def read_part(store: Store, address: CommandAddress, number: int) -> OutputPart | None:
    return read_record(store, address.part_key(number), OutputPart)


def write_part(store: Store, address: CommandAddress, number: int, part: OutputPart) -> None:
    write_record(store, address.part_key(number), part)


def pause_s(store: Store, age_s: float) -> float:
    """Choose the time between two writes or reads of a command's output. It grows, since most commands are short."""
    return min(max(age_s / 4, store.poll_s / 4), store.poll_s)

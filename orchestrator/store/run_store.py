"""The keys of one run, and who writes them.

bundle/                          the controller, once: task.json, the rows, code.zip, user.zip, model/, adapter/
bundle/user-HASH.zip             a resume with new code: what user.zip held until then
bundle/examples.jsonl            whoever lets the rows expire: the few that show how the model was asked
control/TERM/NNNNNN.json         the controller of that term, like its run.json and its claim
control/TERM/next-NNNN.json      the same: the trial that the machine of attempt NNNN is to run next
control/TERM/token-NNNN.json     the same: the newest token of attempt NNNN, sealed
control/TERM/release-NNNN        the same: the held machine of attempt NNNN, which can't be deleted, is to end itself
control/exec-NNNN-K-ID.json      one `orchestrate exec`, which also deletes it: a command for node K of attempt NNNN
announced                        any of those, after a write for a machine: random text, of which only a change counts
attempts/NNNN/heartbeat.json     attempt NNNN, like everything under that prefix
attempts/NNNN/logs/, metrics/    lines, in numbered chunks
attempts/NNNN/checkpoints/STEP/  files/ and manifest.json
attempts/0000/checkpoints/STEP/  the launch of a run that trains a finished one further
attempts/NNNN/result/, merged/   files/ and manifest.json
attempts/NNNN/best/              the same, for the weights that scored best, unless they are the result
attempts/NNNN/unfinished/        the same, for the output of a command that did not succeed
attempts/NNNN/outcome.json
attempts/NNNN/nodes/K.json       node K of a cluster, whose first node writes all the rest
attempts/NNNN/exec/ID/           the node that runs that command: its output, in numbered parts
"""

import json
import re
import uuid
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import TypeVar

from orchestrator.base.formats import NewerFormat
from orchestrator.store.base import Store, StoreUnavailable, Value
from orchestrator.store.records import Control, Heartbeat, NodeReport, Outcome, Record, Renewal, SealedOrder, Task

TASK = "bundle/task.json"
CODE = "bundle/code.zip"
USER_CODE = "bundle/user.zip"
MODEL = "bundle/model/"
ADAPTER = "bundle/adapter/"
EVALUATED = "bundle/evaluated/"
"""The result that a run of `orchestrate eval` scores."""
EXAMPLES = "bundle/examples.jsonl"
"""The few rows that are kept when a run's data expires."""
OPTIMIZER = "optimizer.pt"
"""Among the files of a checkpoint."""
CARRIED_OUTPUT = ".orchestrate-output/"
"""Where a checkpoint of a user's own command holds the output folder."""
FIRST_TERM = "0001"
ANNOUNCED = "announced"
"""It lies outside `control/`, where the first release takes every key for a term's."""

_CONTROL_KEY = re.compile(r"control/\d{4}(-[^/]+)?/(\d{6}\.json|run\.json|claim|(next|token)-\d{4}\.json)")

R = TypeVar("R", bound=Record)


class DamagedRecord(StoreUnavailable):
    """A record is there but can't be read, so what it says is unknown."""


class Superseded(Exception):
    """A controller of a later term has claimed the run."""


def split_key(name: str) -> str:
    return f"bundle/{name}.jsonl"


def earlier_code_key(code_fingerprint: str) -> str:
    return f"bundle/user-{code_fingerprint[:16]}.zip"


def attempt_prefix(attempt: int) -> str:
    return f"attempts/{attempt:04d}/"


def result_prefix(attempt: int) -> str:
    return f"{attempt_prefix(attempt)}result/"


def best_prefix(attempt: int) -> str:
    return f"{attempt_prefix(attempt)}best/"


def unfinished_prefix(attempt: int) -> str:
    return f"{attempt_prefix(attempt)}unfinished/"


def merged_prefix(attempt: int) -> str:
    return f"{attempt_prefix(attempt)}merged/"


def gguf_prefix(attempt: int) -> str:
    return f"{attempt_prefix(attempt)}gguf/"


def handover_key(term: str) -> str:
    return f"control/{term}/run.json"


def is_handover_key(key: str) -> bool:
    return key.endswith("/run.json") and bool(_CONTROL_KEY.fullmatch(key))


def new_mark() -> bytes:
    """Make the next value of `ANNOUNCED`, which tells machines to list `control/`."""
    return uuid.uuid4().hex.encode()


def write_record(store: Store, key: str, record: Record) -> None:
    store.put(key, record.model_dump_json().encode())


def read_record(store: Store, key: str, kind: type[R]) -> R | None:
    """Read a record of any format up to this release's. Returns None if there is none."""
    raw = store.get(key)
    if raw is None:
        return None
    try:
        fields = json.loads(raw)
        # Without its number, any JSON object would pass for a record whose fields all have defaults.
        if "format" not in fields:
            raise ValueError("it has no format")
        return kind.load(fields)
    except NewerFormat as newer:
        raise StoreUnavailable(f"{key} has format {newer.format}; upgrade orchestrate to read it") from None
    except (ValueError, TypeError) as error:
        raise DamagedRecord(f"{key} is damaged") from error


class RunStore:
    """Reads and writes the records of one run, each under its key."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._controls: dict[str, Control | None] = {}

    def task(self) -> Task:
        task = read_record(self.store, TASK, Task)
        if task is None:
            raise StoreUnavailable(f"{self.store.url} holds no run")
        return task

    def list_control(self) -> list[str]:
        """List all that controllers and commands have written for the run's machines."""
        return list(self.store.list("control/"))

    def control(self, listing: Iterable[str] | None = None) -> Control | None:
        """Read the newest control record. A `listing` from `list_control` saves a request."""
        newest = max(_numbered(self._control_keys(listing)), default=None)
        if newest and not self._controls.get(newest):
            self._controls = {newest: read_record(self.store, newest, Control)}
        return self._controls.get(newest or "")

    def announce(self, control: Control, term: str = FIRST_TERM) -> None:
        """Append a control record, unless the term's newest says the same. Raises `Superseded`."""
        own = _numbered(key for key in self.require_term(term) if key.startswith(f"control/{term}/"))
        record = control.model_dump_json().encode()
        mark = new_mark()
        if own and self.store.get(max(own)) == record:
            # The call that wrote the record may have been cut off before its mark.
            self.store.put(ANNOUNCED, mark)
            return
        number = int(PurePosixPath(max(own, default="0")).stem) + 1
        self.store.put_many({f"control/{term}/{number:06d}.json": record, ANNOUNCED: mark})
        self.require_term(term)

    def announcement_mark(self) -> bytes | None:
        """Read what changes after each control record of any term. It takes no listing, which `control` does."""
        return self.store.get(ANNOUNCED)

    def require_term(self, term: str) -> list[str]:
        """Raise `Superseded` if a higher term has claimed the run. Returns all control keys."""
        keys = self._control_keys()
        if any(key.split("/")[1] > term for key in keys):
            raise Superseded
        return keys

    def claim(self, owner: str) -> str:
        """Claim a term above all others. The owner's mark tells apart two that are claimed at once."""
        highest = max((int(key.split("/")[1][:4]) for key in self._control_keys()), default=0)
        term = f"{highest + 1:04d}-{owner}"
        self.store.put(f"control/{term}/claim", owner.encode())
        return term

    def newest_handover_key(self) -> str | None:
        """Find the copy of the run's record that the latest controller has written."""
        return self._newest_key("run.json")

    def _newest_key(self, name: str) -> str | None:
        """Find the highest term's key of that name."""
        return max((key for key in self._control_keys() if key.endswith(f"/{name}")), default=None)

    def _control_keys(self, listing: Iterable[str] | None = None) -> list[str]:
        """A user's own policy for `*/attempts/` would also let machines write such keys under `control/`."""
        keys = self.list_control() if listing is None else listing
        return [key for key in keys if _CONTROL_KEY.fullmatch(key)]

    def next_order(self, attempt: int) -> SealedOrder | None:
        """Read what the machine of an ended attempt is to run next, if it has been told."""
        key = self._newest_key(f"next-{attempt:04d}.json")
        return read_record(self.store, key, SealedOrder) if key else None

    def write_next_order(self, attempt: int, order: SealedOrder, term: str) -> None:
        write_record(self.store, f"control/{term}/next-{attempt:04d}.json", order)

    def release(self, attempt: int, term: str) -> None:
        """Tell the machine that is held after an attempt to end itself."""
        self.store.put_many({f"control/{term}/release-{attempt:04d}": b"released", ANNOUNCED: new_mark()})

    def renewal(self, attempt: int) -> Renewal | None:
        key = self._newest_key(f"token-{attempt:04d}.json")
        return read_record(self.store, key, Renewal) if key else None

    def write_renewal(self, attempt: int, renewal: Renewal, term: str) -> None:
        write_record(self.store, f"control/{term}/token-{attempt:04d}.json", renewal)

    def heartbeat(self, attempt: int) -> Heartbeat | None:
        return read_record(self.store, f"{attempt_prefix(attempt)}heartbeat.json", Heartbeat)

    def write_heartbeat(self, attempt: int, heartbeat: Heartbeat, along_with: dict[str, Value] | None = None) -> None:
        key = f"{attempt_prefix(attempt)}heartbeat.json"
        self.store.put_many({**(along_with or {}), key: heartbeat.model_dump_json().encode()})

    def delete_heartbeat(self, attempt: int) -> None:
        self.store.delete(f"{attempt_prefix(attempt)}heartbeat.json")

    def outcome(self, attempt: int) -> Outcome | None:
        return read_record(self.store, f"{attempt_prefix(attempt)}outcome.json", Outcome)

    def write_outcome(self, attempt: int, outcome: Outcome) -> None:
        write_record(self.store, f"{attempt_prefix(attempt)}outcome.json", outcome)

    def node(self, attempt: int, node: int) -> NodeReport | None:
        return read_record(self.store, f"{attempt_prefix(attempt)}nodes/{node}.json", NodeReport)

    def write_node(self, attempt: int, node: int, report: NodeReport) -> None:
        write_record(self.store, f"{attempt_prefix(attempt)}nodes/{node}.json", report)


def is_released(listing: Iterable[str], attempt: int) -> bool:
    """Whether a listing of `control/` tells the machine that is held after an attempt to end itself."""
    return any(re.fullmatch(rf"control/[^/]+/release-{attempt:04d}", key) for key in listing)


def _numbered(keys: Iterable[str]) -> list[str]:
    return [key for key in keys if PurePosixPath(key).stem.isdigit()]

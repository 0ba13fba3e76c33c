"""The user's files that a machine needs: the work folder, or the files of their own rewards, scorers and tasks."""

import ast
import hashlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from orchestrator.base.errors import Mistake
from orchestrator.base.frozen import Frozen
from orchestrator.base.masking import Masker
from orchestrator.base.wording import closest
from orchestrator.job.evaluations import is_task_file
from orchestrator.job.harness_tasks import files_of_task
from orchestrator.job.load import JobFile, refuse
from orchestrator.job.paths import resolve
from orchestrator.job.rewards import split_custom_reward
from orchestrator.job.work_folder import LeftOutReason, WorkFolder

NAMES_KEPT = 20


class UserCodeSummary(Frozen):
    """A summary of the user's own files that go to the machines."""

    files: int
    size_mib: float
    names: tuple[str, ...]
    """The first of the files and folders at the top."""
    all_names: int = 0
    """How many are there."""
    left_out: dict[str, LeftOutReason]
    """The first of those that are held back, beside what git ignores."""


@dataclass(frozen=True)
class UserCode:
    """The user's files that go to the machines, and those that are held back."""

    files: dict[str, Path] = field(default_factory=dict)
    """By their names on the machine."""
    rewards: tuple[str, ...] = ()
    """The job's, with each file under its name on the machine. So are its scorers and tasks."""
    scorers: tuple[str, ...] = ()
    tasks: tuple[str, ...] = ()
    root: Path = Path()
    left_out: dict[str, LeftOutReason] = field(default_factory=dict)

    @property
    def summary(self) -> UserCodeSummary | None:
        """What a plan shows of the files. None if there are none to send or hold back."""
        if not (self.files or self.left_out):
            return None
        names = tuple(dict.fromkeys(name.partition("/")[0] for name in self.files))
        return UserCodeSummary(
            files=len(self.files),
            size_mib=round(sum(path.stat().st_size for path in self.files.values()) / 2**20, 2),
            names=names[:NAMES_KEPT],
            all_names=len(names),
            left_out=dict(list(self.left_out.items())[:NAMES_KEPT]),
        )

    @property
    def fingerprint(self) -> str:
        """The hash of the files' names and contents, which is empty if there are none."""
        digest = hashlib.sha256()
        for name, path in sorted(self.files.items()):
            digest.update(os.fsencode(name) + b"\0" + hashlib.sha256(path.read_bytes()).digest())
        return digest.hexdigest() if self.files else ""


class _RewardFunction(NamedTuple):
    path: Path
    name: str


def find_user_code(source: JobFile) -> UserCode:
    """Collect the files to send. Raises `BadInput` for a broken reward, or for a needed file that holds a secret."""
    job = source.job
    rewards = job.grpo.rewards if job.method == "grpo" else ()
    functions = _find_reward_functions(source, "grpo.rewards", rewards)
    functions |= _find_reward_functions(source, "evaluation.scorers", job.evaluation.scorers)
    paths = {path for function in functions.values() for path in _with_its_imports(function.path)}
    task_files = {task: resolve(task, source.folder) for task in job.evaluation.tasks if is_task_file(task)}
    for task_file in task_files.values():
        for path in files_of_task(source, task_file):
            paths |= _with_its_imports(path) if path.suffix == ".py" else {path}
    masker = Masker(os.environ, job.secrets)
    included = {resolve(typed, source.folder) for typed in job.include}
    leaking = {path for path in paths - included if masker.finds_a_secret_in(path)}
    root = source.folder
    left_out: dict[Path, LeftOutReason] = {}
    if job.command or job.workdir:
        root = resolve(job.workdir or ".", source.folder)
        folder = WorkFolder(source, root, masker)
        paths |= folder.files
        left_out = folder.left_out
    # Without a program of its own the run would fail, and only once its machine is paid for.
    leaking |= {path for path in _find_programs(source, root) if left_out.get(path) == "secret"}
    fix = "read it from a variable that `secrets` lists; if it is no secret, name the file under `include`"
    refuse(Mistake("holds a secret, which would be stored with the run", fix, str(path)) for path in sorted(leaking))
    root = Path(os.path.commonpath([root, *(path.parent for path in paths)]))

    def name_on_machine(path: Path) -> str:
        return path.relative_to(root).as_posix()

    renamed = {reward: f"{name_on_machine(path)}:{name}" for reward, (path, name) in functions.items()}
    return UserCode(
        files={name_on_machine(path): path for path in sorted(paths)},
        rewards=tuple(renamed.get(reward, reward) for reward in rewards),
        scorers=tuple(renamed.get(scorer, scorer) for scorer in job.evaluation.scorers),
        tasks=tuple(name_on_machine(task_files[task]) if task in task_files else task for task in job.evaluation.tasks),
        root=root,
        left_out={name_on_machine(path): why for path, why in sorted(left_out.items()) if path not in paths},
    )


def _find_reward_functions(source: JobFile, key: str, rewards: tuple[str, ...]) -> dict[str, _RewardFunction]:
    """Locate the rewards that are the user's own. Raises `BadInput` if one is not there."""
    functions = {}
    for reward in rewards:
        parts = split_custom_reward(reward)
        if parts:
            file, name = parts
            functions[reward] = _RewardFunction(resolve(file, source.folder), name)
    refuse(filter(None, (_bad_reward(source, key, path, name) for path, name in functions.values())))
    return functions


def _find_programs(source: JobFile, root: Path) -> set[Path]:
    """Find the scripts that `setup` and `command` name, with what they import."""
    programs: set[Path] = set()
    for word in re.findall(r"[\w./-]+\.(?:py|sh)\b", f"{source.job.setup} {source.job.command}"):
        if os.path.isfile(root / word):  # noqa: PTH113
            programs |= _with_its_imports(root / word)
    return programs


def _bad_reward(source: JobFile, key: str, path: Path, function: str) -> Mistake | None:
    try:
        tree = ast.parse(path.read_bytes())
    except OSError as error:
        fix = "correct the path; it is relative to the job file"
        return source.mistake(key, f"{path} can't be read: {error.strerror}", fix)
    except (SyntaxError, ValueError) as error:
        problem = f"is not valid Python: {getattr(error, 'msg', error)}"
        return Mistake(problem, "mend it, and save it as UTF-8", str(path), getattr(error, "lineno", None))
    names = {getattr(node, part, None) for node in ast.walk(tree) for part in ("name", "asname", "id")}
    if function in names or "*" in names:
        return None
    guess = closest(function, (name for name in names if isinstance(name, str)))
    fix = f"did you mean {guess}?" if guess else f"add def {function}(completions, **columns)"
    return source.mistake(key, f"{path.name} has no function {function}", fix)


def _with_its_imports(start: Path) -> set[Path]:
    """A file, and the modules and packages beside it that it imports, at any depth."""
    found = {start}
    waiting = [start]
    while waiting:
        for name in _imported(waiting.pop()):
            beside = {start.with_name(f"{name}.py"), *start.with_name(name).rglob("*.py")}
            new = {path for path in beside - found if path.is_file()}
            waiting += new
            found |= new
    return found


def _imported(path: Path) -> Iterator[str]:
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield node.module.partition(".")[0]

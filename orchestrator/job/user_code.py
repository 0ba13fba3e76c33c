"""The user's files that a machine needs: the work folder, or the files of their own rewards."""

import ast
import hashlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.base.errors import Mistake
from orchestrator.base.frozen import Frozen
from orchestrator.base.masking import Masker
from orchestrator.base.wording import closest
from orchestrator.job.load import JobFile, refuse
from orchestrator.job.paths import resolve
from orchestrator.job.rewards import own_reward
from orchestrator.job.work_folder import LeftOutReason, WorkFolder

NAMES_KEPT = 20


class Sent(Frozen):
    """What goes to the machines of the user's own files."""

    files: int
    size_mib: float
    names: tuple[str, ...]
    """The first of the files and folders at the top."""
    left_out: dict[str, LeftOutReason]
    """The first of those that are held back, beside what git ignores."""


@dataclass(frozen=True)
class UserCode:
    files: dict[str, Path] = field(default_factory=dict)
    """By their names on the machine."""
    rewards: tuple[str, ...] = ()
    """The job's, with each file under its name on the machine."""
    root: Path = Path()
    left_out: dict[str, LeftOutReason] = field(default_factory=dict)

    @property
    def summary(self) -> Sent | None:
        if not (self.files or self.left_out):
            return None
        return Sent(
            files=len(self.files),
            size_mib=round(sum(path.stat().st_size for path in self.files.values()) / 2**20, 2),
            names=tuple(dict.fromkeys(name.partition("/")[0] for name in self.files))[:NAMES_KEPT],
            left_out=dict(list(self.left_out.items())[:NAMES_KEPT]),
        )

    @property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for name, path in sorted(self.files.items()):
            digest.update(os.fsencode(name) + b"\0" + hashlib.sha256(path.read_bytes()).digest())
        return digest.hexdigest() if self.files else ""


def find_user_code(source: JobFile) -> UserCode:
    job = source.job
    rewards = job.grpo.rewards if job.method == "grpo" else ()
    own = {each: (resolve(parts[0], source.folder), parts[1]) for each in rewards if (parts := own_reward(each))}
    refuse(mistake for path, function in own.values() if (mistake := _bad_reward(source, path, function)))
    paths = {found for path, _ in own.values() for found in _with_its_imports(path)}
    root, masker = source.folder, Masker(os.environ, job.secrets)
    left_out: dict[Path, LeftOutReason] = {}
    included = {resolve(typed, source.folder) for typed in job.include}
    leaking = {path for path in paths - included if masker.finds_a_secret_in(path)}
    if job.command or job.workdir:
        root = resolve(job.workdir or ".", source.folder)
        folder = WorkFolder(source, root, masker)
        paths, left_out = paths | folder.files, folder.left_out
    # Without a program of its own the run would fail, and only once its machine is paid for.
    named = (root / word for word in re.findall(r"[\w./-]+\.(?:py|sh)\b", f"{job.setup} {job.command}"))
    programs = {found for path in named if os.path.isfile(path) for found in _with_its_imports(path)}  # noqa: PTH113
    leaking |= {path for path in programs if left_out.get(path) == "secret"}
    fix = "read it from a variable that `secrets` lists; if it is no secret, name the file under `include`"
    refuse(Mistake("holds a secret, which would be stored with the run", fix, str(path)) for path in sorted(leaking))
    root = Path(os.path.commonpath([root, *(path.parent for path in paths)]))
    renamed = {each: f"{path.relative_to(root).as_posix()}:{function}" for each, (path, function) in own.items()}
    return UserCode(
        {path.relative_to(root).as_posix(): path for path in sorted(paths)},
        tuple(renamed.get(each, each) for each in rewards),
        root,
        {path.relative_to(root).as_posix(): why for path, why in sorted(left_out.items()) if path not in paths},
    )


def _bad_reward(source: JobFile, path: Path, function: str) -> Mistake | None:
    try:
        tree = ast.parse(path.read_bytes())
    except OSError as error:
        fix = "correct the path; it is relative to the job file"
        return source.mistake("grpo.rewards", f"{path} can't be read: {error.strerror}", fix)
    except (SyntaxError, ValueError) as error:
        problem = f"is not valid Python: {getattr(error, 'msg', error)}"
        return Mistake(problem, "mend it, and save it as UTF-8", str(path), getattr(error, "lineno", None))
    names = {getattr(node, key, None) for node in ast.walk(tree) for key in ("name", "asname", "id")}
    if function in names or "*" in names:
        return None
    guess = closest(function, (name for name in names if isinstance(name, str)))
    fix = f"did you mean {guess}?" if guess else f"add def {function}(completions, **columns)"
    return source.mistake("grpo.rewards", f"{path.name} has no function {function}", fix)


def _with_its_imports(start: Path) -> set[Path]:
    """A file, and the modules and packages beside it that it imports, at any depth."""
    found, waiting = {start}, [start]
    while waiting:
        for name in _imported(waiting.pop()):
            beside = {start.with_name(f"{name}.py"), *start.with_name(name).rglob("*.py")}
            waiting += (new := {path for path in beside - found if path.is_file()})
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

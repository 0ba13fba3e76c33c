"""Reads a training script, without running it, for arguments that transformers 5 and TRL 1 no longer take."""

import ast
import io
import shutil
import tempfile
import tokenize
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from orchestrator.base.errors import BadInput, Mistake
from orchestrator.planning.checks.finding import Finding, error, warning
from orchestrator.planning.checks.libraries import (
    GONE,
    HARMLESS,
    LOADING,
    RENAMED,
    RESHAPED,
    arguments_of,
    pinned_versions,
    suggest_fix,
    table,
)

_LIBRARIES = ("transformers", "trl")


class Edit(NamedTuple):
    """Columns count the bytes of UTF-8, as Python's syntax tree does."""

    line: int
    start: int
    end: int
    text: str | None
    """None removes the whole line."""


@dataclass(frozen=True)
class _Argument:
    name: str
    node: ast.keyword | ast.Constant
    """A keyword, or a dictionary's key."""
    value: ast.expr
    is_shared: bool = False
    """Whether it is in a dictionary that is also used elsewhere, where the old name may be wanted."""


class Script:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            raw = path.read_bytes()
            self._encoding, _ = tokenize.detect_encoding(io.BytesIO(raw).readline)
            self._tree = ast.parse(raw)
            self._lines = raw.decode(self._encoding).encode().splitlines(keepends=True)
        except OSError as failure:
            raise BadInput(Mistake(f"can't be read: {failure.strerror}", "check the path", str(path))) from None
        except (SyntaxError, ValueError, RecursionError) as failure:
            problem, line = f"is not valid Python: {getattr(failure, 'msg', failure)}", getattr(failure, "lineno", None)
            raise BadInput(Mistake(problem, "mend it, and save it as UTF-8", str(path), line)) from None
        self._nodes = list(ast.walk(self._tree))
        self._classes = [node for node in self._nodes[::-1] if isinstance(node, ast.ClassDef)]
        self._imported = {
            alias.asname or alias.name: f"{getattr(node, 'module', None) or ''}.{alias.name}".lstrip(".")
            for node in self._nodes
            if isinstance(node, ast.Import | ast.ImportFrom)
            for alias in node.names
        }

    def findings(self) -> list[tuple[Finding, Edit | None]]:
        """Each with the edit that mends it, if one is safe."""
        found: list[tuple[Finding, Edit | None]] = [*self._imports(), *self._attributes(), *self._resumes()]
        for call in (node for node in self._nodes if isinstance(node, ast.Call)):
            if name := self._class_of(call.func):
                found += self._in_a_call(name, list(self._arguments(call)))
            elif isinstance(call.func, ast.Attribute) and call.func.attr == "from_pretrained":
                found += self._in_loading(call, self._full_name(call.func.value))
        # One dictionary may be given to several calls.
        return sorted(dict.fromkeys(found), key=lambda each: (each[0].line or 0, each[0].key or ""))

    def rewrite(self, edits: list[Edit]) -> None:
        """Everything else stays byte for byte, and the file is replaced whole or not at all."""
        lines = list(self._lines)
        for line, start, end, text in sorted(set(edits), key=lambda edit: edit[:2], reverse=True):
            old = lines[line - 1]
            lines[line - 1] = b"" if text is None else old[:start] + text.encode() + old[end:]
        content, path = b"".join(lines).decode().encode(self._encoding), self._path.resolve()
        ast.parse(content)
        try:
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                (new := Path(folder, path.name)).write_bytes(content)
                shutil.copymode(path, new)
                new.replace(path)
        except OSError as failure:
            raise BadInput(Mistake(f"can't be written: {failure.strerror}", "check its folder", str(path))) from None

    def _in_a_call(self, name: str, arguments: list[_Argument]) -> Iterator[tuple[Finding, Edit | None]]:
        taken, given = arguments_of(name) or {}, {each.name for each in arguments}
        for each in arguments:
            new = RENAMED.get(each.name)
            if each.name not in taken:
                problem = f"{name} does not take it in {pinned_versions()}"
                finding = error(self._at(each.node, each.name, problem, suggest_fix(each.name, name)))
                yield finding, self._edit(each, new if new in taken else None, given)
            elif new in taken:
                problem = "is an old name, which still works"
                yield (
                    warning(self._at(each.node, each.name, problem, f"write {new}"), "stops"),
                    self._edit(each, new, given),
                )

    def _in_loading(self, call: ast.Call, owner: str) -> Iterator[tuple[Finding, Edit | None]]:
        if not owner.startswith("transformers."):
            return
        arguments = list(self._arguments(call))
        for each in arguments:
            if each.name in {"load_in_4bit", "load_in_8bit"}:
                fix = f"write quantization_config=BitsAndBytesConfig({each.name}=...)"
                yield (
                    error(
                        self._at(each.node, each.name, f"from_pretrained does not take it in {pinned_versions()}", fix)
                    ),
                    None,
                )
            elif each.name == "use_flash_attention_2":
                problem, fix = (
                    f"from_pretrained does not take it in {pinned_versions()}",
                    'write attn_implementation="flash_attention_2"',
                )
                yield error(self._at(each.node, each.name, problem, fix)), None
            elif new := LOADING.get(each.name):
                mistake = self._at(each.node, each.name, "is an old name in from_pretrained", f"write {new}")
                yield warning(mistake, "stops"), self._edit(each, new, {other.name for other in arguments})

    def _imports(self) -> Iterator[tuple[Finding, None]]:
        for node in self._nodes:
            named: list[tuple[ast.alias | ast.Attribute, str, str]] = []
            if isinstance(node, ast.ImportFrom):
                named = [(alias, node.module or "", alias.name) for alias in node.names]
            elif isinstance(node, ast.Attribute) and node.attr in GONE:
                named = [(node, self._full_name(node.value), node.attr)]
            for place, module, name in named:
                has_left = module == "trl" and name not in {"*", *table()["trl"]} and name[0].isupper()
                if has_left or (name in GONE and module.partition(".")[0] in _LIBRARIES):
                    fix = GONE.get(name, "look for it in trl.experimental")
                    yield error(self._at(place, name, f"is not in {pinned_versions()}", fix)), None

    def _attributes(self) -> Iterator[tuple[Finding, None]]:
        """An old name on a config or a trainer. Setting one is silent, and has no effect."""
        made = {
            ast.unparse(node.targets[0]): name
            for node in self._nodes
            if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call)
            if (name := self._class_of(node.value.func))
        }
        for node in self._nodes:
            if isinstance(node, ast.Attribute) and (name := made.get(ast.unparse(node.value))):
                if node.attr in {*RENAMED, *RESHAPED} - set(arguments_of(name) or ()) and (
                    name in table()["configs"] or node.attr == "tokenizer"
                ):
                    mistake = self._at(
                        node, node.attr, f"{name} does not have it in {pinned_versions()}", suggest_fix(node.attr, name)
                    )
                    yield warning(mistake, "degrades") if isinstance(node.ctx, ast.Store) else error(mistake), None
            elif isinstance(node, ast.FunctionDef) and node.name == "compute_loss" and not node.args.kwarg:
                names = [each.arg for each in (*node.args.args, *node.args.kwonlyargs)]
                if "return_outputs" in names and "num_items_in_batch" not in names:
                    fix = "add num_items_in_batch=None"
                    yield error(self._at(node, node.name, "lacks an argument that the Trainer passes", fix)), None

    def _resumes(self) -> Iterator[tuple[Finding, None]]:
        """The Trainer reads this from `train()` only. In its settings, it restarts at step 0 without a word."""
        name = "resume_from_checkpoint"
        calls = [node for node in self._nodes if isinstance(node, ast.Call)]
        trains = [call for call in calls if isinstance(call.func, ast.Attribute) and call.func.attr == "train"]
        # model.train(True) is another function.
        trains = [call for call in trains if "model" not in ast.unparse(call.func)]
        given = (each for call in trains for each in (*call.args, *(keyword.value for keyword in call.keywords)))
        if any(not isinstance(each, ast.Constant) or each.value for each in given):
            return
        if "orchestrator_training.callback.attach" in self._imported.values():
            return
        configs = (call for call in calls if self._class_of(call.func) in table()["configs"])
        places: list[tuple[ast.keyword | ast.Constant | ast.Assign, ast.expr]] = [
            (each.node, each.value) for call in configs for each in self._arguments(call) if each.name == name
        ]
        places += [
            (node, node.value)
            for node in self._nodes
            if isinstance(node, ast.Assign) and getattr(node.targets[0], "attr", None) == name
        ]
        for node, value in places:
            if not (isinstance(value, ast.Constant) and not value.value):
                problem = "has no effect here, so the run would start again at step 0"
                yield warning(self._at(node, name, problem, f"pass it as trainer.train({name}=...)"), "wastes"), None

    def _edit(self, argument: _Argument, new: str | None, given: set[str]) -> Edit | None:
        if argument.is_shared:
            return None
        node, value = argument.node, argument.value
        line, start = self._lines[node.lineno - 1], node.col_offset
        if argument.name == "warmup_ratio" and not (isinstance(value, ast.Constant) and value.value != 1):
            # As warmup_steps, a ratio of 1 would be one step, and a variable may hold that.
            return None
        if new and new not in given:
            start = line.find(argument.name.encode(), start)
            return Edit(node.lineno, start, start + len(argument.name), new) if start >= 0 else None
        if not (isinstance(node, ast.keyword) and isinstance(value, ast.Constant) and value.end_lineno == node.lineno):
            return None
        end = node.end_col_offset or 0
        if argument.name == "group_by_length" and value.value is True and "train_sampling_strategy" not in given:
            return Edit(node.lineno, start, end, 'train_sampling_strategy="group_by_length"')
        is_idle = argument.name in HARMLESS or (argument.name == "group_by_length" and value.value is False)
        is_alone = not line[:start].strip() and line[end:].strip() == b","
        return Edit(node.lineno, 0, 0, None) if is_idle and is_alone else None

    def _arguments(self, call: ast.Call) -> Iterator[_Argument]:
        """Also those of a dictionary that is unpacked, if it is written out in one place."""
        for keyword in call.keywords:
            if keyword.arg:
                yield _Argument(keyword.arg, keyword, keyword.value)
                continue
            value, name, shared = keyword.value, getattr(keyword.value, "id", None), False
            if name and len(assigned := self._assigned(name)) == 1:
                value, shared = assigned[0], sum(getattr(node, "id", None) == name for node in self._nodes) > 2
            found = []
            if isinstance(value, ast.Dict):
                items = zip(value.keys, value.values, strict=True)
                found = [
                    _Argument(str(key.value), key, item, shared) for key, item in items if isinstance(key, ast.Constant)
                ]
            elif isinstance(value, ast.Call) and ast.unparse(value.func) == "dict":
                found = [_Argument(each.arg, each, each.value, shared) for each in value.keywords if each.arg]
            popped = set()
            for node in self._nodes if shared else ():
                match node:
                    case ast.Assign([ast.Subscript(ast.Name(target), ast.Constant() as key)], item) if target == name:
                        found.append(_Argument(str(key.value), key, item, True))
                    case ast.Call(ast.Attribute(ast.Name(target), "pop"), [ast.Constant(gone), *_]) if target == name:
                        popped.add(gone)
            yield from (each for each in found if each.name not in popped)

    def _assigned(self, name: str) -> list[ast.expr]:
        assignments = (node for node in self._nodes if isinstance(node, ast.Assign | ast.AnnAssign))
        targets = ((node, node.targets[0] if isinstance(node, ast.Assign) else node.target) for node in assignments)
        return [node.value for node, target in targets if node.value and getattr(target, "id", None) == name]

    def _class_of(self, function: ast.expr) -> str | None:
        """The library's class that is called, also through a subclass that keeps its constructor."""
        for node in self._classes:
            if node.name == getattr(function, "id", None):
                inits = [
                    each.args for each in node.body if isinstance(each, ast.FunctionDef) and each.name == "__init__"
                ]
                own = node.decorator_list or any(not each.kwarg or each.args[1:] or each.kwonlyargs for each in inits)
                if own or not node.bases:
                    return None
                function = node.bases[0]
        *modules, name = self._full_name(function).split(".")
        library = modules[0] if modules else self._imported.get("*", "").partition(".")[0]
        return name if library in _LIBRARIES and "experimental" not in modules and arguments_of(name) else None

    def _full_name(self, node: ast.expr) -> str:
        if isinstance(node, ast.Attribute):
            return f"{self._full_name(node.value)}.{node.attr}"
        return self._imported.get(node.id, node.id) if isinstance(node, ast.Name) else "?"

    def _at(self, node: ast.keyword | ast.expr | ast.stmt | ast.alias, key: str, problem: str, fix: str) -> Mistake:
        return Mistake(problem, fix, str(self._path), node.lineno, key)

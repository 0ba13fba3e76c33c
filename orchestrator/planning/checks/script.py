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
    GONE_FROM_LOADING,
    HARMLESS,
    RENAMED,
    RENAMED_IN_LOADING,
    RESHAPED,
    arguments_of,
    is_config,
    library_table,
    pinned_versions,
    suggest_fix,
)

_LIBRARIES = ("transformers", "trl")
_RESUME = "resume_from_checkpoint"


class Edit(NamedTuple):
    """A replacement within one line. Columns count the bytes of UTF-8, as Python's syntax tree does."""

    line: int
    start: int
    end: int
    text: str | None
    """None removes the whole line."""


class ScriptFinding(NamedTuple):
    """A finding in a script, with the edit that mends it if one is safe."""

    finding: Finding
    edit: Edit | None = None


@dataclass(frozen=True)
class _Argument:
    """A keyword argument of a call, written in the call or in a dictionary that it unpacks."""

    name: str
    node: ast.keyword | ast.Constant
    """A keyword, or a dictionary's key."""
    value: ast.expr
    is_shared: bool = False
    """Whether it is in a dictionary that is also used elsewhere, where the old name may be wanted."""


class Script:
    """A parsed training script, which can list its outdated arguments and rewrite them."""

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
            problem = f"is not valid Python: {getattr(failure, 'msg', failure)}"
            line = getattr(failure, "lineno", None)
            raise BadInput(Mistake(problem, "mend it, and save it as UTF-8", str(path), line)) from None
        self._nodes = list(ast.walk(self._tree))
        self._calls = [node for node in self._nodes if isinstance(node, ast.Call)]
        # The last comes first, so that one pass leads from a subclass to its bases.
        self._classes = [node for node in reversed(self._nodes) if isinstance(node, ast.ClassDef)]
        self._imported = _imported_names(self._nodes)

    def findings(self) -> list[ScriptFinding]:
        """List what is wrong in the script, by line."""
        unfixable = [*self._check_imports(), *self._check_attributes(), *self._check_losses(), *self._check_resume()]
        found = [ScriptFinding(finding) for finding in unfixable]
        for call in self._calls:
            class_name = self._class_of(call.func)
            if class_name:
                found += self._check_constructor(class_name, call)
            elif self._is_from_pretrained(call):
                found += self._check_from_pretrained(call)
        # One dictionary may be given to several calls.
        distinct = dict.fromkeys(found)
        return sorted(distinct, key=lambda entry: (entry.finding.line or 0, entry.finding.key or ""))

    def rewrite(self, edits: list[Edit]) -> None:
        """Apply the edits to the file. Everything else stays byte for byte, and it is replaced whole or not at all."""
        lines = list(self._lines)
        for edit in sorted(set(edits), key=lambda edit: (edit.line, edit.start), reverse=True):
            old = lines[edit.line - 1]
            if edit.text is None:
                lines[edit.line - 1] = b""
            else:
                lines[edit.line - 1] = old[: edit.start] + edit.text.encode() + old[edit.end :]
        content = b"".join(lines).decode().encode(self._encoding)
        ast.parse(content)
        path = self._path.resolve()
        try:
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                new_path = Path(folder, path.name)
                new_path.write_bytes(content)
                shutil.copymode(path, new_path)
                new_path.replace(path)
        except OSError as failure:
            raise BadInput(Mistake(f"can't be written: {failure.strerror}", "check its folder", str(path))) from None

    def _check_constructor(self, class_name: str, call: ast.Call) -> Iterator[ScriptFinding]:
        taken = arguments_of(class_name)
        arguments = list(self._arguments(call))
        given = {argument.name for argument in arguments}
        for argument in arguments:
            new_name = RENAMED.get(argument.name)
            if new_name not in taken:
                new_name = None
            if argument.name not in taken:
                problem = f"{class_name} does not take it in {pinned_versions()}"
                mistake = self._mistake(argument.node, argument.name, problem, suggest_fix(argument.name, class_name))
                yield ScriptFinding(error(mistake), self._safe_edit(argument, new_name, given))
            elif new_name:
                problem = "is an old name, which still works"
                mistake = self._mistake(argument.node, argument.name, problem, f"write {new_name}")
                yield ScriptFinding(warning(mistake, "stops"), self._safe_edit(argument, new_name, given))

    def _is_from_pretrained(self, call: ast.Call) -> bool:
        if not isinstance(call.func, ast.Attribute) or call.func.attr != "from_pretrained":
            return False
        return self._full_name(call.func.value).startswith("transformers.")

    def _check_from_pretrained(self, call: ast.Call) -> Iterator[ScriptFinding]:
        arguments = list(self._arguments(call))
        given = {argument.name for argument in arguments}
        for argument in arguments:
            name = argument.name
            if name in GONE_FROM_LOADING:
                problem = f"from_pretrained does not take it in {pinned_versions()}"
                yield ScriptFinding(error(self._mistake(argument.node, name, problem, GONE_FROM_LOADING[name])))
            elif name in RENAMED_IN_LOADING:
                new_name = RENAMED_IN_LOADING[name]
                mistake = self._mistake(argument.node, name, "is an old name in from_pretrained", f"write {new_name}")
                yield ScriptFinding(warning(mistake, "stops"), self._safe_edit(argument, new_name, given))

    def _check_imports(self) -> Iterator[Finding]:
        """Find classes and functions that the libraries no longer have."""
        for node in self._nodes:
            if isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    yield from self._check_import(alias, node.module or "", alias.name)
            elif isinstance(node, ast.Attribute) and node.attr in GONE:
                yield from self._check_import(node, self._full_name(node.value), node.attr)

    def _check_import(self, node: ast.alias | ast.Attribute, module: str, name: str) -> Iterator[Finding]:
        has_left_trl = module == "trl" and name[0].isupper() and name not in library_table()["trl"]
        is_gone = name in GONE and module.partition(".")[0] in _LIBRARIES
        if has_left_trl or is_gone:
            fix = GONE.get(name, "look for it in trl.experimental")
            yield error(self._mistake(node, name, f"is not in {pinned_versions()}", fix))

    def _check_attributes(self) -> Iterator[Finding]:
        """Find old names on a config or a trainer. Setting one is silent, and has no effect."""
        classes_by_variable = self._classes_by_variable()
        for node in self._nodes:
            if not isinstance(node, ast.Attribute) or not (node.attr in RENAMED or node.attr in RESHAPED):
                continue
            class_name = classes_by_variable.get(ast.unparse(node.value))
            if class_name is None or node.attr in arguments_of(class_name):
                continue
            if is_config(class_name) or node.attr == "tokenizer":
                problem = f"{class_name} does not have it in {pinned_versions()}"
                mistake = self._mistake(node, node.attr, problem, suggest_fix(node.attr, class_name))
                yield warning(mistake, "degrades") if isinstance(node.ctx, ast.Store) else error(mistake)

    def _check_losses(self) -> Iterator[Finding]:
        """Find a `compute_loss` with the arguments that the Trainer once passed."""
        for node in self._nodes:
            if isinstance(node, ast.FunctionDef) and node.name == "compute_loss" and not node.args.kwarg:
                names = [parameter.arg for parameter in (*node.args.args, *node.args.kwonlyargs)]
                if "return_outputs" in names and "num_items_in_batch" not in names:
                    fix = "add num_items_in_batch=None"
                    yield error(self._mistake(node, node.name, "lacks an argument that the Trainer passes", fix))

    def _check_resume(self) -> Iterator[Finding]:
        """Find `resume_from_checkpoint` in a config, where it restarts at step 0 without a word.

        The Trainer reads it from `train()` only.
        """
        if self._passes_anything_to_train() or "orchestrator_training.callback.attach" in self._imported.values():
            return
        settings: list[tuple[ast.keyword | ast.Constant | ast.Assign, ast.expr]] = []
        for call in self._calls:
            if is_config(self._class_of(call.func)):
                arguments = self._arguments(call)
                settings += [(argument.node, argument.value) for argument in arguments if argument.name == _RESUME]
        for node in self._nodes:
            if isinstance(node, ast.Assign) and getattr(node.targets[0], "attr", None) == _RESUME:
                settings.append((node, node.value))
        for setting, value in settings:
            if _may_be_true(value):
                problem = "has no effect here, so the run would start again at step 0"
                fix = f"pass it as trainer.train({_RESUME}=...)"
                yield warning(self._mistake(setting, _RESUME, problem, fix), "wastes")

    def _passes_anything_to_train(self) -> bool:
        for call in self._calls:
            # model.train(True) is another function.
            if getattr(call.func, "attr", None) == "train" and "model" not in ast.unparse(call.func):
                values = [*call.args, *(keyword.value for keyword in call.keywords)]
                if any(map(_may_be_true, values)):
                    return True
        return False

    def _safe_edit(self, argument: _Argument, new_name: str | None, given: set[str]) -> Edit | None:
        """Find an edit that is sure to keep the argument's meaning. `given` names all arguments of its call."""
        if argument.is_shared:
            return None
        value = argument.value
        if argument.name == "warmup_ratio" and not (isinstance(value, ast.Constant) and value.value != 1):
            # As warmup_steps, a ratio of 1 would be one step, and a variable may hold that.
            return None
        if new_name and new_name not in given:
            return self._rename(argument, new_name)
        return self._replace_or_remove(argument, given)

    def _rename(self, argument: _Argument, new_name: str) -> Edit | None:
        node = argument.node
        start = self._lines[node.lineno - 1].find(argument.name.encode(), node.col_offset)
        if start < 0:
            return None
        return Edit(node.lineno, start, start + len(argument.name), new_name)

    def _replace_or_remove(self, argument: _Argument, given: set[str]) -> Edit | None:
        """Rewrite a keyword whose value is a constant, or remove one that has no effect and a line to itself."""
        node = argument.node
        value = argument.value
        if not (isinstance(node, ast.keyword) and isinstance(value, ast.Constant) and value.end_lineno == node.lineno):
            return None
        start = node.col_offset
        end = node.end_col_offset or 0
        if argument.name == "group_by_length" and value.value is True and "train_sampling_strategy" not in given:
            return Edit(node.lineno, start, end, 'train_sampling_strategy="group_by_length"')
        has_no_effect = argument.name in HARMLESS or (argument.name == "group_by_length" and value.value is False)
        line = self._lines[node.lineno - 1]
        is_alone = not line[:start].strip() and line[end:].strip() == b","
        if has_no_effect and is_alone:
            return Edit(node.lineno, 0, 0, None)
        return None

    def _arguments(self, call: ast.Call) -> Iterator[_Argument]:
        """Yield a call's keyword arguments, also those of a dictionary that it unpacks."""
        for keyword in call.keywords:
            if keyword.arg:
                yield _Argument(keyword.arg, keyword, keyword.value)
            elif isinstance(keyword.value, ast.Name):
                yield from self._arguments_in_variable(keyword.value.id)
            else:
                yield from _arguments_in_dictionary(keyword.value, is_shared=False)

    def _arguments_in_variable(self, name: str) -> list[_Argument]:
        """List the entries of a dictionary that is assigned once, with those set later and without those popped."""
        values = self._values_assigned_to(name)
        if len(values) != 1:
            return []
        # The assignment and the call mention it once each.
        is_shared = sum(_is_variable(node, name) for node in self._nodes) > 2
        arguments = _arguments_in_dictionary(values[0], is_shared=is_shared)
        popped = set()
        for node in self._nodes:
            match node:
                case ast.Assign([ast.Subscript(ast.Name(target), ast.Constant() as key)], value) if target == name:
                    arguments.append(_Argument(str(key.value), key, value, is_shared=True))
                case ast.Call(ast.Attribute(ast.Name(target), "pop"), [ast.Constant(gone), *_]) if target == name:
                    popped.add(gone)
        return [argument for argument in arguments if argument.name not in popped]

    def _values_assigned_to(self, name: str) -> list[ast.expr]:
        values = []
        for node in self._nodes:
            match node:
                case ast.Assign([target, *_], value) | ast.AnnAssign(target, _, ast.expr() as value):
                    if _is_variable(target, name):
                        values.append(value)
        return values

    def _classes_by_variable(self) -> dict[str, str]:
        """Map each variable that is assigned a new config or trainer to the name of its class."""
        classes = {}
        for node in self._nodes:
            if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call):
                class_name = self._class_of(node.value.func)
                if class_name:
                    classes[ast.unparse(node.targets[0])] = class_name
        return classes

    def _class_of(self, function: ast.expr) -> str | None:
        """Name the library's class that is called, also through a subclass that keeps its constructor."""
        for subclass in self._classes:
            if _is_variable(function, subclass.name):
                if not subclass.bases or _may_take_own_arguments(subclass):
                    return None
                function = subclass.bases[0]
        *modules, name = self._full_name(function).split(".")
        library = modules[0] if modules else self._imported.get("*", "").partition(".")[0]
        if library in _LIBRARIES and "experimental" not in modules and arguments_of(name):
            return name
        return None

    def _full_name(self, node: ast.expr) -> str:
        """Spell out a dotted name from its module on, with `?` for a part that is not a name."""
        if isinstance(node, ast.Attribute):
            return f"{self._full_name(node.value)}.{node.attr}"
        if isinstance(node, ast.Name):
            return self._imported.get(node.id, node.id)
        return "?"

    def _mistake(
        self, node: ast.keyword | ast.expr | ast.stmt | ast.alias, key: str, problem: str, fix: str
    ) -> Mistake:
        return Mistake(problem, fix, str(self._path), node.lineno, key)


def _imported_names(nodes: list[ast.AST]) -> dict[str, str]:
    """Map each name that is imported to its full name, such as `SFTConfig` to `trl.SFTConfig`."""
    imported = {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = getattr(node, "module", None) or ""
            for alias in node.names:
                imported[alias.asname or alias.name] = f"{module}.{alias.name}".lstrip(".")
    return imported


def _arguments_in_dictionary(node: ast.expr, *, is_shared: bool) -> list[_Argument]:
    """List the entries of a dictionary that is written out, in braces or with `dict`. Anything else has none."""
    if isinstance(node, ast.Dict):
        entries = zip(node.keys, node.values, strict=True)
        return [
            _Argument(str(key.value), key, value, is_shared) for key, value in entries if isinstance(key, ast.Constant)
        ]
    if isinstance(node, ast.Call) and _is_variable(node.func, "dict"):
        return [_Argument(keyword.arg, keyword, keyword.value, is_shared) for keyword in node.keywords if keyword.arg]
    return []


def _may_take_own_arguments(subclass: ast.ClassDef) -> bool:
    """Whether a class is decorated, or has a constructor that does not just take any keywords."""
    if subclass.decorator_list:
        return True
    signatures = [node.args for node in subclass.body if isinstance(node, ast.FunctionDef) and node.name == "__init__"]
    return any(not signature.kwarg or signature.args[1:] or signature.kwonlyargs for signature in signatures)


def _is_variable(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name


def _may_be_true(value: ast.expr) -> bool:
    return not isinstance(value, ast.Constant) or bool(value.value)

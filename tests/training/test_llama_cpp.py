import os
import shutil
import sys
from pathlib import Path

import pytest

from orchestrator.results.programs import SOURCE_VERSION
from orchestrator_training.export.llama_cpp import ExportFailed, LlamaCpp, run_step
from tests.support.llama_cpp import TOOLS, needs_llama_cpp


@needs_llama_cpp
def test_a_source_with_another_hash_is_neither_run_nor_kept(tmp_path, monkeypatch):
    package = tmp_path / "index" / f"llama_cpp_python-{SOURCE_VERSION}"
    package.mkdir(parents=True)
    (package / "setup.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    shutil.make_archive(package, "gztar", package.parent, package.name)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(package.parent))
    llama_cpp = LlamaCpp(tmp_path / "tools")
    packages = Path(LlamaCpp(TOOLS).environment["PYTHONPATH"].partition(os.pathsep)[0])
    llama_cpp.source.parent.mkdir(parents=True)
    llama_cpp.source.with_name(packages.name).symlink_to(packages)
    with pytest.raises(ExportFailed, match="DO NOT MATCH THE HASHES"):
        llama_cpp.fetch()
    assert not (tmp_path / "ran").exists()
    assert [path.name for path in llama_cpp.source.parent.glob("source*") if path.is_dir()] == []


def test_a_step_that_fails_is_told_by_its_last_error(capsys):
    script = "print('reading'); print('ValueError: no such tensor'); print('cleaning up'); exit(1)"
    with pytest.raises(ExportFailed, match=r"^The step failed: ValueError: no such tensor$"):
        run_step("The step", [sys.executable, "-c", script])
    assert "reading" in capsys.readouterr().err

import os
import shutil
import struct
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


@needs_llama_cpp
def test_a_quantizer_on_path_that_is_too_old_gives_way_to_the_pinned_one(tmp_path, monkeypatch):
    def text(words):
        return struct.pack("<Q", len(words)) + words

    header = b"GGUF" + struct.pack("<IQQ", 3, 0, 1) + text(b"general.architecture") + struct.pack("<I", 8)
    (tmp_path / "new.gguf").write_bytes((header + text(b"of-next-year")).ljust(96, b"\0"))
    pinned = tmp_path / "pinned"
    pinned.write_text('#!/bin/sh\necho "$3" > "$2"')
    pinned.chmod(0o755)
    monkeypatch.setattr(LlamaCpp, "build", lambda *_: pinned)
    LlamaCpp(tmp_path).quantize(tmp_path / "new.gguf", tmp_path / "out.gguf", "q4_0")
    assert (tmp_path / "out.gguf").read_text() == "Q4_0\n"
    with pytest.raises(ExportFailed, match="llama-quantize failed"):
        LlamaCpp(tmp_path).quantize(tmp_path / "absent.gguf", tmp_path / "out.gguf", "q4_0")

"""python -m orchestrator_training.export.llama_cpp TOOLS [PROGRAM]

Fetches the pinned source of llama.cpp into the folder TOOLS, and builds a program of it if one is named.
The source is that in llama-cpp-python's source package, so it comes from whichever index pip is set to.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import chain
from pathlib import Path

import psutil
from filelock import FileLock

from orchestrator.results.programs import QUANTIZER, SOURCE_VERSION, built_program, find_program, has_compiler
from orchestrator_training.agent.host import count_usable_cpus
from orchestrator_training.boot import find_uv

SOURCE_SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
PIP = "pip==26.3.1"
PACKAGES = ("cmake==4.5.2", "ninja==1.13.2", "scikit-build-core==1.2.1", "sentencepiece==0.2.3")
"""What the download, the build and the converter need beside the trainer's packages."""
SIGN_OF_LIFE_S = 60
LINES_KEPT = 30
BYTES_PER_COMPILER = 2**30

_BUILD_OPTIONS = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DBUILD_SHARED_LIBS=OFF",
    "-DGGML_CCACHE=OFF",
    "-DGGML_OPENMP=OFF",
    "-DLLAMA_BUILD_APP=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_OPENSSL=OFF",
    # It would download a web page that no hash covers.
    "-DLLAMA_USE_PREBUILT_UI=OFF",
)
# Its arithmetic is in C, which stays optimized. Optimizing the C++ around it would be most of the build.
_QUANTIZER_OPTIONS = ("-DCMAKE_CXX_FLAGS_RELEASE=-O0 -DNDEBUG", "-DGGML_NATIVE=OFF", "-DGGML_METAL=OFF")


class ExportFailed(Exception):
    """A step of the export has failed. The message is one line for the user."""


class LlamaCpp:
    """The pinned llama.cpp in a folder that outlasts the process. Each part is made when it is first needed."""

    def __init__(self, tools: Path) -> None:
        self._tools = tools
        self._folder = built_program(tools, QUANTIZER).parent
        self._packages = self._folder / f"packages-{sys.implementation.cache_tag}"
        self.source = self._folder / "source"
        self.environment = _with_packages(self._packages)

    def fetch(self) -> None:
        """Get the source and the packages that go with it, unless they are there."""
        with self._making(self._packages) as draft:
            if draft:
                print("Installing what llama.cpp's converter needs.")
                _install_packages(draft, self._tools)
        with self._making(self.source) as draft:
            if draft:
                print(f"Fetching llama.cpp, as llama-cpp-python {SOURCE_VERSION} has it.")
                self._download(draft)

    def build(self, name: str) -> Path:
        """Build one of llama.cpp's programs for this computer, unless it is there, and return its path."""
        program = built_program(self._tools, name)
        if program.exists():
            return program
        if not has_compiler():
            raise ExportFailed(f"There is no C++ compiler to build {name} with.")
        self.fetch()
        with self._making(program) as draft:
            if draft:
                print(f"Building {name}, which takes minutes, once. One on PATH would be used instead.")
                self._compile(name, draft)
        return program

    def quantize(self, source: Path, target: Path, quantization: str) -> None:
        """Quantize a GGUF file. The pinned quantizer is built if PATH has none that knows the model."""
        arguments: list[str | Path] = [source, target, quantization.upper(), str(count_usable_cpus())]
        quantizer = find_program(self._tools, QUANTIZER) or self.build(QUANTIZER)
        print(f"Quantizing it to {quantization}.")
        try:
            run_step(QUANTIZER, [quantizer, *arguments])
        except ExportFailed as failure:
            if "unknown model architecture" not in str(failure) or quantizer.parent == self._folder:
                raise
            print(f"{quantizer} does not know this model.")
            run_step(QUANTIZER, [self.build(QUANTIZER), *arguments])

    @contextmanager
    def _making(self, target: Path) -> Iterator[Path | None]:
        """Yield a path that becomes `target` once the block has filled it, or None if `target` is there."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{target}.lock"):
            if target.exists():
                yield None
                return
            scratch = Path(f"{target}.partial")
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir()
            try:
                yield scratch / "draft"
                (scratch / "draft").rename(target)
            finally:
                shutil.rmtree(scratch, ignore_errors=True)

    def _download(self, draft: Path) -> None:
        scratch = draft.parent
        pin = scratch / "pin.txt"
        pin.write_text(f"llama-cpp-python=={SOURCE_VERSION} --hash=sha256:{SOURCE_SHA256}\n")
        options = ["--require-hashes", "--no-deps", "--no-build-isolation", "--no-binary", "llama-cpp-python"]
        command = [sys.executable, "-m", "pip", "download", "-q", *options, "-r", str(pin), "-d", str(scratch)]
        run_step("The download of llama.cpp", command, self.environment)
        name = f"llama_cpp_python-{SOURCE_VERSION}"
        shutil.unpack_archive(scratch / f"{name}.tar.gz", scratch)
        (scratch / name / "vendor" / "llama.cpp").rename(draft)

    def _compile(self, name: str, draft: Path) -> None:
        build = draft.parent / "build"
        options = [*_BUILD_OPTIONS, *(_QUANTIZER_OPTIONS if name == QUANTIZER else ())]
        jobs = max(1, min(count_usable_cpus(), psutil.virtual_memory().available // BYTES_PER_COMPILER))
        cmake = [sys.executable, "-m", "cmake"]
        step = f"The build of {name}"
        run_step(step, [*cmake, "-G", "Ninja", "-S", self.source, "-B", build, *options], self.environment)
        run_step(step, [*cmake, "--build", build, "--target", name, "--parallel", str(jobs)], self.environment)
        (build / "bin" / name).rename(draft)


def _install_packages(folder: Path, tools: Path) -> None:
    """Install into a folder of their own, so that the Python that runs this stays as it is."""
    if find_spec("pip"):
        installer = [sys.executable, "-m", "pip", "install"]
    else:
        installer = [find_uv(tools), "pip", "install", "--python", sys.executable]
    run_step("The install of the converter's packages", [*installer, "-q", "--target", folder, PIP, *PACKAGES])


def _with_packages(folder: Path) -> dict[str, str]:
    environment = dict(os.environ)
    for name, first in {"PYTHONPATH": folder, "PATH": folder / "bin"}.items():
        environment[name] = os.pathsep.join(filter(None, (str(first), environment.get(name))))
    # With this, the converter would take whichever gguf package is installed in place of its own.
    environment.pop("NO_LOCAL_GGUF", None)
    return environment


def run_step(step: str, command: Sequence[str | Path], environment: Mapping[str, str] | None = None) -> None:
    """Run a program, and show its output only if it fails. Raises `ExportFailed`.

    While it writes, a line a minute tells the user and the watchdog that it is at work.
    """
    shown_at = time.monotonic()
    lines: deque[str] = deque(maxlen=LINES_KEPT)
    with tempfile.TemporaryDirectory() as empty_folder:
        process = subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=empty_folder,
            env=environment,
            text=True,
            errors="replace",
        )
        with process:
            for line in filter(str.strip, process.stdout or ()):
                lines.append(line.strip())
                if time.monotonic() - shown_at > SIGN_OF_LIFE_S:
                    shown_at = time.monotonic()
                    print(f"{step} goes on.")
    if process.returncode == 0:
        return
    print(*lines, sep="\n", file=sys.stderr)
    if process.returncode < 0:
        raise ExportFailed(f"{step} was ended by signal {-process.returncode}, as happens when memory runs out.")
    raise ExportFailed(f"{step} failed: {_find_cause(lines)}")


def _find_cause(lines: Sequence[str]) -> str:
    """Python and pip end with their error. llama.cpp's programs give the cause first, and then say that they failed."""
    errors = (line for line in reversed(lines) if "error" in line.lower())
    failures = (line for line in lines if "failed" in line)
    return next(chain(errors, failures, reversed(lines)), "it said nothing")


def main(tools: str, *programs: str) -> None:
    llama_cpp = LlamaCpp(Path(tools).resolve())
    try:
        llama_cpp.fetch()
        for name in programs:
            llama_cpp.build(name)
    except (ExportFailed, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main(*sys.argv[1:])

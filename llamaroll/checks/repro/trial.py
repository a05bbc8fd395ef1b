"""Compiles and runs a written program, to see whether it shows the failure that it was written for."""

import os
import signal
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

from llamaroll._errors import LlamarollError
from llamaroll._process import raise_if_killed, run
from llamaroll.build.options import compiler
from llamaroll.build.result import Build
from llamaroll.checks.repro.program import ADAPTER
from llamaroll.harness import rpc

_MODEL_NOT_LOADED = 2


def failure(source: Path, model: Path, build: Build, patience: float) -> str | None:
    """Returns how the program fails on this build, or None if it passes. It may run for `patience` seconds."""
    flags = [*(f"-I{folder}" for folder in build.include_dirs), f"-L{build.lib_dir}"]
    flags += ["-Xlinker", "-rpath", "-Xlinker", str(build.lib_dir), "-lllama", "-lggml", "-lggml-base", "-lm"]
    if build.manifest.get("options", {}).get("sanitize"):
        flags.append("-fsanitize=address,undefined")
    # `llamaroll env` may have put another libllama first in the search path.
    env = {"ASAN_OPTIONS": "detect_leaks=0", **os.environ, **build.search_path(), "GGML_NO_BACKTRACE": "1"}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        if build.backend == "rpc":
            env["LLAMA_ARG_RPC"] = stack.enter_context(rpc.Server(build)).endpoint
        program = Path(folder) / "repro"
        run(*compiler("CC"), source.resolve(), *flags, "-o", program)
        try:
            done = subprocess.run(
                [program, model.absolute(), source.with_name(ADAPTER).resolve()],
                cwd=folder,
                env=env,
                capture_output=True,
                errors="replace",
                timeout=patience,
            )
        except subprocess.TimeoutExpired:
            return f"it did not end within {patience:g} s"
    raise_if_killed(str(source), done.returncode)
    if done.returncode == _MODEL_NOT_LOADED:
        raise LlamarollError(f"{source} cannot load {model}: {done.stderr.strip()}. Check the file.")
    last_line = done.stdout.strip().rpartition("\n")[2]
    if done.returncode < 0:
        return signal.Signals(-done.returncode).name + f" in `{last_line}`" * bool(last_line)
    return last_line if done.returncode else None

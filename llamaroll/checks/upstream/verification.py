"""Builds the tests in upstream's harness, and sees each fail without its fix and pass with it.

Every tree holds all the tests, so the harness is compiled once. Each further build adds one fix to that tree, in the
same CMake folder, and recompiles only what the fix touches.
"""

import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from llamaroll._errors import LlamarollError
from llamaroll._process import KilledError, raise_if_killed, run
from llamaroll.build.options import Options
from llamaroll.build.result import Build
from llamaroll.checks.upstream import cases, fixes
from llamaroll.checks.upstream.cases import Case
from llamaroll.checks.upstream.fixes import Fix
from llamaroll.checks.upstream.submission import SEED
from llamaroll.source.patch import Patch
from llamaroll.source.recipe import Recipe

_PATIENCE = 300
"""The seconds that one case may take. It usually takes about one."""
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_LAST_WORDS = re.compile(r"[\w.-]+\.(?:cpp|c|h):\d+: .*|what\(\): .*")


@dataclass(frozen=True)
class Run:
    """One run of one case."""

    status: str
    """`passed`, `failed`, or `not run` if the case was skipped or never started."""
    detail: str
    output: str = ""


@dataclass(frozen=True)
class Verdict:
    name: str
    before: Run
    after: Run

    @property
    def holds(self) -> bool:
        return (self.before.status, self.after.status) == ("failed", "passed")

    def __str__(self) -> str:
        runs = {"without the fix": self.before, "with it": self.after}
        return "; ".join(f"{when}: {run.status}" + f" ({run.detail})" * bool(run.detail) for when, run in runs.items())


def verify(full: Recipe, chosen: Sequence[Fix], build: Callable[[Recipe, Options], Build]) -> Iterator[Verdict]:
    """Yields a verdict for each fix that has a test. Fixes to a header come last, since they compile longest."""
    tested = [(fix, fix.test) for fix in chosen if fix.test]
    if not tested:
        return
    source = replace(full, patches=(cases.as_patch(full, [test for _, test in tested]),))
    options = Options(programs=("test-llama-archs", "test-llama-context"), quick=True)
    stock = build(source, options)
    tested.sort(key=lambda each: any(path.endswith(".h") for path in fixes.files(*each[0].needs, each[0].patch)))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)

        def run_with(patches: Sequence[Patch], test: Case) -> Run:
            try:
                built = build(source.plus(patches), options) if patches else stock
            except KilledError:
                raise
            except LlamarollError as error:  # A fix may apply alone, and still not compile alone.
                return Run("not run", str(error))
            return run_case(built, test, folder)

        for fix, test in tested:
            if not (folder / test.model).exists():
                command = "-a", test.architecture, "-s", str(SEED), "-o", scratch
                run(stock.bin_dir / "test-llama-archs", *command, env=os.environ | stock.search_path())
            yield Verdict(fix.name, run_with(fix.needs, test), run_with([*fix.needs, fix.patch], test))


def run_case(build: Build, test: Case, folder: Path) -> Run:
    """Runs a case on its model in `folder`, with the environment that upstream's ctest gives it."""
    env = os.environ | build.search_path() | {"GGML_SCHED_DEBUG_REALLOC": "1", "GGML_NO_BACKTRACE": "1"}
    try:
        done = subprocess.run(
            [build.bin_dir / "test-llama-context", "-m", test.model, "--test", test.name],
            cwd=folder,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=_PATIENCE,
        )
    except subprocess.TimeoutExpired:
        return Run("not run", f"it did not end within {_PATIENCE} s")
    raise_if_killed("test-llama-context", done.returncode)
    output = _COLOUR.sub("", done.stdout)
    if done.returncode < 0:
        words = _LAST_WORDS.findall(output)[-1:]
        return Run("failed", ": ".join([signal.Signals(-done.returncode).name, *words]), output)
    found = re.search(rf"\b{re.escape(test.name)} +(OK|FAIL|SKIP) *(.*)", output)
    word, reason = found.groups() if found else ("", output.strip().rpartition("\n")[2])
    status = {("OK", 0): "passed", ("FAIL", 1): "failed"}.get((word, done.returncode), "not run")
    return Run(status, reason, output)

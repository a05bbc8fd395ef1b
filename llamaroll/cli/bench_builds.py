"""The builds and the machine that a benchmark runs on."""

from dataclasses import replace
from pathlib import Path

from llamaroll._errors import LlamarollError
from llamaroll.bench import measure
from llamaroll.build.options import quick
from llamaroll.build.result import Build
from llamaroll.checks.driver.lab import Subject
from llamaroll.checks.driver.placement import Placement
from llamaroll.cli.common import Choice


def machine(choice: Choice, build: Build, threads: int) -> str:
    """Describes where the benchmark runs. Raises an error if the chosen backend has no device."""
    placement = Placement.find(build, Subject(Path(), choice.layers, threads, not choice.no_kv_offload))
    return placement.after(measure.hardware(threads)) + "; every way runs on the --lib library" * bool(choice.lib)


def both(choice: Choice, programs: tuple[str, ...]) -> tuple[Build, Build]:
    """The stock build and the chosen one."""
    patched = choice.build(programs)
    if choice.lib:
        return patched, patched
    if "replay-mode" not in patched.patches:
        raise LlamarollError(f"{patched.title} has no replay mode to measure. Use the default base with its patches.")
    return replace(choice, stock=True, patch=(), without=()).build(programs), patched


def for_counting(choice: Choice, programs: tuple[str, ...]) -> tuple[Build, Build]:
    """The same, compiled quickly. A count does not depend on how well the compiler optimises."""
    defines = (*(f"{name}={value}" for name, value in quick().items()), *choice.define)
    return both(replace(choice, define=defines), programs)

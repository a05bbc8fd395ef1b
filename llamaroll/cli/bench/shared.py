"""What several benchmarks share: options, builds, and the description of the machine."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import click
from click.core import ParameterSource

from llamaroll._errors import LlamarollError
from llamaroll.bench import measure
from llamaroll.build.choice import Choice
from llamaroll.build.result import Build
from llamaroll.harness.site import Site

WINDOW = click.IntRange(1, 256)
draft_option = click.option(
    "--draft", type=WINDOW, help="The length of a draft, for --work, --end-to-end or --against-stock."
)
seconds_option = click.option(
    "--seconds",
    type=click.FloatRange(0),
    help="For each figure.  [default: 2; 40 for --checkpoint-cost, 8 for --against-stock]",
)


@dataclass(frozen=True)
class Run:
    """The options that every benchmark gets."""

    choice: Choice
    threads: int
    as_json: bool
    seconds: float | None

    def seconds_or(self, usual: float) -> float:
        return usual if self.seconds is None else self.seconds


def flag(name: str, about: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """The option that chooses a benchmark."""
    return click.option(name, is_flag=True, expose_value=False, help=f"Instead, {about}.")


def machine(choice: Choice, build: Build, threads: int) -> str:
    """Describes where the benchmark runs. Raises an error if the chosen backend has no device."""
    site = Site.find(build, choice.placement)
    return site.after(measure.hardware(threads)) + "; every way runs on the --lib library" * bool(choice.lib)


def both(choice: Choice, programs: tuple[str, ...]) -> tuple[Build, Build]:
    """The stock build and the chosen one."""
    patched = choice.build(programs)
    if choice.lib:
        return patched, patched
    if "replay" not in patched.provides:
        raise LlamarollError(f"{patched.title} has no replay mode to measure. Use the default base with its patches.")
    return replace(choice, stock=True, patch=(), without=()).build(programs), patched


def for_counting(choice: Choice, programs: tuple[str, ...]) -> tuple[Build, Build]:
    """The same, compiled quickly. A count does not depend on how well the compiler optimises."""
    return both(replace(choice, quick_build=True), programs)


def given() -> list[str]:
    """The options that the user typed."""
    context = click.get_current_context()
    sources = {each.opts[0]: context.get_parameter_source(str(each.name)) for each in context.command.params}
    return [flag for flag, source in sources.items() if source is ParameterSource.COMMANDLINE]

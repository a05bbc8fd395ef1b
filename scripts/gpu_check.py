"""Runs the steps of scripts/gpu-check, keeps their results, and writes the report."""

import json
import math
import os
import platform
import re
import shlex
import signal
import subprocess
import sys
import time
import tomllib
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import click
import gpu_steps
from gpu_steps import Step

from llamaroll import _code, _files, _places
from llamaroll._errors import LlamarollError
from llamaroll._process import run
from llamaroll.build import options
from llamaroll.build.choice import Choice
from llamaroll.build.gpu import with_gpu
from llamaroll.build.placement import ALL_LAYERS
from llamaroll.cli import run_command
from llamaroll.cli.common import FILE, FOLDER, chooses_library, program
from llamaroll.models import header, tiny
from llamaroll.source import bases, download

ROOT = Path(__file__).resolve().parent.parent
FORMAT = 1
STEP_SECONDS = 9 * 60
_SECONDS_TO_STOP = 20
_MOST_BUILD_STEPS = 30
_SOFTWARE_DRIVER = re.compile("llvmpipe|SwiftShader")
_PROGRESS = re.compile(r"^[\w .-]+: \d+ of \d+(, about \d+ s left)?\n", re.MULTILINE)
PASSED, FAILED, ERROR, STOPPED = "passed", "FAILED", "error", "stopped at the time limit"


@dataclass(frozen=True)
class Result:
    outcome: str
    seconds: float
    output: str
    attempts: int = 1


class Results:
    """The results of the steps so far. They are saved after each step, so that a later run goes on from there."""

    def __init__(self, folder: Path, key: str) -> None:
        self._path, self._key = folder / "steps.json", key
        self.by_name: dict[str, Result] = {}
        if self._path.exists():
            try:
                saved = json.loads(self._path.read_text())
                same = (saved["format"], saved["key"]) == (FORMAT, key)
                self.by_name = {name: Result(**fields) for name, fields in saved["steps"].items()}
            except (ValueError, KeyError, TypeError):
                raise LlamarollError(f"{self._path} is damaged. Remove it, or choose another --out.") from None
            if not same:
                raise LlamarollError(f"{folder} has the results of other options or other code. Choose another --out.")

    def add(self, step: Step, result: Result) -> None:
        if earlier := self.by_name.get(step.name):
            result = replace(result, attempts=earlier.attempts + 1)
        self.by_name[step.name] = result
        steps = {name: asdict(each) for name, each in self.by_name.items()}
        _files.write(self._path, json.dumps({"format": FORMAT, "key": self._key, "steps": steps}, indent=2))

    def outcome(self, step: Step) -> str | None:
        return self.by_name[step.name].outcome if step.name in self.by_name else None

    def blocks(self, step: Step) -> bool:
        return step.kind in ("build", "device") and self.outcome(step) in (ERROR, STOPPED)

    def waiting(self, steps: list[Step]) -> list[Step]:
        """Returns the steps that have not run, and those that the rest depend on and that have not finished."""
        return [step for step in steps if not self.outcome(step) or self.blocks(step)]

    @property
    def software(self) -> bool:
        return "device" in self.by_name and bool(_SOFTWARE_DRIVER.search(self.by_name["device"].output))


def perform(step: Step, limit: float) -> Result:
    started = time.monotonic()
    with subprocess.Popen(
        step.command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        process_group=0,
    ) as child:
        try:
            output = child.communicate(timeout=limit)[0]
            outcome = {0: PASSED, 1: FAILED}.get(child.returncode, ERROR)
        except subprocess.TimeoutExpired:
            outcome, output = STOPPED, _stop(child)
        except BaseException:
            _stop(child)
            raise
    text = _PROGRESS.sub("", output.decode(errors="replace")).strip()
    if outcome == FAILED and (step.kind in ("build", "timing") or "Traceback (most recent call last)" in text):
        outcome = ERROR  # Python also exits with 1 after an exception.
    return Result(outcome, time.monotonic() - started, text)


def _stop(child: "subprocess.Popen[bytes]") -> bytes:
    """Ends a step with the compilers and servers that it has started, and returns its output."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError):
            os.killpg(child.pid, number)
        with suppress(subprocess.TimeoutExpired):
            return child.communicate(timeout=_SECONDS_TO_STOP / 2)[0]
    return b""


def conclude(steps: list[Step], results: Results) -> tuple[int, str]:
    """Returns the exit status, and the sentence that goes with it."""
    outcomes, waiting = list(map(results.outcome, steps)), results.waiting(steps)
    failures = f"Steps that found a failure: {outcomes.count(FAILED)} of {len(steps)}."
    if waiting and _is_stuck(waiting[0], results):
        return 2, f"The run cannot go on after the step `{waiting[0].name}`. {failures}"
    if waiting:
        return 3, f"The run is not finished. Steps left: {len(waiting)}. {failures}"
    if FAILED in outcomes:
        return 1, failures
    if unfinished := len(steps) - outcomes.count(PASSED):
        return 2, f"Steps that did not finish: {unfinished} of {len(steps)}. The others passed."
    return 0, f"All {len(steps)} steps passed."


def _is_stuck(step: Step, results: Results) -> bool:
    resumes = step.kind == "build" and results.outcome(step) == STOPPED
    return results.blocks(step) and not (resumes and results.by_name[step.name].attempts < _MOST_BUILD_STEPS)


def report(choice: Choice, steps: list[Step], results: Results) -> str:
    lines = [f"# llamaroll on {choice.backend}", "", f"**{conclude(steps, results)[1]}**", ""]
    lines += [f"The machine runs {platform.platform()}, with Python {platform.python_version()}.", ""]
    if results.software:
        lines += ["The device is a software driver. Its times say nothing of a GPU's, and are left out.", ""]
    if reason := gpu_steps.why_no_mtp(choice):
        lines += [f"llama-server is not timed, because {reason}.", ""]
    for step in steps:
        if not (result := results.by_name.get(step.name)):
            lines += [f"## {_plain(step.name)}: not run", ""]
            continue
        words = step.command[len(gpu_steps.LLAMAROLL) :]
        command = (program(), *words) if step.command == (*gpu_steps.LLAMAROLL, *words) else step.command
        hidden = step.kind == "timing" and results.software and result.outcome == PASSED
        text = f"$ {shlex.join(command)}\n{'' if hidden else result.output}".replace(f"{Path.home()}/", "~/")
        lines += [f"## {_plain(step.name)}: {result.outcome} ({result.seconds:.0f} s)", ""]
        lines += [*(f"    {line}" for line in text.splitlines()), ""]
    return "\n".join(lines)


def _plain(name: str) -> str:
    """A step's name may hold that of a user's file, which must not become markup."""
    return re.sub(r"[^\w ,.-]", "?", name)


def prepare(folder: Path, choice: Choice) -> None:
    """Downloads all that a run needs: llama.cpp's source, and the Python packages for this platform and Python."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    extras = project["project"]["optional-dependencies"]
    wanted = [*project["project"]["dependencies"], *extras["hub"], *extras["cuda"] * (choice.backend == "cuda")]
    wanted += [*project["build-system"]["requires"], "editables~=0.3"]  # Hatchling needs this for an editable install.
    run(sys.executable, "-m", "pip", "download", "--quiet", "--dest", folder, *wanted)
    version = bases.get(choice.base).version
    with _files.staged(folder / f"llama_cpp_python-{version}.tar.gz") as partial:
        download.fetch(version, partial)
    click.echo(f"Copy this checkout and {folder} to the GPU's machine, and run scripts/gpu-check --offline there.")


@click.command(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@chooses_library(foreign=True)
@click.option("--model", type=FILE, help="A GGUF of your own, to check and to time.")
@click.option("--arch", metavar="NAME", multiple=True, help="A test model's architecture.  [default: all]")
@click.option("--seconds", type=click.FloatRange(1, 300), help="For each fuzz.  [default: 120, or 30 with --short]")
@click.option("--short", is_flag=True, help="Check five architectures, and time only the full-size models.")
@click.option("--minutes", type=click.FloatRange(0, min_open=True), help="Stop after this long.  [default: at the end]")
@click.option("--one-step", is_flag=True, help="Run only the next step, which takes under ten minutes.")
@click.option("--prepare", "to_prepare", type=click.Path(file_okay=False, path_type=Path), help="Only fill a folder.")
@click.option("--offline", type=FOLDER, expose_value=False, help="Download nothing, and use a folder from --prepare.")
@click.option("-o", "--out", type=click.Path(file_okay=False, path_type=Path), default="gpu-check", show_default=True)
def gpu_check(
    choice: Choice,
    model: Path | None,
    arch: tuple[str, ...],
    seconds: float | None,
    short: bool,
    minutes: float | None,
    one_step: bool,
    to_prepare: Path | None,
    out: Path,
) -> int:
    """Build for this machine's GPU, check, fuzz and time it, and write report.md. Run it again to go on.

    Without --backend it takes Metal on macOS, CUDA if it can build for an NVIDIA GPU, and otherwise Vulkan.

    Exit status: 0 when all steps passed, 1 when one found a failure, 2 after an error, 3 when steps are left.
    """
    if to_prepare:
        prepare(to_prepare, choice)
        return 0
    if choice != choice.without_offload():
        raise LlamarollError("gpu-check tries each way of offloading. Leave out --gpu-layers and --no-kv-offload.")
    deadline = time.monotonic() + 60 * (minutes or math.inf)
    seconds = seconds or (30 if short else 120)
    architectures = tiny.named([name for names in arch for name in names.split(",") if name])
    if model:
        header.architecture_of(model)
    choice = replace(choice, backend=with_gpu(replace(choice, gpu_layers=ALL_LAYERS)).backend or "vulkan")
    if options.can_build_ui() and not choice.lib:  # The web UI would need the network.
        choice = replace(choice, define=(*choice.define, "LLAMA_BUILD_UI=OFF"))
    code = _code.digest([*_code.files_in(_places.PACKAGE), *_code.files_in(_places.patches())])
    results = Results(out, _files.digest([choice.words(), architectures, str(model), seconds, short, code]))
    if short:
        checks = gpu_steps.short_checks(choice, architectures, seconds, out)
    else:
        checks = gpu_steps.checks(choice, architectures, model, seconds, out)

    def plan() -> list[Step]:
        return checks + gpu_steps.timings(choice, model, software=results.software, short=short)

    # When every step has run, another call repeats those that ended in an error or at the time limit.
    again = [] if results.waiting(plan()) else [step for step in plan() if results.outcome(step) in (ERROR, STOPPED)]
    while queue := results.waiting(plan()) or again:
        step = queue.pop(0)
        click.echo(f"{plan().index(step) + 1} of {len(plan())}, {step.name}: ", nl=False)
        result = perform(step, min(STEP_SECONDS, deadline - time.monotonic()))
        late = time.monotonic() >= deadline
        if not (late and result.outcome == STOPPED):  # A step that did not get its full time is left for the next run.
            results.add(step, result)
        click.echo(result.outcome + f"\n{result.output}" * (result.outcome == ERROR))
        _files.write(out / "report.md", report(choice, plan(), results))
        if one_step or late or _is_stuck(step, results):
            break
    status, sentence = conclude(plan(), results)
    click.echo(f"{sentence} The report is {out / 'report.md'}.")
    return status


if __name__ == "__main__":
    run_command(gpu_check, "scripts/gpu-check")

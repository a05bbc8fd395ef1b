"""The models that a run is to test, and how many workers they get."""

import functools
import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path

from llamaroll import _cpus
from llamaroll._errors import LlamarollError
from llamaroll.build.placement import CPU, Placement
from llamaroll.build.result import Build
from llamaroll.harness import lab, pool
from llamaroll.harness.lab import Subject
from llamaroll.harness.pool import CrashError, Worker
from llamaroll.models import sized, tiny
from llamaroll.models.architectures import KEYS, demanding
from llamaroll.models.header import architecture_of, files_of
from llamaroll.native.library import NativeError

_PATIENCE_WITH_REAL_MODELS = 1800.0
_PATIENCE_WITH_OFFLOAD = 300.0
"""A GPU's driver compiles each kernel when it is first used."""
_MOST_WORKERS_WITH_OFFLOAD = 4
"""Each process takes hundreds of megabytes of a GPU's memory, however small its model."""


@dataclass(frozen=True)
class TestedModel:
    name: str
    architecture: str
    subjects: tuple[Subject, ...]
    """The files that may serve as this model. The first one that loads is used."""
    required: bool
    """Whether it is an error if none of the files loads."""
    file: Path | None = None
    """The path of a user's own model, or None for a test model."""

    def open(self, worker: Worker) -> Subject | str:
        """Returns the first subject that loads, or else the reason why the last one did not."""
        reason = ""
        for subject in self.subjects:
            try:
                reason = worker.call(lab.load, subject) or ""
            except CrashError as crash:
                reason = f"llama.cpp crashed while loading the model ({crash.detail})"
            if not reason:
                return subject
        if self.required:
            step = "Check that the file is whole, and for this llama.cpp." if self.file else "Leave it out of --arch."
            raise LlamarollError(f"{self.file or self.name}: {reason}. {step}")
        return reason


def _routed(build: Build, architectures: Iterable[str]) -> dict[str, Path]:
    """Returns the test models that choose among experts or cells or have odd sizes, where there are such."""
    found = {}
    with ExitStack() as stack:
        worker = functools.cache(lambda: stack.enter_context(closing(Worker(build))))
        for name in architectures:
            if changes := demanding(name):
                with suppress(NativeError):  # The library lacks the architecture, as its plain model will show.
                    found[name] = sized.model(
                        name, changes, lambda keys: worker().call(lab.shapes, keys), base=build.base
                    )
    return found


def models(
    build: Build, architectures: Sequence[str] = (), files: Sequence[Path] = (), placement: Placement = CPU
) -> list[TestedModel]:
    """Returns the named test models and files. Without either, returns every test model that the build may know."""
    known, same_bits = tiny.known_to(build.base), os.environ.get("LLAMA_SAME_BITS") != "0"
    names = architectures or ([] if files else known or KEYS)
    routed = _routed(build, names) if same_bits and "same-bits" in build.provides and placement == CPU else {}
    found = []
    for name in names:
        paths = [routed[name]] if name in routed else tiny.candidates(name, build.base)
        subjects = tuple(Subject(path, placement, same_bits=same_bits) for path in paths)
        found.append(TestedModel(name, name, subjects, required=bool(architectures or known)))
    for path in files:
        subject = Subject(files_of(path)[0], placement, _cpus.threads(), same_bits)
        found.append(TestedModel(path.name, architecture_of(path), (subject,), required=True, file=path))
    return found


def limits(chosen: Sequence[TestedModel]) -> tuple[int | None, float]:
    """Returns the number of workers and their patience. A user's model gets one worker, so that it is loaded once."""
    if any(model.file for model in chosen):
        return 1, _PATIENCE_WITH_REAL_MODELS
    if any(subject.placement.gpu_layers for model in chosen for subject in model.subjects):
        return min(_cpus.cores(), _MOST_WORKERS_WITH_OFFLOAD), _PATIENCE_WITH_OFFLOAD
    return None, pool.PATIENCE

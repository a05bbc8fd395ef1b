"""The models that a run is to test, and how many workers they get."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from llamaroll import _cpus
from llamaroll._errors import LlamarollError
from llamaroll.build.placement import CPU, Placement
from llamaroll.build.result import Build
from llamaroll.harness import lab, pool
from llamaroll.harness.lab import Subject
from llamaroll.harness.pool import CrashError, Worker
from llamaroll.models import tiny
from llamaroll.models.architectures import KEYS
from llamaroll.models.header import architecture_of, files_of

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


def models(
    build: Build, architectures: Sequence[str] = (), files: Sequence[Path] = (), placement: Placement = CPU
) -> list[TestedModel]:
    """Returns the named test models and files. Without either, returns every test model that the build may know."""
    known = tiny.known_to(build.base)
    found = []
    for name in architectures or ([] if files else known or KEYS):
        subjects = tuple(Subject(path, placement) for path in tiny.candidates(name, build.base))
        found.append(TestedModel(name, name, subjects, required=bool(architectures or known)))
    for path in files:
        subject = Subject(files_of(path)[0], placement, _cpus.threads())
        found.append(TestedModel(path.name, architecture_of(path), (subject,), required=True, file=path))
    return found


def limits(chosen: Sequence[TestedModel]) -> tuple[int | None, float]:
    """Returns the number of workers and their patience. A user's model gets one worker, so that it is loaded once."""
    if any(model.file for model in chosen):
        return 1, _PATIENCE_WITH_REAL_MODELS
    if any(subject.placement.gpu_layers for model in chosen for subject in model.subjects):
        return min(_cpus.cores(), _MOST_WORKERS_WITH_OFFLOAD), _PATIENCE_WITH_OFFLOAD
    return None, pool.PATIENCE

"""The work that runs inside a child process, where the library is loaded."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from llamaroll.build.result import Build
from llamaroll.checks import runner
from llamaroll.checks.reference import Calibration, Reference
from llamaroll.checks.steps import Step
from llamaroll.checks.verdict import Outcome
from llamaroll.native.context import Context, Settings
from llamaroll.native.library import Library, NativeError
from llamaroll.native.model import Model


@dataclass(frozen=True)
class Subject:
    """A model file, and how it is run."""

    path: Path
    gpu_layers: int = 0
    threads: int = 1


@dataclass(frozen=True)
class Facts:
    recurrent: bool
    window: int
    """Granted for the default request."""
    calibration: Calibration


class Lab:
    """Keeps the last model and its references open between jobs."""

    def __init__(self, build: Build, beat: Callable[[int], None]) -> None:
        self.library = Library.load(build)
        self.beat = beat
        self._subject: Subject | None = None
        self._model: Model | None = None
        self._references: dict[bool, Reference] = {}

    def model(self, subject: Subject) -> Model:
        if self._model is None or subject != self._subject:
            if self._model:
                self._model.close()
            self._model, self._references = None, {}
            self._model, self._subject = Model(self.library, subject.path, gpu_layers=subject.gpu_layers), subject
        return self._model

    def reference(self, subject: Subject, *, flash: bool) -> Reference:
        model = self.model(subject)
        if flash not in self._references:
            self._references[flash] = Reference(model, flash=flash, threads=subject.threads)
        return self._references[flash]


def load(lab: Lab, subject: Subject) -> str | None:
    """Why the model does not load, if it does not."""
    try:
        lab.model(subject)
    except NativeError as error:
        return str(error)
    return None


def examine(lab: Lab, subject: Subject) -> Facts:
    with Context(lab.model(subject), Settings(sequences=1)) as context:
        window = context.window
    return Facts(context.model.recurrent, window, lab.reference(subject, flash=False).calibration)


def tolerance(lab: Lab, subject: Subject, flash: bool) -> float:
    return lab.reference(subject, flash=flash).of_logits.tolerance


def run(lab: Lab, subject: Subject, script: tuple[Step, ...], settings: Settings) -> Outcome:
    reference = lab.reference(subject, flash=settings.flash)
    used = replace(settings, threads=max(settings.threads, subject.threads))
    return replace(runner.run(lab.model(subject), reference, script, used, lab.beat), settings=settings)


def state_copies(lab: Lab, subject: Subject) -> int:
    """The nodes of a verify batch's graph that copy to or from the recurrent cache."""
    settings = Settings()
    with Context(lab.model(subject), settings, watch=True) as context:
        context.decode({0: range(9)})
        context.tensors.watching, context.tensors.copies = True, 0
        context.decode({0: range(settings.window + 1)})
        return context.tensors.copies


COUNTS = {"state-copies": state_copies}
"""What a speed patch can promise to lower."""

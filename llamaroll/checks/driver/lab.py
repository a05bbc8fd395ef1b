"""The work that runs inside a child process, where the library is loaded."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from llamaroll.build.result import Build
from llamaroll.checks.driver import products, runner
from llamaroll.checks.oracle.reference import Calibration, Reference
from llamaroll.checks.oracle.verdict import Outcome
from llamaroll.checks.scenario.steps import Step
from llamaroll.native import devices as native_devices
from llamaroll.native.context import Context, Settings
from llamaroll.native.library import Library, NativeError
from llamaroll.native.model import Model, tensors_wanted

_Kind = tuple[bool, bool, int]
"""What tells the references of one model apart: `flash`, `quantized` and the replay window."""


@dataclass(frozen=True)
class Subject:
    """A model file, and how it is run."""

    path: Path
    gpu_layers: int = 0
    threads: int = 1
    kv_offload: bool = True


@dataclass(frozen=True)
class Facts:
    recurrent: bool
    window: int
    """The window that a context with the default settings is granted."""
    replay: bool
    calibration: Calibration
    devices: tuple[str, ...] = ()
    """The devices that the layers went to."""


class Lab:
    """Keeps the last model and its references open between jobs."""

    def __init__(self, build: Build, beat: Callable[[int], None], start_server: Callable[[int], str]) -> None:
        """`start_server` is given a number of threads, and returns the endpoint of an RPC server that has them."""
        self.library = Library.load(build)
        self.beat, self._start_server = beat, start_server
        self._subject: Subject | None = None
        self._model: Model | None = None
        self._references: dict[_Kind, Reference] = {}
        self._calibrations: dict[tuple[Subject, _Kind], tuple[Calibration, Calibration]] = {}

    def model(self, subject: Subject) -> Model:
        if self._model is None or subject != self._subject:
            self._model, self._subject = self.open(subject), subject
        return self._model

    def rpc_server(self, subject: Subject) -> str | None:
        """Returns the endpoint of the RPC server for a subject, if the subject needs one."""
        return (
            self._start_server(subject.threads) if subject.gpu_layers and self.library.build.backend == "rpc" else None
        )

    def close_model(self) -> None:
        if self._model:
            self._model.close()
        self._model, self._references = None, {}

    def open(self, subject: Subject, *, header_only: bool = False, endpoint: str | None = None) -> Model:
        """Closes the model that is kept, and opens one that the caller owns. `endpoint` replaces the RPC server's."""
        self.close_model()
        return Model(
            self.library,
            subject.path,
            gpu_layers=subject.gpu_layers,
            kv_offload=subject.kv_offload,
            rpc_server=endpoint or self.rpc_server(subject),
            header_only=header_only,
        )

    def reference(self, subject: Subject, settings: Settings, *, replay_window: int = 0) -> Reference:
        """Returns the reference that has the same type of cache as `settings`."""
        model, key = self.model(subject), (settings.flash, settings.quantized, replay_window)
        if key not in self._references:
            made = self._references[key] = Reference(
                model,
                flash=settings.flash,
                quantized=settings.quantized,
                threads=subject.threads,
                replay_window=replay_window,
                calibrations=self._calibrations.get((subject, key)),
            )
            self._calibrations[subject, key] = made.of_logits, made.calibration
        return self._references[key]


def load(lab: Lab, subject: Subject) -> str | None:
    """Returns the reason why the model does not load, or None if it loads."""
    try:
        lab.model(subject)
    except NativeError as error:
        return str(error)
    return None


def devices(lab: Lab, subject: Subject) -> tuple[str, ...]:
    """Returns the names of the devices that a subject's layers would go to, without loading it."""
    lab.close_model()
    found = native_devices.find(lab.library, lab.rpc_server(subject)) if subject.gpu_layers else []
    return tuple(native_devices.describe(lab.library, device) for device in found)


def shapes(lab: Lab, keys_only: Path) -> dict[str, tuple[int, ...]]:
    return tensors_wanted(lab.library, keys_only)


def has_replay(lab: Lab, subject: Subject) -> bool:
    with Context(lab.model(subject), Settings(sequences=1, replay=True)) as context:
        return context.replay


def examine(lab: Lab, subject: Subject) -> Facts:
    with Context(lab.model(subject), Settings(sequences=1)) as context:
        window = context.window
    calibration = lab.reference(subject, Settings()).calibration
    return Facts(context.model.recurrent, window, has_replay(lab, subject), calibration, context.model.devices)


def tolerance(lab: Lab, subject: Subject, settings: Settings) -> float:
    return lab.reference(subject, settings).of_logits.tolerance


def run(lab: Lab, subject: Subject, script: tuple[Step, ...], settings: Settings) -> Outcome:
    """Run a scenario. The outcome carries `settings` as given, although the threads or the mode may have changed."""
    used = replace(settings, threads=max(settings.threads, subject.threads))
    reference = lab.reference(subject, settings)
    if reference.compares_states and settings.replay:
        with Context(lab.model(subject), replace(used, dirty=None)) as context:
            granted = context.window if context.replay else 0
        reference = lab.reference(subject, settings, replay_window=granted)
    return replace(runner.run(lab.model(subject), reference, script, used, lab.beat), settings=settings)


def state_copies(lab: Lab, subject: Subject, replay: bool = False) -> int:
    """Count the nodes that copy to or from the recurrent cache, in the graph that verifies a draft."""
    settings = Settings(replay=replay)
    with Context(lab.model(subject), settings, watch=True) as context:
        context.decode({0: range(9)})
        return context.tensors.count_copies(lambda: context.decode({0: range(settings.window + 1)}))


def replay_copies(lab: Lab, subject: Subject) -> int | None:
    """A model without replay mode has no such count."""
    return state_copies(lab, subject, replay=True) if has_replay(lab, subject) else None


def product_variants(lab: Lab, _: Subject) -> int:
    """This count is the same for every model."""
    return products.variants(lab.library)


COUNTS: dict[str, Callable[[Lab, Subject], int | None]] = {
    "state-copies": state_copies,
    "replay-copies": replay_copies,
    "product-variants": product_variants,
}
"""The counts that a patch can name in its `Lowers:` trailer."""

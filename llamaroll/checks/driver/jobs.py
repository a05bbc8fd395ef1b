"""The jobs that a check runs in a worker."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from llamaroll.checks.driver import products, runner
from llamaroll.checks.oracle.reference import Calibration, Reference
from llamaroll.checks.oracle.verdict import Outcome, Verdict
from llamaroll.checks.scenario.steps import Step
from llamaroll.harness.lab import Lab, Subject
from llamaroll.harness.pool import CrashError, Worker
from llamaroll.native.context import Context, Settings
from llamaroll.native.library import LackError

_calibrations: dict[object, tuple[Calibration, Calibration]] = {}
"""These outlive their model, since the fuzzer comes back to each model many times."""


@dataclass(frozen=True)
class Facts:
    recurrent: bool
    window: int
    """The window that a context with the default settings is granted."""
    replay: bool
    calibration: Calibration
    devices: tuple[str, ...] = ()
    """The devices that the layers went to."""


def _reference(lab: Lab, subject: Subject, settings: Settings, *, replay_window: int = 0) -> Reference:
    """Returns the reference that has the same type of cache as `settings`."""
    model, key = lab.model(subject), (subject, settings.flash, settings.quantized, replay_window)
    reference: Reference = lab.kept.get(key) or Reference(
        model,
        flash=settings.flash,
        quantized=settings.quantized,
        threads=subject.threads,
        replay_window=replay_window,
        calibrations=_calibrations.get(key),
    )
    lab.kept[key], _calibrations[key] = reference, (reference.of_logits, reference.calibration)
    return reference


def has_replay(lab: Lab, subject: Subject) -> bool:
    with Context(lab.model(subject), Settings(sequences=1, replay=True)) as context:
        return context.replay


def examine(lab: Lab, subject: Subject) -> Facts:
    with Context(lab.model(subject), Settings(sequences=1)) as context:
        window = context.window
    calibration = _reference(lab, subject, Settings()).calibration
    return Facts(context.model.recurrent, window, has_replay(lab, subject), calibration, context.model.devices)


def tolerance(lab: Lab, subject: Subject, settings: Settings) -> float:
    return _reference(lab, subject, settings).of_logits.tolerance


def run(lab: Lab, subject: Subject, script: tuple[Step, ...], settings: Settings) -> Outcome:
    """Run a scenario. The outcome carries `settings` as given, although the threads or the mode may have changed."""
    used = replace(settings, threads=max(settings.threads, subject.threads))
    reference = _reference(lab, subject, settings)
    if reference.compares_states and settings.replay:
        with Context(lab.model(subject), replace(used, dirty=None)) as context:
            granted = context.window if context.replay else 0
        reference = _reference(lab, subject, settings, replay_window=granted)
    return replace(runner.run(lab.model(subject), reference, script, used, lab.beat), settings=settings)


def run_in(worker: Worker, subject: Subject, script: tuple[Step, ...], settings: Settings) -> Outcome:
    """Runs a scenario in a worker. A crash there is an outcome like any other."""
    try:
        return worker.call(run, subject, script, settings)
    except CrashError as crash:
        return Outcome(Verdict.CRASHED, settings, crash.step, crash.detail, crash.detail)
    except LackError as error:
        return Outcome(Verdict.NOT_CHECKED, settings, detail=str(error))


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

"""The jobs that a check runs in a worker."""

import random
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from llamaroll.checks.driver import runner
from llamaroll.checks.oracle.reference import Calibration, Reference
from llamaroll.checks.oracle.verdict import Outcome, Verdict
from llamaroll.checks.scenario.steps import Step
from llamaroll.harness.lab import Lab, Subject, shapes
from llamaroll.harness.pool import CrashError, Worker
from llamaroll.models import sized
from llamaroll.native.context import Context, Settings
from llamaroll.native.library import LackError
from llamaroll.native.quantize import quantize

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
    same_bits: bool = False
    """Whether a context with llama.cpp's usual settings has the same bits without asking."""


def _reference(lab: Lab, subject: Subject, settings: Settings, *, replay_window: int = 0) -> Reference:
    """Returns the reference that has the same type of cache as `settings`."""
    model, key = lab.model(subject), (subject, settings.flash, settings.quantized, replay_window)
    reference: Reference = lab.kept.get(key) or Reference(
        model,
        flash=settings.flash,
        quantized=settings.quantized,
        same_bits=subject.same_bits,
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
    model = lab.model(subject)
    with Context(model, Settings(sequences=1, flash=not model.devices, flash_kernel="AUTO")) as context:
        window, same_bits = context.window, context.same_bits
    calibration = _reference(lab, subject, Settings()).calibration
    return Facts(model.recurrent, window, has_replay(lab, subject), calibration, model.devices, same_bits)


def tolerance(lab: Lab, subject: Subject, settings: Settings) -> float:
    return _reference(lab, subject, settings).of_logits.tolerance


def run(lab: Lab, subject: Subject, script: tuple[Step, ...], settings: Settings) -> Outcome:
    """Run a scenario. The outcome carries `settings` as given, although the threads or the mode may have changed."""
    used = replace(settings, threads=max(settings.threads, subject.threads), same_bits=subject.same_bits)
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


def batch_variants(lab: Lab, subject: Subject) -> int:
    """Count the bit patterns that a text's logits get in batches of several sizes, on this model and on one in Q6_K."""
    settings, found = Settings(sequences=1, ubatch=128, flash=True), set()
    wide = sized.model("qwen35", {"embedding_length": 256}, lambda keys: shapes(lab, keys), base=lab.library.build.base)
    with tempfile.TemporaryDirectory() as folder:
        quantize(lab.library, wide, narrow := Path(folder, "Q6_K.gguf"), "Q6_K")
        for path in (subject.path, narrow):
            with lab.open(replace(subject, path=path)) as model:
                for size in (1, 2, 9, 72):
                    with Context(model, settings) as context:
                        batches = [context.decode({0: range(start, start + size)})[0] for start in range(0, 72, size)]
                    found.add(b"".join(batch.tobytes() for batch in batches))
    return len(found)


def graphs_built(lab: Lab, subject: Subject) -> int:
    """Count the graphs that 200 speculative rounds of 1 to 8 tokens build."""
    chance = random.Random(0)
    with Context(lab.model(subject), Settings(sequences=1, length=1024, window=7, replay=True)) as context:
        context.decode({0: range(9)})
        before = context.graphs_reused
        for _ in range(200):
            context.decode({0: range(width := chance.randint(1, 8))})
            if context.window:
                context.truncate(0, length=context.length(0) - chance.randrange(width))
        return 200 - (context.graphs_reused - before)


COUNTS: dict[str, Callable[[Lab, Subject], int | None]] = {
    "state-copies": state_copies,
    "replay-copies": replay_copies,
    "batch-variants": batch_variants,
    "graphs-built": graphs_built,
}
"""The counts that a patch can name in its `Lowers:` trailer."""

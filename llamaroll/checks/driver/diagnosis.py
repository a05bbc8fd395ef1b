"""Finds out quickly how one user's model can roll back, and whether that is exact."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from llamaroll._errors import LlamarollError
from llamaroll.build.placement import CPU
from llamaroll.build.result import Build
from llamaroll.build.workshop import Progress
from llamaroll.checks.driver import suite
from llamaroll.checks.scenario import parse
from llamaroll.checks.scenario.format import DIRTY
from llamaroll.harness import tested
from llamaroll.harness.lab import Lab, Subject
from llamaroll.harness.pool import CrashError, Worker
from llamaroll.models import tiny
from llamaroll.models.architectures import KEYS
from llamaroll.native.context import Context, Settings
from llamaroll.native.devices import OffloadError
from llamaroll.native.library import NativeError
from llamaroll.native.model import Model

WINDOW = 7
"""The length of the n-gram drafts that are advised. For each of its tokens, every slot needs a row of logits and a part
of its window. Longer drafts gain little on a CPU, and exceed the limits of `bench --against-stock`.
"""
CORE = (
    "rewind-depths",
    "fork-pending",
    "moved-cell",
    "restore-partial",
    "fork-then-save",
    "replay-reach",
    "replay-fork",
)
"""These scenarios cover what a server does: rejected drafts, forks, several slots, checkpoints and saves."""
_USUAL = Settings(window=0, sequences=1, flash=True, flash_kernel="AUTO")
_HEADS = "llama_model_n_layer_nextn"


@dataclass(frozen=True)
class Mode:
    """A way of rolling back that a model is granted."""

    name: str
    window: int
    size: int | None
    """The bytes of recurrent memory for one sequence, or None if the library cannot tell."""


@dataclass(frozen=True)
class Drafting:
    """What a server's context would promise about drafts."""

    modes: list[Mode]
    offloaded: bool
    has_head: bool
    same_bits: bool
    same_bits_cause: str | None
    same_bits_on_request: bool
    same_draft_bits: bool


@contextmanager
def _naming(model: tested.TestedModel) -> Iterator[None]:
    try:
        yield
    except (CrashError, NativeError) as error:
        cause = f"llama.cpp crashed ({error.detail})" if isinstance(error, CrashError) else error
        raise LlamarollError(f"{model.file}: {cause}. Check that the file is whole, and for this llama.cpp.") from None


def modes(worker: Worker, model: tested.TestedModel) -> list[Mode]:
    """Returns the model's modes, with the best first. No weights are read."""
    with _naming(model):
        return worker.call(_granted_modes, model.subjects[0])


def drafting(
    worker: Worker, model: tested.TestedModel, *, same_bits: bool | None, cache_types: set[str], flash: bool
) -> Drafting:
    """Makes a context as llama-server would, which is on the CPU if it finds no GPU. No weights are read."""
    # Q8_0 stands for Q4_0 too, and F32 for the other types.
    is_fast = cache_types <= {"f16", "q8_0", "q4_0"}
    settings = replace(_USUAL, same_bits=same_bits, flash=is_fast, flash_kernel="AUTO" if flash else "DISABLED")
    with _naming(model):
        quantized = is_fast and flash and cache_types != {"f16"}
        return worker.call(_drafting, model.subjects[0], replace(settings, quantized=quantized))


def _granted_modes(lab: Lab, subject: Subject) -> list[Mode]:
    with lab.open(subject, header_only=True) as model:
        return _modes_of(model)


def _modes_of(model: Model) -> list[Mode]:
    found = []
    for name, window in (("replay", WINDOW), ("snapshots", WINDOW), ("checkpoints", 0)):
        with Context(model, replace(_USUAL, window=window, replay=name == "replay")) as context:
            if not (model.generates and context.has_memory):
                raise LlamarollError(f"{model.path} does not generate text token by token. Pass a causal model.")
            if not model.recurrent:
                return [Mode("attention", 0, None)]
            if not window or (context.window and context.replay == (name == "replay")):
                found.append(Mode(name, context.window, context.recurrent_bytes or None))
    return found


def _drafting(lab: Lab, subject: Subject, settings: Settings) -> Drafting:
    try:
        model = lab.open(subject, header_only=True)
    except OffloadError:
        model = lab.open(replace(subject, placement=CPU), header_only=True)
    with model, Context(model, settings) as context:

        def grants(function: str) -> bool:
            return lab.library.has(function) and bool(getattr(lab.library.c, function)(context.pointer, True))

        return Drafting(
            _modes_of(model),
            offloaded=bool(model.devices),
            has_head=lab.library.has(_HEADS) and bool(getattr(lab.library.c, _HEADS)(model.pointer)),
            same_bits=context.same_bits,
            same_bits_cause=context.same_bits_cause,
            same_bits_on_request=grants("llama_set_same_bits"),
            same_draft_bits=replace(settings, same_bits=None) == _USUAL and grants("llama_set_same_draft_bits"),
        )


def check_core(build: Build, model: tested.TestedModel, granted: list[Mode], progress: Progress) -> suite.Results:
    """Runs each core scenario once, on a dirty cache. One set of settings needs only one calibration."""
    has_replay = any(mode.name == "replay" for mode in granted)
    scenarios = [
        each.fixed(replace(each.variants()[0], dirty=DIRTY))
        for each in parse.find(list(CORE))
        if has_replay or not each.settings.get("replay")
    ]
    progress(0, len(scenarios))
    return suite.check(build, [model], scenarios, progress)


def has_test_model(architecture: str, base: str | None) -> bool:
    return architecture in (tiny.known_to(base) or KEYS)


def check_test_model(build: Build, architecture: str, progress: Progress) -> suite.Results:
    """Runs the scenarios that need no replay mode on the tiny model of an architecture."""
    scenarios = [each for each in parse.built_in().values() if not each.settings.get("replay")]
    return suite.check(build, tested.models(build, [architecture]), scenarios, progress)

"""Finds out quickly how one user's model can roll back, and whether that is exact."""

from dataclasses import dataclass, replace

from llamaroll._errors import LlamarollError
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
from llamaroll.native.library import NativeError

REPLAY_WINDOW = 64
"""The window that llama-server gives ngram-mod in replay mode."""
SNAPSHOT_WINDOW = 16
"""Snapshot mode takes a whole state for each token of its window, so it gets a smaller one."""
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


@dataclass(frozen=True)
class Mode:
    """A way of rolling back that a model is granted."""

    name: str
    window: int
    size: int | None
    """The bytes of recurrent memory for one sequence, or None if the library cannot tell."""
    exact_head: bool = False
    """Whether the model has an MTP head, and is on a GPU where that head's drafts change no bit."""


def modes(worker: Worker, model: tested.TestedModel) -> list[Mode]:
    """Returns the model's modes, with the best first. No weights are read."""
    try:
        return worker.call(_granted_modes, model.subjects[0])
    except (CrashError, NativeError) as error:
        cause = f"llama.cpp crashed ({error.detail})" if isinstance(error, CrashError) else error
        raise LlamarollError(f"{model.file}: {cause}. Check that the file is whole, and for this llama.cpp.") from None


def _granted_modes(lab: Lab, subject: Subject) -> list[Mode]:
    with lab.open(subject, header_only=True) as model:
        found = []
        for name, window in (("replay", REPLAY_WINDOW), ("snapshots", SNAPSHOT_WINDOW), ("checkpoints", 0)):
            settings = Settings(window=window, replay=name == "replay", sequences=1, flash=True, flash_kernel="AUTO")
            with Context(model, settings) as context:
                if not (model.generates and context.has_memory):
                    raise LlamarollError(f"{subject.path} does not generate text token by token. Pass a causal model.")
                exact_head = _has_exact_head(context)
                if not model.recurrent:
                    return [Mode("attention", 0, None, exact_head)]
                if not window or (context.window and context.replay == (name == "replay")):
                    found.append(Mode(name, context.window, context.recurrent_bytes or None, exact_head))
        return found


def _has_exact_head(context: Context) -> bool:
    library = context.model.library
    return bool(
        library.has("llama_set_same_draft_bits")
        and library.c.llama_model_n_layer_nextn(context.model.pointer)
        and library.c.llama_set_same_draft_bits(context.pointer, True)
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

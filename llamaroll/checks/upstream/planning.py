"""Chooses a test for a fix: the first steps of its scenario that stock answers differently from the whole series."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from llamaroll.checks.driver.lab import Subject
from llamaroll.checks.driver.pool import CrashError, Worker
from llamaroll.checks.scenario import parse, steps
from llamaroll.checks.scenario.format import Scenario
from llamaroll.checks.scenario.steps import Step
from llamaroll.checks.upstream import fixes
from llamaroll.checks.upstream.fixes import Fix
from llamaroll.checks.upstream.rehearsal import Rehearsal, UnwritableError, rehearse, require_writable
from llamaroll.models import tiny
from llamaroll.native.context import Settings
from llamaroll.native.library import NativeError

MODELS = {
    "llama": "dense",
    "lfm3": "dense",
    "qwen35": "dense",
    "mamba2": "dense",
    "gemma3": "dense",
    "plamo2": "dense",
    "kimi-linear": "moe",
    "minimax-01": "moe",
    "qwen4exp": "moe",
    "deepseek4": "moe",
}
"""The architectures that a test may use, in the order of preference, and the kind of model that upstream generates.

The weights of those models are so small that most of them hide a wrong recurrent state. It moves the logits of
upstream's Qwen3.5 by an NMSE of about 1e-12, and those of its LFM3 by about 1e-2.
"""
_HIDDEN = ("plamo2-token-order", "swa-dry-run", "swa-keep-window")
"""The fixes whose scenarios stay below the harness's threshold on upstream's models."""
THRESHOLD = 1e-5
"""The harness's NMSE_THRESHOLD."""
_MARGIN = 100
NARROWED = Path(__file__).with_name("scenarios")
"""A scenario here is named after a fix, and is used whole, in place of those that prove the fix."""


@dataclass(frozen=True)
class Plan:
    architecture: str
    settings: Settings
    wanted: Rehearsal
    """What the whole series answers."""

    @property
    def script(self) -> tuple[Step, ...]:
        return tuple(answer.step for answer in self.wanted.answers)

    @property
    def compares_logits(self) -> bool:
        """Whether rounding leaves room for the harness's threshold. It does not with a quantized cache."""
        return not self.settings.quantized


def sequences_of(script: tuple[Step, ...]) -> list[int]:
    """Returns the sequences that the steps name, with the most recently named first."""
    named: list[int] = []
    for step in script:
        if isinstance(step, steps.Decode):
            named += [seq for chunk in step.chunks for seq in chunk.seqs]
        else:
            named += [getattr(step, field) for field in ("seq", "source", "destination") if hasattr(step, field)]
    return [seq for seq in dict.fromkeys(reversed(named)) if seq != steps.ALL]


def drift(worker: Worker, subject: Subject, candidate: Plan) -> float:
    """Returns the NMSE that a library gets in a test, or infinity if it fails an earlier check or crashes."""
    wanted = candidate.wanted
    try:
        got = worker.call(rehearse, subject, candidate.settings, candidate.script, wanted.witness)
    except (CrashError, NativeError, UnwritableError):
        return math.inf
    accepted = [[answer.accepted for answer in each.answers] for each in (got, wanted)]
    if accepted[0] != accepted[1] or got.answers[-1].lengths != wanted.answers[-1].lengths:
        return math.inf
    return got.drift if candidate.compares_logits else 0


def plan(fix: Fix, base: str, *, stock: Worker, patched: Worker) -> Plan:
    """Rehearses on the project's own test models. Raises UnwritableError if the fix can have no test."""

    def clearest(architecture: str, settings: Settings, script: tuple[Step, ...]) -> Plan | None:
        subject = Subject(tiny.candidates(architecture, base)[0])
        best, farthest = None, _MARGIN * THRESHOLD
        for witness in sequences_of(script):
            candidate = Plan(architecture, settings, patched.call(rehearse, subject, settings, script, witness))
            passes = candidate.wanted.drift < THRESHOLD or not candidate.compares_logits
            if passes and (far := drift(stock, subject, candidate)) > farthest:
                best, farthest = candidate, far
        return best

    obstacle = UnwritableError("no step of its scenario fails on stock, on an architecture that upstream generates")
    for scenario, whole in _scenarios(fix):
        for architecture in _architectures(fix, scenario):
            try:
                for script in _scripts(scenario, whole=whole):
                    for settings in _settings(scenario, script):
                        if found := clearest(architecture, settings, script):
                            return found
            except UnwritableError as error:
                obstacle = error
    raise obstacle


def _scenarios(fix: Fix) -> list[tuple[Scenario, bool]]:
    """Returns the scenarios to try, and whether each must be used whole."""
    if (narrowed := NARROWED / f"{fix.name}.txt").exists():
        return [(parse.load(narrowed), True)]
    if fix.name in _HIDDEN:
        raise UnwritableError("the models that upstream generates hide its bug")
    if enabled := fix.patch.trailer("Enables"):
        raise UnwritableError(f"it only prepares for {enabled[0]}")
    suite = parse.built_in()
    if not (found := [(suite[name], False) for name in fix.patch.trailer("Proved-By") if name in suite]):
        raise UnwritableError("it is proved on llama-server, which this harness does not run")
    return found


def _architectures(fix: Fix, scenario: Scenario) -> list[str]:
    """A fix to the files of some architectures is tested on one of those, since the others may fail for other bugs."""
    stems = {"deepseek4" if "dsv4" in path else Path(path).stem for path in fixes.files(fix.patch)}
    named = stems if stems <= MODELS.keys() else tiny.named(fix.patch.trailer("Proved-On")) or MODELS
    if not (found := [name for name in MODELS if name in named and scenario.applies_to(name)]):
        raise UnwritableError("upstream generates no model that has the bug")
    return found


def _scripts(scenario: Scenario, *, whole: bool) -> Iterator[tuple[Step, ...]]:
    calls = tuple(step for step in scenario.steps if not isinstance(step, steps.Same))
    for count, step in enumerate(calls, 1):
        require_writable(step)
        if count == len(calls) or not whole:
            yield calls[:count]


def _settings(scenario: Scenario, script: tuple[Step, ...]) -> list[Settings]:
    """Returns the settings to try, plainest first.

    The harness has no replay mode, and no option for a sliding-window cache of full length.
    """
    windows = [0] * (not any(isinstance(step, steps.Rewind) for step in script)) + [Settings().window]
    every = (
        replace(Settings(window=window, unified=unified), **scenario.settings)
        for window in windows
        for unified in (False, True)
    )
    return list(dict.fromkeys(replace(each, replay=False, swa_full=False, dirty=None) for each in every))

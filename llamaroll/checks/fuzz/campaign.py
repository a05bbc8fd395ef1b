"""Run random walks until time or steps run out, and shrink what fails."""

import functools
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from llamaroll import _files
from llamaroll._cpus import cores
from llamaroll._errors import LlamarollError
from llamaroll.build.result import Build
from llamaroll.checks.driver import jobs, suite
from llamaroll.checks.fuzz.shrink import shrink
from llamaroll.checks.fuzz.walk import damage_walk, walk
from llamaroll.checks.oracle.verdict import Outcome, Verdict
from llamaroll.checks.scenario.format import Scenario
from llamaroll.checks.scenario.steps import Chunk, Decode, Step
from llamaroll.harness import lab, pool, tested
from llamaroll.harness.pool import Worker
from llamaroll.harness.tested import TestedModel
from llamaroll.models.architectures import KEYS
from llamaroll.native.context import Settings

_FIRST_TOKEN = (Decode((Chunk(0, 1),)),)
_WALKS_PER_TURN = 8
"""A worker runs this many walks on a model before the next. Loading and calibrating one costs as much as a walk."""


@dataclass(frozen=True)
class Finding:
    model: TestedModel
    scenario: Scenario
    outcome: Outcome


@dataclass
class Campaign:
    seed: int
    seconds: float = 0.0
    reached: Counter[str] = field(default_factory=Counter)
    steps_by_model: Counter[str] = field(default_factory=Counter)
    findings: list[Finding] = field(default_factory=list)
    not_checked: dict[str, str] = field(default_factory=dict)


def fuzz(
    build: Build,
    chosen: Sequence[TestedModel],
    *,
    seed: int,
    seconds: float | None,
    steps: int | None,
    most_findings: int,
    replay: bool | None = None,
    windows: Sequence[int] = (),
    damaged: int | None = None,
    on_finding: Callable[[Finding], None] = lambda finding: None,
    progress: Callable[[float], None] = lambda share: None,
) -> Campaign:
    """Walk N of a seed on a model is always the same. Only how many are run depends on the machine.

    `replay` limits the walks to one mode, on the models that have both. `windows` limits them to those windows. With
    `damaged`, the walks restore damaged states, and stop after that many.
    """
    campaign = Campaign(seed)
    started, lock, turns = time.monotonic(), threading.Lock(), iter(range(1 << 62))
    usable_modes: dict[str, tuple[bool, ...]] = {}
    wanted_modes = (False, True, True) if replay is None else (replay,)

    def share() -> float:
        by_time = (time.monotonic() - started) / seconds if seconds else 0
        by_damage = campaign.reached["damaged states"] / damaged if damaged else 0
        return max(by_time, by_damage, campaign.reached["steps"] / steps if steps else 0)

    def over() -> bool:
        left = any(model.name not in campaign.not_checked and usable_modes.get(model.name) != () for model in chosen)
        return share() >= 1 or len(campaign.findings) >= most_findings or not left

    def record(model: TestedModel, script: tuple[Step, ...], outcome: Outcome, origin: str) -> None:
        about = f"{outcome.verdict} on {build.title}: {outcome.detail} ({origin})"
        name = f"{'model' if model.file else model.name}-{_files.digest(list(map(str, script)))[:8]}"
        only = () if model.file else (model.architecture,)
        found = Scenario(name, script, about=about, only=only).fixed(outcome.settings)
        with lock:
            if name not in [finding.scenario.name for finding in campaign.findings]:
                campaign.findings.append(Finding(model, found, outcome))
                on_finding(campaign.findings[-1])

    def works(worker: Worker, model: TestedModel, subject: lab.Subject, *, replay: bool) -> bool:
        """Whether a context of this mode can be made and decodes a token. If not, that is a finding."""
        outcome = jobs.run_in(worker, subject, _FIRST_TOKEN, Settings(sequences=1, replay=replay))
        if outcome.verdict.failed:
            record(model, _FIRST_TOKEN, outcome, "before any walk")
        return not outcome.verdict.failed

    def modes_of(worker: Worker, model: TestedModel, subject: lab.Subject) -> tuple[bool, ...]:
        """The values of `replay` that the model's walks choose from. There are none if no context works."""
        if model.name not in usable_modes:
            working = {mode for mode in sorted(set(wanted_modes)) if works(worker, model, subject, replay=mode)}
            if True in working and not worker.call(jobs.has_replay, subject):
                usable_modes[model.name] = (False,)
            else:
                usable_modes[model.name] = tuple(mode for mode in wanted_modes if mode in working)
        return usable_modes[model.name]

    def work(worker: Worker, _: int) -> None:
        while not over():
            lap, which = divmod(next(turns), len(chosen))
            model = chosen[which]
            if model.name in campaign.not_checked:
                continue
            if isinstance(subject := model.open(worker), str):
                campaign.not_checked[model.name] = subject
                continue
            long_range = "attention.sliding_window" in KEYS.get(model.architecture, {})
            mrope = "rope.dimension_sections" in KEYS.get(model.architecture, {})
            make = damage_walk if damaged else functools.partial(walk, mrope=mrope)
            if not (modes := modes_of(worker, model, subject)):
                continue
            for number in range(lap * _WALKS_PER_TURN, (lap + 1) * _WALKS_PER_TURN):
                if over():
                    break
                settings, script = make(
                    f"{seed} {model.architecture} {number}", long_range=long_range, modes=modes, windows=windows
                )
                outcome = jobs.run_in(worker, subject, script, settings)
                with lock:
                    campaign.reached += outcome.reached + Counter(walks=1)
                    if outcome.verdict is Verdict.INCONCLUSIVE:
                        campaign.reached["walks with a cache too noisy to show a planted fault"] += 1
                    campaign.steps_by_model[model.name] += outcome.reached["steps"]
                progress(min(1.0, share()))
                if outcome.verdict is Verdict.INCONCLUSIVE and not (settings.flash or settings.quantized):
                    raise LlamarollError(f"{model.name} cannot show a fault: {outcome.detail}. Use a less noisy model.")
                if outcome.verdict.failed:
                    script, outcome = shrink(script, outcome, functools.partial(jobs.run_in, worker, subject))
                    record(model, script, outcome, f"seed {seed}, walk {number}")
                    break

    workers, patience = tested.limits(chosen)
    list(pool.spread(build, work, range(workers or cores()), patience=patience))
    suite.require_recurrent(chosen, [model for model in chosen if model.name not in campaign.not_checked])
    campaign.seconds = time.monotonic() - started
    return campaign

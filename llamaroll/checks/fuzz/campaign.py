"""Run random walks until time or steps run out, and shrink what fails."""

import functools
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from llamaroll import _files
from llamaroll._errors import LlamarollError
from llamaroll.build.result import Build
from llamaroll.build.workshop import cores
from llamaroll.checks.driver import lab, pool, suite
from llamaroll.checks.driver.pool import Worker
from llamaroll.checks.driver.suite import Model
from llamaroll.checks.fuzz.shrink import shrink
from llamaroll.checks.fuzz.walk import walk
from llamaroll.checks.oracle.verdict import Outcome, Verdict
from llamaroll.checks.scenario.format import Scenario
from llamaroll.models.architectures import KEYS

_WALKS_PER_TURN = 8
"""A worker runs this many walks on a model before the next. Loading and calibrating one costs as much as a walk."""


@dataclass(frozen=True)
class Finding:
    model: Model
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
    chosen: Sequence[Model],
    *,
    seed: int,
    seconds: float | None,
    steps: int | None,
    most_findings: int,
    replay: bool | None = None,
    on_finding: Callable[[Finding], None] = lambda finding: None,
    progress: Callable[[float], None] = lambda share: None,
) -> Campaign:
    """Walk N of a seed on a model is always the same. Only how many are run depends on the machine.

    `replay` limits the walks to one mode, on the models that have both.
    """
    campaign = Campaign(seed)
    started, lock, turns = time.monotonic(), threading.Lock(), iter(range(1 << 62))
    has_replay: dict[lab.Subject, bool] = {}
    wanted_modes = (False, True, True) if replay is None else (replay,)

    def share() -> float:
        by_time = (time.monotonic() - started) / seconds if seconds else 0
        return max(by_time, campaign.reached["steps"] / steps if steps else 0)

    def over() -> bool:
        return share() >= 1 or len(campaign.findings) >= most_findings or len(campaign.not_checked) == len(chosen)

    def modes_of(worker: Worker, subject: lab.Subject) -> tuple[bool, ...]:
        if subject not in has_replay:
            has_replay[subject] = worker.call(lab.has_replay, subject)
        return wanted_modes if has_replay[subject] else (False,)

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
            modes = modes_of(worker, subject)
            for number in range(lap * _WALKS_PER_TURN, (lap + 1) * _WALKS_PER_TURN):
                if over():
                    break
                settings, script = walk(f"{seed} {model.architecture} {number}", long_range=long_range, modes=modes)
                outcome = worker.run(subject, script, settings)
                with lock:
                    campaign.reached += outcome.reached + Counter(walks=1)
                    campaign.steps_by_model[model.name] += outcome.reached["steps"]
                progress(min(1.0, share()))
                if outcome.verdict is Verdict.INCONCLUSIVE:
                    raise LlamarollError(f"{model.name} cannot show a fault: {outcome.detail}. Use a less noisy model.")
                if outcome.verdict.failed:
                    script, outcome = shrink(script, outcome, functools.partial(worker.run, subject))
                    about = f"{outcome.verdict} on {build.title}: {outcome.detail} (seed {seed}, walk {number})"
                    name = f"{'model' if model.file else model.name}-{_files.digest(list(map(str, script)))[:8]}"
                    only = () if model.file else (model.architecture,)
                    found = Scenario(name, script, about=about, only=only).fixed(outcome.settings)
                    with lock:
                        if name not in [finding.scenario.name for finding in campaign.findings]:
                            campaign.findings.append(Finding(model, found, outcome))
                            on_finding(campaign.findings[-1])
                    break

    jobs, patience = suite.limits(chosen)
    list(pool.spread(build, work, range(jobs or cores()), patience=patience))
    suite.require_recurrent(chosen, [model for model in chosen if model.name not in campaign.not_checked])
    campaign.seconds = time.monotonic() - started
    return campaign

"""Runs episodes until enough requests have been sent, or enough failures found."""

import random
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field

from llamaroll.build.result import Build
from llamaroll.checks.server.fuzz import draw
from llamaroll.checks.server.fuzz.episode import Episode
from llamaroll.checks.server.fuzz.oracle import Failure
from llamaroll.checks.server.fuzz.shrink import shrink
from llamaroll.checks.server.fuzz.stage import Stage
from llamaroll.checks.server.fuzz.walk import Walk

ARCHITECTURES = ("qwen35", "mamba2", "lfm2", "lfm3", "rwkv7", "nemotron_h", "llama")
"""A delta-net hybrid, Mamba-2, convolutions, a sliding-window hybrid, one without rollback, a Mamba-2 hybrid, and plain
attention."""
_REQUESTS_PER_EPISODE = 80


@dataclass(frozen=True)
class Finding:
    number: int
    """The episode's place in the run."""
    failure: Failure
    episode: Episode


@dataclass
class Campaign:
    reached: Counter[str] = field(default_factory=Counter)
    requests_by_model: Counter[str] = field(default_factory=Counter)
    noise: float = 0.0
    """The largest difference in log-probability among the answers that passed."""
    findings: list[Finding] = field(default_factory=list)
    seconds: float = 0.0

    def add(self, other: "Campaign") -> None:
        self.reached.update(other.reached)
        self.requests_by_model.update(other.requests_by_model)
        self.noise = max(self.noise, other.noise)
        self.findings += other.findings


def fuzz(
    build: Build,
    *,
    seed: int,
    requests: int,
    architectures: Sequence[str] = ARCHITECTURES,
    use: Collection[str] = (),
    avoid: Collection[str] = (),
    most_findings: int = 5,
    shrinks: bool = True,
    jobs: int = 1,
    on_finding: Callable[[Finding], None] = lambda finding: None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Campaign:
    """`build` needs its tools. `jobs` episodes run at once, which changes only their timing."""
    campaign, started = Campaign(), time.monotonic()
    chances = draw.FEATURES | dict.fromkeys(use, 1.0) | dict.fromkeys(avoid, 0.0)
    with closing(Stage(build)) as stage, ThreadPoolExecutor(jobs) as pool:
        waiting: deque[Future[Campaign]] = deque(
            pool.submit(_explore, stage, seed, number, architectures[number % len(architectures)], chances)
            for number in range(-(-requests // _REQUESTS_PER_EPISODE))
        )
        try:
            while waiting and len(campaign.findings) < most_findings:
                part = waiting.popleft().result()
                part.findings = [_shrunk(stage, each) if shrinks else each for each in part.findings]
                campaign.add(part)
                for finding in part.findings:
                    on_finding(finding)
                progress(min(campaign.reached["requests"], requests), requests)
        finally:
            pool.shutdown(cancel_futures=True)
    campaign.seconds = time.monotonic() - started
    return campaign


def again(build: Build, episode: Episode) -> Failure | None:
    """Runs a saved episode on a new server."""
    with closing(Stage(build)) as stage:
        return _replay(stage, episode)


def _explore(stage: Stage, seed: int, number: int, architecture: str, chances: Mapping[str, float]) -> Campaign:
    generator, result = random.Random(f"{seed} {number}"), Campaign()
    features = draw.features(generator, architecture, chances)
    if "context-shift" in features and not stage.can_shift(architecture):
        features.remove("context-shift")
    episode = Episode(draw.settings(generator, architecture, features, stage.offered), [])
    clients = Walk(generator, episode.settings, features, stage.offered)
    try:
        with stage.session(episode.settings) as session:
            result.reached = session.reached
            while session.reached["requests"] < _REQUESTS_PER_EPISODE:
                episode.waves.append(wave := clients.wave())
                clients.heard(wave, session.play(wave))
                result.noise = session.noise
            session.finish()
    except Failure as failure:
        result.findings.append(Finding(number, failure, episode))
    result.reached["episodes"] += 1
    result.requests_by_model[architecture] = result.reached["requests"]
    return result


def _replay(stage: Stage, episode: Episode) -> Failure | None:
    try:
        with stage.session(episode.settings) as session:
            for wave in episode.waves:
                session.play(wave)
            session.finish()
    except Failure as failure:
        return failure
    return None


def _shrunk(stage: Stage, finding: Finding) -> Finding:
    failure = finding.failure

    def fails(episode: Episode) -> bool:
        nonlocal failure
        found = _replay(stage, episode)
        # Leaving out a save makes its restore an error too, but another one.
        if found and found.kind == failure.kind and (found.kind != "error" or found.detail[:8] == failure.detail[:8]):
            failure = found
            return True
        return False

    episode = finding.episode if failure.kind == "hang" else shrink(finding.episode, fails)
    return Finding(finding.number, failure, episode)

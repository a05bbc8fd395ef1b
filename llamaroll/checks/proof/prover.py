"""Tie each patch to a check that fails without it, and each planted fault to a check that catches it."""

import functools
import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from llamaroll import _files, _places
from llamaroll._errors import LlamarollError, unknown
from llamaroll.build.options import TOOLS, Options
from llamaroll.build.result import Build
from llamaroll.checks.driver import lab, pool, suite
from llamaroll.checks.driver.pool import Worker
from llamaroll.checks.driver.suite import Model
from llamaroll.checks.oracle.verdict import Verdict
from llamaroll.checks.scenario import parse
from llamaroll.checks.server import catalogue
from llamaroll.models import tiny
from llamaroll.models.architectures import KEYS
from llamaroll.source import recipe, series
from llamaroll.source.patch import Patch
from llamaroll.source.recipe import Recipe

log = logging.getLogger(__name__)

Table = dict[str, dict[str, str]]
"""Verdicts by architecture and scenario."""
_WITHOUT = (Verdict.NO_REPLAY, Verdict.NO_ROLLBACK)


@dataclass(frozen=True)
class Proof:
    name: str
    holds: bool
    reason: str
    architectures: dict[str, str] = field(default_factory=dict)
    """For each one checked: the worst that the change makes of it, `exact` if it makes no difference."""
    checks: list[str] = field(default_factory=list)
    dependants: list[str] = field(default_factory=list)
    """The patches that were left out with it."""


@functools.cache
def _code() -> str:
    """Changes with any code or model that could change a verdict."""
    files = [path for part in ("checks", "native") for path in sorted((_places.PACKAGE / part).rglob("*.*"))]
    files = [path for path in files if path.suffix != ".pyc"]
    return _files.digest([tiny.fingerprint(), *map(_files.sha256, files)])


def _folder() -> Path:
    return _places.cache() / "proofs"


def _are_of_tools(checks: list[str]) -> bool:
    return bool(checks) and all(name in catalogue.CHECKS for name in checks)


class Prover:
    def __init__(self, full: Recipe, build: Callable[[Recipe, Options], Build], options: Options) -> None:
        self._full, self._build, self._options = replace(full, skipped=()), build, options
        self._how = [options.machine(), options.all_defines()]
        self._patches = {patch.name: patch for patch in full.patches}

    def _cached(
        self, source: Recipe, question: object, answer: Callable[[Build], Any], programs: tuple[str, ...] = ()
    ) -> Any:
        key = _files.digest([source.tree(quiet=True).id, self._how, _code(), question])
        path = _folder() / f"{key}.json"
        if not path.exists():
            _files.write(path, json.dumps(answer(self._build(source, replace(self._options, programs=programs)))))
        return json.loads(path.read_text())

    def _architectures(self, patch: Patch) -> list[str]:
        known = tiny.known_to(self._full.base.version) or KEYS
        return [name for name in tiny.named(patch.trailer("Proved-On")) or known if name in known]

    def _models(self, build: Build, architectures: list[str]) -> list[Model]:
        return [model for model in suite.models(build) if model.name in architectures]

    def _verdicts(self, source: Recipe, patch: Patch, scenarios: list[str]) -> Table:
        if _are_of_tools(scenarios):
            verdicts = self._cached(
                source, scenarios, lambda build: {name: catalogue.verdict(build, name) for name in scenarios}, TOOLS
            )
            return {"llama-server": verdicts}
        architectures = self._architectures(patch)
        if not architectures or not scenarios:
            return {}
        # Otherwise the replay patches, left out as dependants, could seem to prove any patch that they touch.
        scripts = [each.in_mode(replay=False) for each in parse.find(scenarios)]

        def check(build: Build) -> Table:
            rows = suite.check(build, self._models(build, architectures), scripts).rows
            return {
                row.model.name: {name: cell.verdict for name, cell in row.cells.items()} for row in rows if row.cells
            }

        table: Table = self._cached(source, [architectures, scenarios, list(map(str, scripts))], check)
        return table

    def _compare(self, patch: Patch, scenarios: list[str], broken: Recipe) -> tuple[dict[str, str], str | None]:
        """What `broken` makes of each architecture, and what is amiss with the whole series, if anything."""
        good = self._verdicts(self._full, patch, scenarios)
        for architecture, cells in good.items():
            for scenario, verdict in cells.items():
                if verdict != Verdict.EXACT and (verdict not in _WITHOUT or patch.trailer("Proved-On")):
                    return {}, f"{scenario} is {verdict} on {architecture} with the whole series"
        bad = self._verdicts(broken, patch, scenarios)
        worst: dict[str, str] = {}
        for architecture, cells in good.items():
            changed = [Verdict(verdict) for name, verdict in bad[architecture].items() if verdict != cells[name]]
            worst[architecture] = max(changed, key=lambda verdict: verdict.rank, default=Verdict.EXACT)
        return worst, None

    def patch(self, name: str) -> Proof:
        patch = self._patches[name]
        log.info("Proving %s", name)
        without = self._full.without([name])
        dependants = [entry.name for entry in self._full.patches if entry not in without.patches and entry is not patch]
        if enabled := patch.trailer("Enables"):
            proof = self._through(name, enabled[0], dependants)
        elif counts := patch.trailer("Lowers"):
            proof = self._by_count(patch, counts[0], without)
        elif scenarios := patch.trailer("Proved-By"):
            worst, amiss = self._compare(patch, scenarios, without)
            shown = [arch for arch, verdict in worst.items() if verdict not in (Verdict.EXACT, Verdict.INCONCLUSIVE)]
            holds = bool(shown) and (len(shown) == len(worst) or not patch.trailer("Proved-On"))
            reason = amiss or f"its checks fail on {len(shown)} of {len(worst)} architectures without it"
            proof = Proof(name, holds, reason, worst, scenarios)
        else:
            proof = Proof(name, False, "it has no Proved-By, Enables or Lowers trailer")
        return replace(proof, dependants=dependants)

    def _through(self, name: str, enabled: str, dependants: list[str]) -> Proof:
        if enabled not in dependants:
            return Proof(name, False, f"{enabled} does not depend on it")
        proof = self.patch(enabled)
        return replace(proof, name=name, reason=f"it enables {enabled}: {proof.reason}")

    def _by_count(self, patch: Patch, count: str, without: Recipe) -> Proof:
        if count not in lab.COUNTS:
            raise unknown(f"count in {patch.name}.patch,", count, lab.COUNTS)
        architectures = self._architectures(patch)

        def one(worker: Worker, model: Model) -> tuple[str, int]:
            subject = model.open(worker)
            return model.name, 0 if isinstance(subject, str) else worker.call(lab.COUNTS[count], subject)

        def measure(build: Build) -> dict[str, int]:
            return dict(pool.spread(build, one, self._models(build, architectures)))

        after, before = (self._cached(source, [architectures, count], measure) for source in (self._full, without))
        changes = {
            name: "more" if before[name] > n else "fewer" if before[name] < n else "exact" for name, n in after.items()
        }
        holds = "more" in changes.values() and "fewer" not in changes.values()
        reason = f"{count}: {sum(before.values())} without it, {sum(after.values())} with it"
        return Proof(patch.name, holds, reason, changes, [count])

    def fault(self, fault: Patch) -> Proof:
        log.info("Planting %s", fault.name)
        if not (scenarios := fault.trailer("Caught-By")):
            return Proof(fault.name, False, "it has no Caught-By trailer")
        worst, amiss = self._compare(fault, scenarios, self._full.plus([fault]))
        caught = [architecture for architecture, verdict in worst.items() if Verdict(verdict).failed]
        reason = amiss or f"its checks fail on {len(caught)} of {len(worst)} architectures with it"
        return Proof(fault.name, bool(caught), reason, worst, scenarios)

    def is_upstream(self, patch: Patch) -> bool:
        """Whether the patch's own scenarios pass on the stock base."""
        if _are_of_tools(patch.trailer("Proved-By")):
            return False  # unknown: building the stock tools takes too long for a listing
        table = self._verdicts(replace(self._full, patches=()), patch, patch.trailer("Proved-By"))
        verdicts = {verdict for cells in table.values() for verdict in cells.values()}
        allowed = {Verdict.EXACT} if patch.trailer("Proved-On") else {Verdict.EXACT, Verdict.NO_ROLLBACK}
        return Verdict.EXACT in verdicts and verdicts <= allowed


def prove(
    names: Sequence[str], base: str | None, build: Callable[[Recipe, Options], Build], options: Options
) -> tuple[list[Proof], list[Proof]]:
    """The proofs of the named patches and faults, or of all that are for the base."""
    full, loaded = recipe.of_series(base), series.load()
    patches, faults = [patch.name for patch in full.patches], loaded.faults(full.base.version)
    known = patches + [fault.name for fault in faults]
    for name in names:
        if name not in known and name in loaded.patches:
            raise LlamarollError(f"{name} is not for base {full.base.version}. Choose another --base.")
        if name not in known:
            raise unknown("patch", name, known)
    prover = Prover(full, build, options)
    return (
        [prover.patch(name) for name in patches if name in (names or known)],
        [prover.fault(fault) for fault in faults if fault.name in (names or known)],
    )

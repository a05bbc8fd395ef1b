"""Shows that each patch has a check that fails without it, and that each planted fault has one that catches it."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from llamaroll._errors import LlamarollError, unknown
from llamaroll.build.options import BACKENDS, CHECKED_TOOLS, RPC_SERVER, Options
from llamaroll.build.placement import ALL_LAYERS, Placement
from llamaroll.build.result import Build
from llamaroll.checks.driver import jobs, suite
from llamaroll.checks.oracle.verdict import Verdict
from llamaroll.checks.proof import cache
from llamaroll.checks.scenario import parse
from llamaroll.checks.scenario.format import Scenario
from llamaroll.checks.server import catalogue, tools
from llamaroll.harness import pool, tested
from llamaroll.harness.pool import Worker
from llamaroll.harness.tested import TestedModel
from llamaroll.models import tiny
from llamaroll.models.architectures import KEYS
from llamaroll.source import recipe, series
from llamaroll.source.patch import Patch
from llamaroll.source.recipe import Recipe

log = logging.getLogger(__name__)

Table = dict[str, dict[str, str]]
"""Verdicts by architecture and scenario."""
_SHOWS_NOTHING = (Verdict.EXACT, Verdict.NOT_CHECKED, Verdict.INCONCLUSIVE)
_WITHOUT = (Verdict.NO_REPLAY, Verdict.NO_ROLLBACK)


@dataclass(frozen=True)
class Proof:
    name: str
    holds: bool
    reason: str
    architectures: dict[str, str] = field(default_factory=dict)
    """The worst verdict that the change causes on each architecture, or `exact` if it makes no difference there."""
    checks: list[str] = field(default_factory=list)
    dependants: list[str] = field(default_factory=list)
    """The patches that were left out with it."""
    borrowed_from: str | None = None
    """The patch whose proof stands in for this one's, by an `Enables:` trailer."""
    needs_backend: str | None = None
    """The backend that the proof needs, if this run had another. The patch is then neither proved nor at fault."""

    @property
    def failed(self) -> bool:
        return not self.holds and not self.needs_backend


def _by_kind(checks: list[str]) -> list[list[str]]:
    """Separates the scenarios from the checks of llama-server."""
    kinds = ([name for name in checks if (name in catalogue.CHECKS) == server] for server in (False, True))
    return [kind for kind in kinds if kind]


def _all_of(name: str, parts: list[Proof], trailers: str) -> Proof:
    """Joins the proofs by each kind of check that a patch or a fault names. All of them must hold."""
    reason = "; ".join(part.reason for part in parts) or f"it has no {trailers} trailer"
    verdicts = {key: value for part in parts for key, value in part.architectures.items()}
    holds = bool(parts) and all(part.holds for part in parts)
    return Proof(name, holds, reason, verdicts, [check for part in parts for check in part.checks])


def needs_server(patch: Patch, patches: Mapping[str, Patch]) -> bool:
    """Returns whether the proof of a patch or a fault, or the proof that it borrows, runs llama-server."""
    if (enabled := patch.trailer("Enables")) and enabled[0] in patches:
        return needs_server(patches[enabled[0]], {name: each for name, each in patches.items() if each is not patch})
    return not catalogue.CHECKS.keys().isdisjoint(patch.trailer("Proved-By") + patch.trailer("Caught-By"))


def backend_of(patch: Patch, patches: Mapping[str, Patch]) -> str | None:
    """Returns the only backend on which a patch or a fault, or the patch whose proof it borrows, can be proved."""
    if named := patch.trailer("Backend"):
        if named[0].lower() not in BACKENDS:
            raise unknown(f"backend in {patch.name}.patch,", named[0], BACKENDS)
        return named[0].lower()
    if (enabled := patch.trailer("Enables")) and enabled[0] in patches:
        return backend_of(patches[enabled[0]], {name: each for name, each in patches.items() if each is not patch})
    return None


class Prover:
    def __init__(self, full: Recipe, build: Callable[[Recipe, Options], Build], options: Options) -> None:
        self._full, self._build, self._options = full, build, options
        self._patches = {patch.name: patch for patch in full.patches}

    def _cached(
        self, source: Recipe, question: object, answer: Callable[[Build], Any], *, server: Sequence[str] = ()
    ) -> Any:
        options = self._options
        if server and options.backend != "cpu":
            raise LlamarollError("a proof on llama-server runs on the CPU. Leave out --backend.")
        if server:  # With these settings, the object files are those of the server that the tests use.
            options = replace(options, quick=True, programs=(*server, RPC_SERVER))
        return cache.answer(source, options, question, lambda: answer(self._build(source, options)))

    def _architectures(self, patch: Patch) -> list[str]:
        known = tiny.known_to(self._full.base.version) or KEYS
        return [name for name in tiny.named(patch.trailer("Proved-On")) or known if name in known]

    def _models(self, build: Build, architectures: list[str]) -> list[TestedModel]:
        placement = Placement(0 if self._options.backend == "cpu" else ALL_LAYERS)
        return [model for model in tested.models(build, placement=placement) if model.name in architectures]

    def _elsewhere(self, patch: Patch) -> Proof | None:
        """Returns the entry for a patch or a fault that needs another backend than this run's."""
        if (backend := backend_of(patch, self._patches)) in (None, self._options.backend):
            return None
        return Proof(patch.name, False, f"needs --backend {backend}", needs_backend=backend)

    def _verdicts(self, source: Recipe, patch: Patch, checks: list[str]) -> Table:
        def ask_server(build: Build) -> dict[str, str]:
            return {name: catalogue.verdict(build, name) for name in checks}

        if checks and checks[0] in catalogue.CHECKS:
            programs = CHECKED_TOOLS if checks[0] in tools.CHECKS else ("llama-server",)
            return {"llama-server": self._cached(source, checks, ask_server, server=programs)}
        architectures = self._architectures(patch)
        if not architectures or not checks:
            return {}
        # In replay mode, the loss of the replay patches as dependants would seem to prove any patch that they need.
        scenarios = [each.in_mode(replay=False) for each in parse.find(checks)]
        question = [architectures, checks, [str(replace(each, about="")) for each in scenarios]]
        table: Table = self._cached(source, question, lambda build: self._check(build, architectures, scenarios))
        return table

    def _check(self, build: Build, architectures: list[str], scenarios: list[Scenario]) -> Table:
        rows = suite.check(build, self._models(build, architectures), scenarios).rows
        return {row.model.name: {name: cell.verdict for name, cell in row.cells.items()} for row in rows if row.cells}

    def _compare(self, patch: Patch, scenarios: list[str], broken: Recipe) -> tuple[dict[str, str], str | None]:
        """Returns each architecture's worst new verdict under `broken`, and any failure of the whole series."""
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
        if entry := self._elsewhere(patch):
            return entry
        log.info("Proving %s", name)
        without = self._full.without([name])
        kept = {name, *(each.name for each in without.patches)}
        dependants = [other for other in self._patches if other not in kept]
        if enabled := patch.trailer("Enables"):
            return replace(self._borrow(name, enabled[0], dependants), dependants=dependants)
        parts = [self._by_checks(patch, checks, without) for checks in _by_kind(patch.trailer("Proved-By"))]
        parts += [self._by_count(patch, count, without, "without it", "with it") for count in patch.trailer("Lowers")]
        return replace(_all_of(name, parts, "Proved-By, Enables or Lowers"), dependants=dependants)

    def _by_checks(self, patch: Patch, checks: list[str], without: Recipe) -> Proof:
        worst, amiss = self._compare(patch, checks, without)
        shown = [arch for arch, verdict in worst.items() if verdict not in _SHOWS_NOTHING]
        holds = bool(shown) and (len(shown) == len(worst) or not patch.trailer("Proved-On"))
        reason = amiss or f"its checks fail on {len(shown)} of {len(worst)} architectures without it"
        return Proof(patch.name, holds, reason, worst, checks)

    def _borrow(self, name: str, enabled: str, dependants: list[str]) -> Proof:
        if enabled not in dependants:
            return Proof(name, False, f"{enabled} does not depend on it")
        proof = self.patch(enabled)
        reason = f"it borrows the proof of {enabled}, which depends on it. For {enabled}, {proof.reason}"
        return replace(proof, name=name, reason=reason, borrowed_from=enabled)

    def _by_count(self, patch: Patch, count: str, without: Recipe, *sides: str) -> Proof:
        if count not in jobs.COUNTS:
            raise unknown(f"count in {patch.name}.patch,", count, jobs.COUNTS)
        architectures = self._architectures(patch)

        def one(worker: Worker, model: TestedModel) -> tuple[str, int | None]:
            subject = model.open(worker)
            return model.name, 0 if isinstance(subject, str) else worker.call(jobs.COUNTS[count], subject)

        def measure(build: Build) -> dict[str, int]:
            workers, patience = tested.limits(chosen := self._models(build, architectures))
            counts = pool.spread(build, one, chosen, jobs=workers, patience=patience)
            return {name: n for name, n in counts if n is not None}

        after, before = (self._cached(source, [architectures, count], measure) for source in (self._full, without))
        # An architecture can lose replay mode with the patch's dependants, and then has no count to compare.
        after = {name: n for name, n in after.items() if name in before}
        changes = {
            name: "more" if before[name] > n else "fewer" if before[name] < n else "exact" for name, n in after.items()
        }
        holds = "more" in changes.values() and "fewer" not in changes.values()
        reason = f"{count}: {sum(before[name] for name in after)} {sides[0]}, {sum(after.values())} {sides[1]}"
        return Proof(patch.name, holds, reason, changes, [count])

    def fault(self, fault: Patch) -> Proof:
        if entry := self._elsewhere(fault):
            return entry
        log.info("Planting %s", fault.name)
        planted = self._full.plus([fault])
        parts = [self._by_count(fault, count, planted, "with it", "without it") for count in fault.trailer("Raises")]
        for checks in _by_kind(fault.trailer("Caught-By")):
            worst, amiss = self._compare(fault, checks, planted)
            caught = [architecture for architecture, verdict in worst.items() if Verdict(verdict).failed]
            reason = amiss or f"its checks fail on {len(caught)} of {len(worst)} architectures with it"
            parts.append(Proof(fault.name, bool(caught), reason, worst, checks))
        return _all_of(fault.name, parts, "Caught-By or Raises")

    def is_upstream(self, patch: Patch) -> bool:
        """Returns whether the patch's own scenarios pass on the stock base."""
        if needs_server(patch, {}):
            return False  # This is not known, because building the stock tools takes too long for a listing.
        table = self._verdicts(replace(self._full, patches=()), patch, patch.trailer("Proved-By"))
        verdicts = {verdict for cells in table.values() for verdict in cells.values()}
        allowed = {Verdict.EXACT} if patch.trailer("Proved-On") else {Verdict.EXACT, Verdict.NO_ROLLBACK}
        return Verdict.EXACT in verdicts and verdicts <= allowed


def prove(
    names: Sequence[str], base: str | None, build: Callable[[Recipe, Options], Build], options: Options
) -> tuple[list[Proof], list[Proof]]:
    """Returns the proofs of the named patches and faults, or without names those of all that are for the base.

    With another backend than the CPU and no names, it returns only those that need that backend.
    """
    full, loaded = recipe.of_series(base), series.load()
    patches, faults = [patch.name for patch in full.patches], loaded.faults(full.base.version)
    known = patches + [fault.name for fault in faults]
    for name in names:
        if name not in known and name in loaded.patches:
            raise LlamarollError(f"{name} is not for base {full.base.version}. Choose another --base.")
        if name not in known:
            raise unknown("patch", name, known)
    if not names and options.backend != "cpu":
        every = (*full.patches, *faults)
        if not (names := [each.name for each in every if backend_of(each, loaded.patches) == options.backend]):
            raise LlamarollError(
                f"no patch needs --backend {options.backend}. Name those that you want to prove on it."
            )
    prover = Prover(full, build, options)
    return (
        [prover.patch(name) for name in patches if name in (names or known)],
        [prover.fault(fault) for fault in faults if fault.name in (names or known)],
    )

"""Runs each scenario on each model, and collects the results in a table."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from llamaroll._errors import LlamarollError
from llamaroll.build.placement import CPU
from llamaroll.build.result import Build
from llamaroll.build.workshop import Progress
from llamaroll.checks.driver import jobs
from llamaroll.checks.driver.jobs import Facts
from llamaroll.checks.oracle.verdict import Outcome, Verdict
from llamaroll.checks.scenario.format import Scenario
from llamaroll.harness import pool
from llamaroll.harness.pool import CrashError, Worker
from llamaroll.harness.site import Site
from llamaroll.harness.tested import TestedModel, limits
from llamaroll.models.architectures import RECURRENT
from llamaroll.native.context import Settings
from llamaroll.native.library import LackError, NativeError


@dataclass(frozen=True)
class Cell:
    """The result of one scenario on one model."""

    outcomes: list[Outcome]
    """There is one outcome for each variant that ran. A crash ends the list."""

    @property
    def too_noisy(self) -> list[Outcome]:
        """The variants that are inconclusive only because their cache is narrow. The others give the verdict."""
        unclear = [each for each in self.outcomes if each.verdict is Verdict.INCONCLUSIVE]
        narrow = all(each.settings.flash or each.settings.quantized for each in unclear)
        return unclear if narrow and len(unclear) < len(self.outcomes) else []

    @property
    def worst(self) -> Outcome:
        left_out = self.too_noisy
        return max((each for each in self.outcomes if each not in left_out), key=lambda outcome: outcome.verdict.rank)

    @property
    def verdict(self) -> Verdict:
        return self.worst.verdict

    @property
    def skipped(self) -> list[int]:
        """The steps that no variant could run."""
        return sorted(set.intersection(*(set(outcome.skipped) for outcome in self.outcomes)))


@dataclass(frozen=True)
class Row:
    model: TestedModel
    facts: Facts | None = None
    cells: dict[str, Cell] = field(default_factory=dict)
    not_checked: str = ""
    """The reason why the model did not load, if it did not."""


@dataclass(frozen=True)
class Results:
    build: Build
    scenarios: list[Scenario]
    rows: list[Row]

    @property
    def site(self) -> Site:
        placement = next((row.model.subjects[0].placement for row in self.rows), CPU)
        return Site.of(self.build, placement, next((row.facts.devices for row in self.rows if row.facts), ()))

    @property
    def verdicts(self) -> list[Verdict]:
        return [cell.verdict for row in self.rows for cell in row.cells.values()]

    @property
    def exit_status(self) -> int:
        verdicts = set(self.verdicts)
        unclear = Verdict.INCONCLUSIVE in verdicts or verdicts == {Verdict.NOT_CHECKED}
        return 1 if any(verdict.failed for verdict in verdicts) else 2 if unclear else 0


def require_recurrent(chosen: Sequence[TestedModel], loaded: Sequence[TestedModel]) -> None:
    wanted, got = ({model.architecture for model in group} & RECURRENT.keys() for group in (chosen, loaded))
    if wanted and not got:
        raise LlamarollError("this library loads none of the recurrent test models. Check one of yours with --model.")


def dealt(variants: Sequence[Settings], scenario: str, seat: int, seats: int) -> list[Settings]:
    """Deals a scenario's variants out among its models, and returns those of the model in this seat.

    Every model gets a variant, and every variant gets a model. Each scenario starts the deal at another variant.
    """
    start = zlib.crc32(scenario.encode())
    return [variants[(start + card) % len(variants)] for card in range(seat, max(seats, len(variants)), seats)]


def check(
    build: Build,
    chosen: Sequence[TestedModel],
    scenarios: list[Scenario],
    progress: Progress = lambda done, total: None,
    *,
    thorough: bool = True,
) -> Results:
    """A `thorough` check runs every variant of every scenario on every model."""
    total = sum(scenario.applies_to(model.architecture) for model in chosen for scenario in scenarios)
    done: list[None] = []

    def row(worker: Worker, model: TestedModel) -> Row:
        subject = model.open(worker)
        if isinstance(subject, str):
            return Row(model, not_checked=subject)
        mine = [scenario for scenario in scenarios if scenario.applies_to(model.architecture)]
        try:
            facts = worker.call(jobs.examine, subject)
        except LackError as error:
            return Row(model, not_checked=str(error))
        except (CrashError, NativeError) as error:
            verdict, cause = (
                (Verdict.CRASHED, error.detail) if isinstance(error, CrashError) else (Verdict.REFUSED, error)
            )
            if subject != model.subjects[0]:  # An older tree, which may ignore a key that this shape depends on.
                return Row(model, not_checked=f"it does not decode a test model of this shape ({cause})")
            outcome = Outcome(verdict, Settings(), detail=f"plain decoding fails: {cause}")
            return Row(model, cells={scenario.name: Cell([outcome]) for scenario in mine})
        result = Row(model, facts)
        for scenario in mine:
            result.cells[scenario.name] = cell = Cell([])
            variants = scenario.variants()
            if not facts.replay:  # One run of a scenario for replay mode is enough to report "no replay".
                variants = [settings for settings in variants if not settings.replay] or variants[:1]
            if not thorough:
                seated = [each for each in chosen if scenario.applies_to(each.architecture)]
                variants = dealt(variants, scenario.name, seated.index(model), len(seated))
            for settings in variants:
                cell.outcomes.append(jobs.run_in(worker, subject, scenario.steps, settings))
                if cell.verdict is Verdict.CRASHED:
                    break
            done.append(None)
            progress(len(done), total)
        return result

    workers, patience = limits(chosen)
    rows = list(pool.spread(build, row, chosen, jobs=workers, patience=patience))
    require_recurrent(chosen, [row.model for row in rows if not row.not_checked])
    return Results(build, scenarios, rows)

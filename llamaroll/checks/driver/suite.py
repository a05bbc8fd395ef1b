"""Runs each scenario on each model, and collects the results in a table."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from llamaroll import _cpus
from llamaroll._errors import LlamarollError
from llamaroll.build.result import Build
from llamaroll.build.workshop import Progress
from llamaroll.checks.driver import lab, pool
from llamaroll.checks.driver.lab import Facts, Subject
from llamaroll.checks.driver.placement import Placement
from llamaroll.checks.driver.pool import CrashError, Worker
from llamaroll.checks.oracle.verdict import Outcome, Verdict
from llamaroll.checks.scenario.format import Scenario
from llamaroll.models import tiny
from llamaroll.models.architectures import KEYS, RECURRENT
from llamaroll.models.header import architecture_of, files_of
from llamaroll.native.context import Settings
from llamaroll.native.library import NativeError

_PATIENCE_WITH_REAL_MODELS = 1800.0
_PATIENCE_WITH_OFFLOAD = 300.0
"""A GPU's driver compiles each kernel when it is first used."""
_MOST_WORKERS_WITH_OFFLOAD = 4
"""Each process takes hundreds of megabytes of a GPU's memory, however small its model."""


@dataclass(frozen=True)
class Model:
    """A model under test."""

    name: str
    architecture: str
    subjects: tuple[Subject, ...]
    """The files that may serve as this model. The first one that loads is used."""
    required: bool
    """Whether it is an error if none of the files loads."""
    file: Path | None = None
    """The path of a user's own model, or None for a test model."""

    def open(self, worker: Worker) -> Subject | str:
        """Returns the first subject that loads, or else the reason why the last one did not."""
        reason = ""
        for subject in self.subjects:
            try:
                reason = worker.call(lab.load, subject) or ""
            except CrashError as crash:
                reason = f"llama.cpp crashed while loading the model ({crash.detail})"
            if not reason:
                return subject
        if self.required:
            step = "Check that the file is whole, and for this llama.cpp." if self.file else "Leave it out of --arch."
            raise LlamarollError(f"{self.file or self.name}: {reason}. {step}")
        return reason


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
    model: Model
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
    def placement(self) -> Placement:
        subject = next((subject for row in self.rows for subject in row.model.subjects), Subject(Path()))
        return Placement.of(self.build, subject, next((row.facts.devices for row in self.rows if row.facts), ()))

    @property
    def verdicts(self) -> list[Verdict]:
        return [cell.verdict for row in self.rows for cell in row.cells.values()]

    @property
    def exit_status(self) -> int:
        verdicts = set(self.verdicts)
        return 1 if any(verdict.failed for verdict in verdicts) else 2 if Verdict.INCONCLUSIVE in verdicts else 0


def models(
    build: Build,
    architectures: Sequence[str] = (),
    files: Sequence[Path] = (),
    gpu_layers: int = 0,
    *,
    kv_offload: bool = True,
) -> list[Model]:
    """Returns the named test models and files. Without either, returns every test model that the build may know."""
    known = tiny.known_to(build.base)
    found = []
    for name in architectures or ([] if files else known or KEYS):
        subjects = tuple(Subject(path, gpu_layers, 1, kv_offload) for path in tiny.candidates(name, build.base))
        found.append(Model(name, name, subjects, required=bool(architectures or known)))
    for path in files:
        subject = Subject(files_of(path)[0], gpu_layers, _cpus.threads(), kv_offload)
        found.append(Model(path.name, architecture_of(path), (subject,), required=True, file=path))
    return found


def limits(chosen: Sequence[Model]) -> tuple[int | None, float]:
    """Returns the number of workers and their patience. A user's model gets one worker, so that it is loaded once."""
    if any(model.file for model in chosen):
        return 1, _PATIENCE_WITH_REAL_MODELS
    if any(subject.gpu_layers for model in chosen for subject in model.subjects):
        return min(_cpus.cores(), _MOST_WORKERS_WITH_OFFLOAD), _PATIENCE_WITH_OFFLOAD
    return None, pool.PATIENCE


def require_recurrent(chosen: Sequence[Model], loaded: Sequence[Model]) -> None:
    wanted, got = ({model.architecture for model in group} & RECURRENT.keys() for group in (chosen, loaded))
    if wanted and not got:
        raise LlamarollError("this library loads none of the recurrent test models. Check one of yours with --model.")


def check(
    build: Build, chosen: Sequence[Model], scenarios: list[Scenario], progress: Progress = lambda done, total: None
) -> Results:
    total = sum(scenario.applies_to(model.architecture) for model in chosen for scenario in scenarios)
    done: list[None] = []

    def row(worker: Worker, model: Model) -> Row:
        subject = model.open(worker)
        if isinstance(subject, str):
            return Row(model, not_checked=subject)
        mine = [scenario for scenario in scenarios if scenario.applies_to(model.architecture)]
        try:
            facts = worker.call(lab.examine, subject)
        except (CrashError, NativeError) as error:
            verdict, cause = (
                (Verdict.CRASHED, error.detail) if isinstance(error, CrashError) else (Verdict.REFUSED, error)
            )
            outcome = Outcome(verdict, Settings(), detail=f"plain decoding fails: {cause}")
            return Row(model, cells={scenario.name: Cell([outcome]) for scenario in mine})
        result = Row(model, facts)
        for scenario in mine:
            result.cells[scenario.name] = cell = Cell([])
            variants = scenario.variants()
            if not facts.replay:  # One run of a scenario for replay mode is enough to report "no replay".
                variants = [settings for settings in variants if not settings.replay] or variants[:1]
            for settings in variants:
                cell.outcomes.append(worker.run(subject, scenario.steps, settings))
                if cell.verdict is Verdict.CRASHED:
                    break
            done.append(None)
            progress(len(done), total)
        return result

    jobs, patience = limits(chosen)
    rows = list(pool.spread(build, row, chosen, jobs=jobs, patience=patience))
    require_recurrent(chosen, [row.model for row in rows if not row.not_checked])
    return Results(build, scenarios, rows)

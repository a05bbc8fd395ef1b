"""The content that all reports of a check share, whatever their format."""

import functools
import re
import shlex
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from llamaroll.checks.driver.suite import Results, Row
from llamaroll.checks.oracle.verdict import Outcome, Verdict
from llamaroll.checks.scenario.format import Scenario, describe
from llamaroll.harness.tested import TestedModel
from llamaroll.source import series
from llamaroll.source.patch import Patch

SYMBOLS = {
    Verdict.EXACT: ".",
    Verdict.NO_REPLAY: "s",
    Verdict.NO_ROLLBACK: "-",
    Verdict.NOT_CHECKED: "n",
    Verdict.INCONCLUSIVE: "?",
    Verdict.REFUSED: "R",
    Verdict.WRONG: "W",
    Verdict.CRASHED: "C",
}
LEGEND = "   ".join(f"{symbol} {verdict}" for verdict, symbol in SYMBOLS.items())


def printable(text: str) -> str:
    """Replace the characters that could control a terminal or break XML.

    Names and messages can come out of a model file, so they may contain anything.
    """
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]", "\ufffd", text)


def tally(verdicts: Iterable[Verdict]) -> dict[Verdict, int]:
    """Count the verdicts that occur, from the best to the worst."""
    counted = Counter(verdicts)
    return {verdict: counted[verdict] for verdict in Verdict if counted[verdict]}


def selector(model: TestedModel) -> list[str]:
    """Return the command-line options that select this model."""
    return ["--model", str(model.file)] if model.file else ["--arch", model.name]


def explain(scenario: Scenario, outcome: Outcome) -> str:
    """Say at which step a run went wrong, with which settings, and how."""
    if outcome.step is None:
        where = ""
    elif outcome.step < len(scenario.steps):
        where = f" at step {outcome.step + 1}, `{scenario.steps[outcome.step]}`"
    else:
        where = " after the last step"
    return printable(f"{outcome.verdict}{where} ({describe(outcome.settings)}): {outcome.detail}")


def script(scenario: Scenario) -> str:
    """Return a scenario's settings and steps as one line."""
    return "; ".join([*scenario.setting_lines(), *map(str, scenario.steps)])


@dataclass(frozen=True)
class Trouble:
    """A scenario, and the models on which it did not pass."""

    scenario: Scenario
    models: list[tuple[str, str]]
    """One pair for each group of models that failed alike: their names, and what happened to the first of them."""
    command: str
    """The command line that runs the scenario again."""
    fixes: list[str]
    """A line on each patch that mends the scenario, and that the build lacks."""


@dataclass(frozen=True)
class Summary:
    results: Results
    command: list[str]
    """The check's command line, without the options that select models and scenarios."""

    @property
    def title(self) -> str:
        return printable(self.results.site.after(self.results.build.title))

    @property
    def counts(self) -> dict[Verdict, int]:
        return tally(self.results.verdicts)

    @property
    def conclusion(self) -> str:
        words = ["The contract holds", "The contract does not hold", "Not shown either way"][self.results.exit_status]
        counts = [f"{count} {verdict}" for verdict, count in self.counts.items()]
        if unchecked := sum(bool(row.not_checked) for row in self.results.rows):
            counts.append(f"{unchecked} architectures not checked")
        return f"{words}: {', '.join(counts)}."

    def rerun(self, scenario: Scenario, rows: list[Row]) -> str:
        """Return a command that runs a scenario again. For more than three tiny models, it runs on all of them."""
        models = [word for row in rows for word in selector(row.model)]
        if len(rows) > 3 and not any(row.model.file for row in rows):
            models = []
        models += ["--thorough"] * (len(rows) > 1)  # A single model gets every variant in any case.
        return printable(shlex.join([*self.command, *models, "--scenario", scenario.path or scenario.name]))

    @functools.cached_property
    def _missing_patches(self) -> list[Patch]:
        """The patches that are for the build's base, or for any if it has none, and that it does not have."""
        build, loaded = self.results.build, series.load()
        others = [each for name, each in loaded.patches.items() if name not in build.patches]
        if not set(build.patches) - {name for name in loaded.patches if loaded.group_of(name) == "fixes"}:
            others = [each for each in others if loaded.group_of(each.name) == "fixes"]  # It has no features to mend.
        return [each for each in others if each.bases and (build.base is None or build.base in each.bases)]

    def fixes(self, scenario: Scenario, rows: list[Row]) -> list[str]:
        """Return the patches for this scenario on these models, and those for other bugs of just these models."""

        def mends(patch: Patch, row: Row) -> bool:
            checks, models = patch.trailer("Proved-By"), patch.trailer("Proved-On")
            if row.model.architecture in models:
                return any(name in row.cells and row.cells[name].verdict.failed for name in checks)
            return not models and scenario.name in checks

        found = [each for each in self._missing_patches if any(mends(each, row) for row in rows) and not scenario.path]
        return [
            f"{each.name} ({each.subject})" + f". It affects: {each.line('Affects')}" * bool(each.line("Affects"))
            for each in [each for each in found if scenario.name in each.trailer("Proved-By")] or found
        ]

    @property
    def troubles(self) -> list[Trouble]:
        found = []
        for scenario in self.results.scenarios:
            cells = [(row, row.cells[scenario.name]) for row in self.results.rows if scenario.name in row.cells]
            if bad := [(row, cell) for row, cell in cells if cell.verdict.rank >= Verdict.INCONCLUSIVE.rank]:
                alike: dict[tuple[object, ...], list[tuple[str, Outcome]]] = {}
                for row, cell in bad:
                    worst = cell.worst
                    alike.setdefault((worst.step, worst.kind or worst.detail, worst.settings), []).append(
                        (row.model.name, worst)
                    )
                models = [
                    (printable(", ".join(name for name, _ in group)), explain(scenario, group[0][1]))
                    for group in alike.values()
                ]
                rows = [row for row, _ in bad]
                found.append(Trouble(scenario, models, self.rerun(scenario, rows), self.fixes(scenario, rows)))
        return found

    @property
    def notes(self) -> list[str]:
        notes = []
        if replay_only := [
            row.model.name for row in self.results.rows if row.facts and row.facts.replay and not row.facts.window
        ]:
            notes.append(f"Rollback in replay mode only: {', '.join(replay_only)}")
        notes += [
            f"{row.model.name} was not checked: {row.not_checked}" for row in self.results.rows if row.not_checked
        ]
        return [*map(printable, notes), *self.notes_on_own_files]

    @property
    def notes_on_own_files(self) -> list[str]:
        """The notes on the user's own models, library and scenarios."""
        notes = []
        for row in self.results.rows:
            if row.model.file and row.facts and row.facts.calibration.compared == "bits":
                switch = "" if row.facts.same_bits else ". For this model that needs --same-bits, which may be slower"
                notes.append(f"{row.model.name} ({row.model.architecture}): exact means bit for bit{switch}")
            elif row.model.file and row.facts:
                found = row.facts.calibration
                notes.append(
                    f"{row.model.name} ({row.model.architecture}): "
                    f"rounding moves its {found.compared} by {found.noise:.1e}, "
                    f"a planted wrong state by {found.planted:.1e}; exact means within {found.tolerance:.1e}"
                )
            if any(cell.too_noisy for cell in row.cells.values()):
                notes.append(
                    f"{row.model.name}: with an F16 or Q8_0 cache, rounding hides a planted wrong state, "
                    "so exact rests on the runs with an F32 cache"
                )
        lacking: dict[str, set[str]] = {}
        for name, cell in (each for row in self.results.rows for each in row.cells.items()):
            if cell.verdict is Verdict.NOT_CHECKED:
                lacking.setdefault(cell.worst.detail, set()).add(name)
        notes += [f"Not checked, since {reason}: {', '.join(sorted(names))}" for reason, names in lacking.items()]
        for scenario in self.results.scenarios:
            cells = [row.cells[scenario.name] for row in self.results.rows if scenario.name in row.cells]
            if scenario.path and cells:
                for index in sorted(set.intersection(*(set(cell.skipped) for cell in cells))):
                    step = f"step {index + 1}, `{scenario.steps[index]}`"
                    notes.append(f"{scenario.name}: {step}, never ran: it was impossible, or outside the contract")
        return list(map(printable, notes))

"""A baseline is a file of the verdicts that a tree is known to get. A later check is compared with it."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from llamaroll import _files
from llamaroll._errors import LlamarollError
from llamaroll.checks.driver.suite import Results
from llamaroll.checks.oracle.verdict import Verdict

FORMAT = 1
Verdicts = dict[tuple[str, str], Verdict]
"""A verdict for each scenario and model."""

_MOST_BYTES = 16 << 20
_HEADING = f"format {FORMAT}\n# Scenario, model and verdict, from `llamaroll check --write-baseline`.\n"
_UNKNOWN = (Verdict.NOT_CHECKED, Verdict.INCONCLUSIVE)


@dataclass(frozen=True)
class Change:
    scenario: str
    model: str
    before: Verdict | None
    now: Verdict


@dataclass(frozen=True)
class Changes:
    worse: list[Change]
    """These include the cells that are no longer checked."""
    better: list[Change]
    new: list[Change]
    """The cells that had no verdict before."""


def of(results: Results) -> Verdicts:
    """The scenarios of a model that does not load are not checked."""
    return {
        (each.name, row.model.name): row.cells[each.name].verdict if each.name in row.cells else Verdict.NOT_CHECKED
        for row in results.rows
        for each in results.scenarios
        if each.applies_to(row.model.architecture)
    }


def _badness(verdict: Verdict) -> int:
    """A bug that reads stray memory is wrong in one run and crashes in the next, so those two count the same."""
    return min(verdict.rank, Verdict.WRONG.rank)


def compare(before: Mapping[tuple[str, str], Verdict], now: Verdicts) -> Changes:
    """Only the cells of `now` count, so that a shard is not blamed for the others' cells."""
    changes = Changes([], [], [])
    for cell, verdict in sorted(now.items()):
        change = Change(*cell, old := before.get(cell), verdict)
        if old is None or old in _UNKNOWN:
            changes.new.extend([change] * (verdict not in _UNKNOWN))
        elif verdict in _UNKNOWN or _badness(verdict) > _badness(old):
            changes.worse.append(change)
        elif _badness(verdict) < _badness(old):
            changes.better.append(change)
    return changes


def read(path: Path) -> Verdicts:
    with path.open("rb") as file:
        data = file.read(_MOST_BYTES + 1)
    try:
        lines = data.decode("utf-8-sig").splitlines()
    except UnicodeError:
        raise LlamarollError(f"{path} is not UTF-8 text. Save it as that.") from None
    if len(data) > _MOST_BYTES:
        raise LlamarollError(f"{path} is larger than the {_MOST_BYTES >> 20} MiB that a baseline may be.")
    found: Verdicts = {}
    has_format = False
    for number, line in enumerate(lines, 1):
        try:
            match shlex.split(line, comments=True):
                case []:
                    pass
                case [word, version] if word.lower() == "format" and re.fullmatch("[0-9]{1,9}", version):
                    if int(version) > FORMAT:
                        raise LlamarollError(f"{path} has format {version}, which is too new. Upgrade llamaroll.")
                    has_format = True
                case [scenario, model, *words] if has_format:
                    verdict = Verdict(" ".join(words).lower())
                    if found.setdefault((scenario, model), verdict) is not verdict:
                        raise LlamarollError(
                            f"{path}, line {number}: {scenario} on {model} has two verdicts. Keep one."
                        )
                case _:
                    raise ValueError
        except ValueError:
            wanted = (
                f"`SCENARIO MODEL VERDICT`, with one of: {', '.join(Verdict)}" if has_format else "`format 1` first"
            )
            raise LlamarollError(f"{path}, line {number}: cannot read {line[:60]!r}. Write {wanted}.") from None
    if not found:
        raise LlamarollError(f"{path} holds no verdicts. Make it with --write-baseline.")
    return found


def write(path: Path, verdicts: Verdicts) -> None:
    lines = [f"{shlex.join(cell)} {verdict}\n" for cell, verdict in sorted(verdicts.items())]
    _files.write(path, _HEADING + "".join(lines))

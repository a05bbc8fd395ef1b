"""A submission is one fix with its test. This module makes submissions, and writes each into a folder."""

import difflib
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import jinja2

from llamaroll import _files
from llamaroll.build.result import Build
from llamaroll.checks.driver.pool import Worker
from llamaroll.checks.upstream import cpp, planning
from llamaroll.checks.upstream.cpp import Case
from llamaroll.checks.upstream.fixes import Fix
from llamaroll.checks.upstream.rehearsal import UnwritableError
from llamaroll.source.recipe import Recipe

DUTIES = (
    "Say how a language model was used. One wrote these fixes, their explanations and the generator of their tests.",
    "Search for an open pull request with the same change. If there is one, join it instead of opening another.",
    "Review every line yourself. Upstream expects an hour for 200 to 400 lines, and that you can explain each line.",
    "Write the issue, the commit message, the pull request and your replies yourself. A model may write none of them.",
    "Give a bug fix a reproducible issue and a regression test, and a pull request of its own.",
    "Keep to one open pull request while you are a new contributor.",
)
"""What upstream's CONTRIBUTING.md and AGENTS.md require of the person who submits a fix."""
SEED = 1
_README = Path(__file__).with_name("README.md.in")


@dataclass(frozen=True)
class Test:
    name: str
    """The name of its case in test-llama-context."""
    architecture: str
    case: Case | None
    """The generated case, or None if the patch carries its own."""

    @property
    def model(self) -> str:
        """The file that test-llama-archs writes for it."""
        return f"{self.architecture}-{planning.MODELS[self.architecture]}.gguf"


@dataclass(frozen=True)
class Submission:
    fix: Fix
    test: Test | None
    no_test: str = ""
    """The reason why it has no test, if it has none."""


def prepare(full: Recipe, chosen: Sequence[Fix], *, stock: Build, patched: Build) -> Iterator[Submission]:
    with closing(Worker(stock)) as without, closing(Worker(patched)) as with_all:
        for fix in chosen:
            try:
                plan = planning.plan(fix, full.base.version, stock=without, patched=with_all)
            except UnwritableError as error:
                yield Submission(fix, None, str(error))
                continue
            if own := re.search(r'^\+.* name\(\) const override \{ return "(.+)"', fix.own_test, re.MULTILINE):
                yield Submission(fix, Test(own[1], plan.architecture, None))
            else:
                yield Submission(fix, Test(fix.name, plan.architecture, cpp.case(fix.name, fix.patch.subject, plan)))


def diff_of_cases(source: Recipe, cases: Sequence[Case]) -> str:
    """Returns the diff that adds generated cases to a tree."""
    tree, diff = source.tree(quiet=True), ""
    for file in dict.fromkeys(case.file for case in cases):
        new = old = tree.repo.raw("show", f"{tree.id}:{file}")
        for case in cases:
            new = cpp.added(new, case) if case.file == file else new
        lines = difflib.unified_diff(old.splitlines(True), new.splitlines(True), f"a/{file}", f"b/{file}")
        diff += f"diff --git a/{file} b/{file}\n{''.join(lines)}"
    return diff


def stock_of(full: Recipe) -> Recipe:
    return replace(full, patches=(), skipped=())


def write(full: Recipe, submission: Submission, folder: Path) -> None:
    """The patches are plain diffs, because upstream refuses a commit message that a model wrote."""
    fix, test = submission.fix, submission.test
    needs = {f"needs-{number}-{patch.name}.patch": patch.diff for number, patch in enumerate(fix.needs, 1)}
    files = needs | {"fix.patch": fix.patch.diff}
    if test:
        files["test.patch"] = diff_of_cases(stock_of(full), [test.case]) if test.case else fix.own_test
    template = jinja2.Template(_README.read_text(), trim_blocks=True, keep_trailing_newline=True)
    files["README.md"] = template.render(
        **vars(submission),
        base=full.base,
        reason=re.sub(r"\n\n([\w-]+:.*\n)+\Z", "", fix.patch.message).partition("\n")[2].strip(),
        needs=list(needs),
        duties=DUTIES,
        seed=SEED,
    )
    for name, text in files.items():
        _files.write(folder / name, text)

"""The apply command."""

import time
from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path

import click

from llamaroll._errors import LlamarollError
from llamaroll._progress import progress
from llamaroll.build.choice import Choice, compile_
from llamaroll.checks.driver import suite
from llamaroll.checks.forks import baseline
from llamaroll.checks.forks.mending import Check, Mender, Status
from llamaroll.checks.scenario import parse
from llamaroll.cli.common import FOLDER, define_option, json_option, show
from llamaroll.cli.tested_options import arch_option, split
from llamaroll.harness import tested
from llamaroll.models import tiny
from llamaroll.report import changes
from llamaroll.source import apply as applying
from llamaroll.source import bases, store
from llamaroll.source.git import Repo, Tree
from llamaroll.source.recipe import Recipe


def _checker(folder: Path, repo: Repo, architectures: list[str], choice: Choice, programs: tuple[str, ...]) -> Check:
    def check(commit: str, cells: Collection[tuple[str, str]] | None) -> baseline.Verdicts:
        source = Recipe(bases.get(), folder=folder, edits=Tree(repo, repo.tree(commit)))
        build = compile_(source, choice.options(programs))
        if cells is not None and not cells:
            return {}
        scenarios = parse.find([scenario for scenario, _ in cells or ()])
        models = [
            each for each in tested.models(build, architectures) if not cells or each.name in dict(cells).values()
        ]
        with progress("Checking") as report:
            return baseline.of(suite.check(build, models, scenarios, report))

    return check


@click.command()
@click.argument("folder", metavar="DIR", type=FOLDER)
@click.option("--branch", default="llamaroll-fixes", show_default=True, help="The new branch for the commits.")
@click.option(
    "--group", "groups", metavar="NAME", multiple=True, help="Take this whole group of patches, such as fixes."
)
@click.option("--dry-run", is_flag=True, help="Build, check and report, but write nothing into the repository.")
@arch_option()
@define_option
@json_option
def apply(
    folder: Path,
    branch: str,
    groups: tuple[str, ...],
    dry_run: bool,
    arch: tuple[str, ...],
    define: tuple[str, ...],
    as_json: bool,
) -> int:
    """Give DIR, your git tree of llama.cpp, the fixes that it needs, as commits on a new branch.

    The branch starts at HEAD. Your current branch and your uncommitted work are not touched. The exit status is 1 if a
    fix made a cell worse.
    """
    folder = folder.resolve()
    theirs, reference = Repo.at(folder), f"refs/heads/{branch}"
    if not (head := theirs.ask("rev-parse", "--verify", "HEAD")) or not theirs.ask("rev-parse", "HEAD:include/llama.h"):
        raise LlamarollError(
            f"{folder} is no git repository whose HEAD has include/llama.h. Name a clone of llama.cpp."
        )
    if theirs.ask("check-ref-format", "--branch", branch) != branch:
        raise LlamarollError(f"{branch!r} cannot be the name of a branch. Choose another --branch.")
    if not dry_run and theirs.ask("rev-parse", "--verify", reference):
        raise LlamarollError(f"{folder} has a branch {branch} already. Delete it, or choose another --branch.")
    architectures, (repo, commit) = tiny.named(split(arch)), store.of_commit(folder, head)
    programs = ("llama-server",) * bool(groups)  # A whole group has patches to the server, which must compile too.
    check = _checker(folder, repo, architectures, Choice(define=define, quick_build=True), programs)
    mended = Mender(repo, commit, check, groups).mend()
    if written := bool(mended.patches) and not dry_run:
        top = applying.apply(theirs, head, mended.patches, time=f"{time.time():.0f} +0000").require_all().commit
        theirs("update-ref", reference, top, "")  # This is the only change to the repository, and it is atomic.
    counts = {"failing_before": mended.failing_before, "failing_after": mended.failing_after}
    fixes = [asdict(fate) | {"status": fate.status.name.lower()} for fate in mended.fates]
    made = f"The branch {branch} has {len(mended.patches)} new commits." if written else "No branch was made."
    report = {"branch": branch if written else None, **counts, "fixes": fixes}
    show(report, [*changes.mended(mended), made], as_json=as_json)
    return int(any(fate.status is Status.HARMFUL for fate in mended.fates))

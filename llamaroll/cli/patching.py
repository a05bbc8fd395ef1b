"""Commands for working on the patches: source, export, patches, prove and rebase."""

import functools
import json
import os
from dataclasses import replace
from pathlib import Path

import click

from llamaroll import _files
from llamaroll._errors import LlamarollError
from llamaroll._progress import progress
from llamaroll.build.choice import compile_
from llamaroll.build.options import Options, quick
from llamaroll.cli.common import Choice, backend_option, base_option, define_option, json_option, program, sdist_option
from llamaroll.source import apply, bases, recipe, series, vendor
from llamaroll.source import export as exporting
from llamaroll.source import rebase as rebasing

_compile_quietly = functools.partial(compile_, quiet=True)


@click.command()
@base_option
@sdist_option
@click.option("--reset", is_flag=True, help="Move any edits to a branch first.")
def source(base: str | None, sdist: Path | None, reset: bool) -> None:
    """Check out a base and its patches in vendor/llama.cpp, one commit a patch."""
    tree = vendor.require()
    wanted = recipe.of_series(base or tree.base, sdist=sdist)
    with _files.locked(tree.folder):
        if tree.folder.exists() and (tree.interrupted or tree.edited()):
            if tree.busy():
                raise LlamarollError(f"git is in the middle of something in {tree.folder}. Finish or abort that first.")
            if not reset:
                raise LlamarollError(f"{tree.folder} has edits. Export them, or pass --reset to move them to a branch.")
            click.echo(f"The edits are on branch {tree.set_aside()}.")
        tree.place(wanted.base, list(wanted.patches), sdist)
    click.echo(f"{tree.folder} is {wanted.base.version} with {len(wanted.patches)} patches.")


@click.command()
def export() -> None:
    """Write the commits in vendor/llama.cpp back to patches/."""
    changed = exporting.export()
    for path in changed:
        click.echo(f"{'wrote' if path.exists() else 'removed'} {path}")
    if not changed:
        click.echo("patches/ is up to date.")


@click.command()
@base_option
@json_option
def patches(base: str | None, as_json: bool) -> int:
    """List the patches by group, with the status of each on each base.

    A patch is "upstream" where its scenarios pass on the stock base, so the first run builds those.
    """
    from llamaroll.checks.proof.prover import Prover

    loaded = series.load()
    every = loaded.patches
    statuses: dict[str, dict[str, str]] = {name: {} for name in every}
    for version in [bases.get(base).version] if base else bases.pinned():
        full = recipe.of_series(version)
        conflicts = apply.apply(*full.pristine(), full.patches).conflicts
        prover = Prover(full, _compile_quietly, Options(defines=quick()))
        for name, patch in every.items():
            if version in patch.bases:
                statuses[name][version] = f"conflicting ({conflicts[name]})" if name in conflicts else "applied"
            else:
                statuses[name][version] = "upstream" if prover.is_upstream(patch) else "not for this base"
    if as_json:
        entries = [
            {"name": name, "subject": every[name].subject, "group": loaded.group_of(name), "bases": row}
            for name, row in statuses.items()
        ]
        click.echo(json.dumps({"format": 1, "patches": entries}, indent=2))
    else:
        indent = "  " * bool(loaded.groups)
        margin = max(map(len, every), default=0)
        headings = {names[0]: group for group, names in loaded.groups.items() if names}
        header = {version: version for row in statuses.values() for version in row}
        for name, row in {"": header, **statuses}.items():
            if name in headings:
                click.echo(f"{headings[name]}:")
            click.echo(
                "  ".join([indent + name.ljust(margin), *(status.ljust(17) for status in row.values())]).rstrip()
            )
    return int(any(status.startswith("conflicting") for row in statuses.values() for status in row.values()))


@click.command()
@click.argument("names", metavar="[PATCH]...", nargs=-1)
@base_option
@backend_option
@define_option
@json_option
def prove(names: tuple[str, ...], base: str | None, backend: str | None, define: tuple[str, ...], as_json: bool) -> int:
    """Show that each patch's checks fail without it, and that each planted fault is caught."""
    from llamaroll.checks.proof.prover import Proof
    from llamaroll.checks.proof.prover import prove as run
    from llamaroll.report import terminal

    tree = vendor.find()
    if tree and tree.base and tree.edited():
        click.echo(f"Proving patches/. The edits in {tree.folder} are left out until they are exported.", err=True)
    # A few proofs are fastest with the usual build's object files. The whole series repays a separate, quick build.
    options = Choice(backend=backend, define=define).options()
    if not names and options.backend == "cpu":
        options = replace(options, defines=quick() | options.defines)
    if backend == "cuda":
        os.environ["GGML_CUDA_REPLAY"] = "1"  # The op is off by default, and a cached proof must not depend on that.
    proved, caught = run([Path(name).name.removesuffix(".patch") for name in names], base, _compile_quietly, options)

    def entries(proofs: list[Proof], word: str) -> list[dict[str, object]]:
        return [{word if key == "holds" else key: value for key, value in vars(proof).items()} for proof in proofs]

    if as_json:
        report = {"format": 1, "patches": entries(proved, "proved"), "faults": entries(caught, "caught")}
        click.echo(json.dumps(report, indent=2))
    else:
        click.echo("\n".join(terminal.proofs(proved, caught)))
    return int(any(proof.failed for proof in proved + caught))


@click.command()
@click.option("--onto", metavar="VERSION|DIR", help="A llama-cpp-python release, `latest`, or a llama.cpp tree.")
@click.option("--base", metavar="VERSION", help="The base whose series is carried over.")
@click.option("--sdist", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="The sdist of --onto.")
@click.option("--continue", "go_on", is_flag=True, help="Go on, once a conflict or a failed check is mended.")
@click.option("--skip", is_flag=True, help="Go on without the patch that conflicts.")
@click.option("--abort", is_flag=True, help="Give up. Nothing outside vendor/rebase has been changed.")
def rebase(onto: str | None, base: str | None, sdist: Path | None, go_on: bool, skip: bool, abort: bool) -> int:
    """Carry a series to another llama.cpp, check it, and pin that as a base."""
    if sum(map(bool, (onto, go_on, skip, abort))) != 1:
        raise click.UsageError("pass one of --onto, --continue, --skip and --abort")
    if abort:
        rebasing.give_up()
        click.echo("Gave up the rebase.")
        return 0
    if onto:
        for entry in rebasing.start(base=base, onto=onto, sdist=sdist):
            click.echo(f"{entry.name}: {entry.fate}" + f" ({', '.join(entry.files)})" * bool(entry.files))
    else:
        rebasing.resume(skip=skip)
    folder, again = rebasing.current().folder, f"{program()} rebase"
    if stop := rebasing.conflict():
        click.echo(f"\ngit rebase has stopped at {stop.name} in {folder}: {', '.join(stop.files)}")
        click.echo(f"  to go on:      mend the files, `git add` them, and run `{again} --continue`")
        click.echo(f"  to drop it:    {again} --skip\n  to give up:    {again} --abort")
        return 1
    if status := _check_rebased(folder):
        click.echo(f"\nNothing is pinned. Commit a fix in {folder} and run `{again} --continue`, or `{again} --abort`.")
        return status
    version = rebasing.result().base.version
    if rebasing.pin():
        click.echo(f"Pinned {version}. To make it the default, name it in patches/bases.json.")
    else:
        click.echo(f"There is no new release to pin. The result stays in {folder} until `{again} --abort`.")
    return 0


def _check_rebased(folder: Path) -> int:
    from llamaroll.checks.driver import suite
    from llamaroll.checks.scenario import parse
    from llamaroll.report import terminal
    from llamaroll.report.summary import Summary

    build = compile_(rebasing.result())
    with progress("Checking") as report:
        results = suite.check(build, suite.models(build), parse.find([]), report)
    click.echo("\n".join(terminal.check(Summary(results, [program(), "check", "--source", str(folder)]))))
    return results.exit_status


COMMANDS = (source, export, patches, prove, rebase)

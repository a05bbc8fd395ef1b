"""The rebase command."""

from pathlib import Path

import click

from llamaroll._progress import progress
from llamaroll.build.choice import compile_
from llamaroll.checks.driver import suite
from llamaroll.checks.scenario import parse
from llamaroll.cli.common import program
from llamaroll.harness import tested
from llamaroll.report import terminal
from llamaroll.report.summary import Summary
from llamaroll.source import rebase as rebasing


@click.command()
@click.option("--onto", metavar="VERSION|DIR", help="A llama-cpp-python release, `latest`, or a llama.cpp tree.")
@click.option("--base", metavar="VERSION", help="The base whose series is carried over.")
@click.option("--sdist", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="The sdist of --onto.")
@click.option("--up-to", metavar="GROUP", help="Leave behind the groups after this one, such as `fixes`.")
@click.option("--continue", "go_on", is_flag=True, help="Go on, once a conflict or a failed check is mended.")
@click.option("--skip", is_flag=True, help="Go on without the patch that conflicts.")
@click.option("--abort", is_flag=True, help="Give up. Nothing outside vendor/rebase has been changed.")
def rebase(
    onto: str | None, base: str | None, sdist: Path | None, up_to: str | None, go_on: bool, skip: bool, abort: bool
) -> int:
    """Carry a series to another llama.cpp, check it, and pin that as a base."""
    if sum(map(bool, (onto, go_on, skip, abort))) != 1:
        raise click.UsageError("pass one of --onto, --continue, --skip and --abort")
    if abort:
        rebasing.give_up()
        click.echo("Gave up the rebase.")
        return 0
    if onto:
        for entry in rebasing.start(base=base, onto=onto, sdist=sdist, up_to=up_to):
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
    build = compile_(rebasing.result())
    with progress("Checking") as report:
        results = suite.check(build, tested.models(build), parse.find([]), report)
    click.echo("\n".join(terminal.check(Summary(results, [program(), "check", "--source", str(folder)]))))
    return results.exit_status

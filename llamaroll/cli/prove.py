"""The prove command."""

import json
from dataclasses import replace

import click

from llamaroll.build.choice import Choice, compile_
from llamaroll.checks.proof.prover import Proof
from llamaroll.checks.proof.prover import prove as run
from llamaroll.cli.common import backend_option, base_option, define_option, json_option, quick_option
from llamaroll.report import terminal
from llamaroll.source import series, vendor


@click.command()
@click.argument("names", metavar="[PATCH]...", nargs=-1)
@base_option
@backend_option
@define_option
@quick_option
@json_option
def prove(
    names: tuple[str, ...],
    base: str | None,
    backend: str | None,
    define: tuple[str, ...],
    quick_build: bool,
    as_json: bool,
) -> int:
    """Show that each patch's checks fail without it, and that each planted fault is caught."""
    tree = vendor.find()
    if tree and tree.base and tree.edited():
        click.echo(f"Proving patches/. The edits in {tree.folder} are left out until they are exported.", err=True)
    # A few proofs are fastest with the usual build's object files. The whole series repays a separate, quick build.
    options = Choice(backend=backend, define=define, quick_build=quick_build).options()
    if not names and options.backend == "cpu":
        options = replace(options, quick=True)
    proved, caught = run([series.name_of(name.rpartition("patches/")[2]) for name in names], base, compile_, options)

    def entries(proofs: list[Proof], word: str) -> list[dict[str, object]]:
        return [{word if key == "holds" else key: value for key, value in vars(proof).items()} for proof in proofs]

    if as_json:
        report = {"format": 1, "patches": entries(proved, "proved"), "faults": entries(caught, "caught")}
        click.echo(json.dumps(report, indent=2))
    else:
        click.echo("\n".join(terminal.proofs(proved, caught)))
    return int(any(proof.failed for proof in proved + caught))

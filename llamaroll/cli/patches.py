"""The patches command."""

import json

import click

from llamaroll.build.choice import compile_
from llamaroll.build.options import Options
from llamaroll.checks.proof.prover import Prover
from llamaroll.cli.common import base_option, json_option
from llamaroll.source import apply, bases, recipe, series


@click.command()
@base_option
@click.option("--verify", is_flag=True, help="Apply each series, and check what is upstream on builds of stock.")
@json_option
def patches(base: str | None, verify: bool, as_json: bool) -> int:
    """List the patches by group, with the status of each on each base."""
    loaded = series.load()
    every = loaded.patches
    statuses: dict[str, dict[str, str]] = {name: {} for name in every}
    for version in [bases.get(base).version] if base else bases.pinned():
        full = recipe.of_series(version)
        conflicts = apply.apply(*full.pristine(), full.patches).conflicts if verify else {}
        prover = Prover(full, compile_, Options(quick=True))
        for name, patch in every.items():
            if version in patch.bases:
                statuses[name][version] = f"conflicting ({conflicts[name]})" if name in conflicts else "applied"
            else:
                upstream = prover.is_upstream(patch) if verify else patch.line("Upstream-Status") == "Backport"
                statuses[name][version] = "upstream" if upstream else "not for this base"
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

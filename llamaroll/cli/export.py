"""The export command."""

import click

from llamaroll.source import export as exporting


@click.command()
def export() -> None:
    """Write the commits in vendor/llama.cpp back to patches/."""
    changed = exporting.export()
    for path in changed:
        click.echo(f"{'wrote' if path.exists() else 'removed'} {path}")
    if not changed:
        click.echo("patches/ is up to date.")

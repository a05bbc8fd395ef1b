"""The cache command."""

import time

import click

from llamaroll import _places
from llamaroll.build import cache as contents


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.0f} MB"


@click.command()
@click.option("--prune", is_flag=True, help="Remove old builds and object files, and what killed runs left.")
@click.option("--keep", type=click.IntRange(0), default=3, show_default=True, help="How many builds --prune keeps.")
@click.option("--clear", is_flag=True, help="Remove everything: builds, object files, sources, models and proofs.")
def cache(prune: bool, keep: int, clear: bool) -> None:
    """List the cached builds, or prune them."""
    if prune or clear:
        removed = list(contents.prune(keep=keep, everything=clear))
        click.echo(f"Removed {len(removed)} items, {_megabytes(sum(size for _, size in removed))}.")
    for item in contents.builds():
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(item.used))
        click.echo(f"{item.path.name}  {used}  {_megabytes(item.size):>7}  {item.title}")
    parts = ", ".join(f"{part} {_megabytes(size)}" for part, size in contents.totals().items() if size)
    click.echo(f"{_places.cache()}: {parts or 'empty'}")

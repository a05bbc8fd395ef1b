"""The source command."""

from pathlib import Path

import click

from llamaroll import _files
from llamaroll._errors import LlamarollError
from llamaroll.cli.common import base_option, sdist_option
from llamaroll.source import recipe, vendor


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

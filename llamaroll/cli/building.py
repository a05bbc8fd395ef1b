"""Commands that make things: build, cache and models."""

import json
import os
import time
from pathlib import Path

import click

from llamaroll import _places
from llamaroll._errors import LlamarollError
from llamaroll.build.options import TOOLS
from llamaroll.build.result import Build
from llamaroll.cli.common import Choice, base_option, chooses_library, json_option
from llamaroll.source import bases


@click.command()
@chooses_library(foreign=False)
@click.option("--tools", is_flag=True, help=f"Also build {', '.join(TOOLS)}.")
@json_option
def build(choice: Choice, tools: bool, as_json: bool) -> None:
    """Build libllama, tuned for this CPU, into a relocatable folder."""
    made = choice.build(TOOLS if tools else ())
    _bundle_binding(made)
    if as_json:
        folders = {"lib_dir": made.lib_dir, "include_dir": made.include_dirs[0], "bin_dir": made.bin_dir}
        click.echo(json.dumps({**folders, "patches": made.patches}, indent=2, default=str))
    else:
        click.echo(f"{made.title}: {made.folder}")


def _bundle_binding(made: Build) -> None:
    """Lets Python load the build without a compiler. A build for which that fails still serves C programs."""
    if (made.include_dirs[0] / "ggml.h").exists() and os.access(made.folder, os.W_OK):
        from llamaroll.native import declarations

        try:
            declarations.bundle(made)
        except LlamarollError as error:
            click.echo(f"Python may not be able to load this build: {error}", err=True)


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.0f} MB"


@click.command()
@click.option("--prune", is_flag=True, help="Remove old builds and object files, and what killed runs left.")
@click.option("--keep", type=click.IntRange(0), default=3, show_default=True, help="How many builds --prune keeps.")
@click.option("--clear", is_flag=True, help="Remove everything: builds, object files, sources, models and proofs.")
def cache(prune: bool, keep: int, clear: bool) -> None:
    """List the cached builds, or prune them."""
    from llamaroll.build import cache as contents

    if prune or clear:
        removed = list(contents.prune(keep=keep, everything=clear))
        click.echo(f"Removed {len(removed)} items, {_megabytes(sum(size for _, size in removed))}.")
    for item in contents.builds():
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(item.used))
        click.echo(f"{item.path.name}  {used}  {_megabytes(item.size):>7}  {item.title}")
    parts = ", ".join(f"{part} {_megabytes(size)}" for part, size in contents.totals().items() if size)
    click.echo(f"{_places.cache()}: {parts or 'empty'}")


@click.command()
@click.argument("names", nargs=-1)
@click.option("-o", "--out", type=click.Path(file_okay=False, path_type=Path), default="models", show_default=True)
@base_option
@click.option("--seed", type=click.IntRange(0), default=1, show_default=True, help="For the tiny models' weights.")
@click.option(
    "--type", "kind", type=click.Choice(["f32", "q8_0"], case_sensitive=False), default="f32", show_default=True
)
def models(names: tuple[str, ...], out: Path, base: str | None, seed: int, kind: str) -> None:
    """Write test models as GGUF files.

    NAMES are architectures, `tiny` for all of those, and smollm2, talking-hybrid, talking-drafter and talking-large,
    which download 270 MB of real weights. The default is `tiny smollm2`.
    """
    from llamaroll.models import smollm, tiny
    from llamaroll.models.architectures import KEYS

    version = bases.get(base).version
    wanted: list[str] = []
    for name in map(str.lower, names or ("tiny", "smollm2")):
        wanted += (tiny.known_to(version) or KEYS) if name == "tiny" else tiny.named([name], also=smollm.NAMES)
    for name in dict.fromkeys(wanted):
        path = out / f"{name}-{kind}.gguf"
        if name in smollm.NAMES:
            smollm.write(path, name, quantized=kind != "f32")
        else:
            tiny.write(path, name, version, seed=seed, quantized=kind != "f32")
        click.echo(path)


COMMANDS = (build, cache, models)

"""The models command."""

from pathlib import Path

import click

from llamaroll.cli.common import NEW_FOLDER, base_option, one_of
from llamaroll.models import smollm, tiny
from llamaroll.models.architectures import KEYS
from llamaroll.source import bases


@click.command()
@click.argument("names", nargs=-1)
@click.option("-o", "--out", type=NEW_FOLDER, default="models", show_default=True)
@base_option
@click.option("--seed", type=click.IntRange(0), default=1, show_default=True, help="For the tiny models' weights.")
@click.option("--type", "kind", type=one_of("f32", "q8_0"), default="f32", show_default=True)
def models(names: tuple[str, ...], out: Path, base: str | None, seed: int, kind: str) -> None:
    """Write test models as GGUF files.

    NAMES are architectures, `tiny` for all of those, and smollm2, talking-hybrid, talking-drafter and talking-large,
    which download 270 MB of real weights. The default is `tiny smollm2`.
    """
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

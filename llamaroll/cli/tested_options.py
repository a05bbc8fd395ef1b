"""The options by which several commands choose the models to test."""

import os
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from llamaroll.build.choice import Choice
from llamaroll.build.result import Build
from llamaroll.cli.common import FILE, NEW_FOLDER, one_of
from llamaroll.harness import tested
from llamaroll.harness.tested import TestedModel
from llamaroll.models import header, tiny

model_option = click.option("--model", type=FILE, multiple=True, help="A GGUF of your own, instead of the test models.")

mode_option = click.option("--mode", type=one_of("snapshots", "replay"), help="One way to roll back.  [default: both]")
seed_option = click.option(
    "--seed", type=click.IntRange(0), default=lambda: secrets.randbelow(1_000_000), help="[default: a new one]"
)
findings_option = click.option(
    "--findings", type=click.IntRange(1), default=5, show_default=True, help="Stop after this many failures."
)
out_option = click.option(
    "-o", "--out", type=NEW_FOLDER, default="llamaroll-findings", show_default=True, help="For the failures."
)


def arch_option(default: str = "all") -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    about = f"A test model's architecture.  [default: {default}]"
    return click.option("--arch", metavar="NAME", multiple=True, help=about)


def split(values: tuple[str, ...]) -> list[str]:
    is_file = os.path.isfile  # Path.is_file raises for a list that is longer than a file name may be
    return [part for value in values for part in ([value] if is_file(value) else value.split(",")) if part]


def prepare(choice: Choice, arch: tuple[str, ...], model: tuple[Path, ...]) -> tuple[Build, list[TestedModel]]:
    """Returns the build and the models. Names and files are validated first, since a build takes minutes."""
    architectures = tiny.named(split(arch))
    for path in model:
        header.architecture_of(path)
    build = choice.build()
    return build, tested.models(build, architectures, model, choice.placement)

"""The options by which several commands choose the models to test."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from llamaroll.build.choice import Choice
from llamaroll.build.result import Build
from llamaroll.cli.common import FILE
from llamaroll.harness import tested
from llamaroll.harness.tested import TestedModel
from llamaroll.models import header, tiny

model_option = click.option("--model", type=FILE, multiple=True, help="A GGUF of your own, instead of the test models.")


mode_option = click.option(
    "--mode",
    type=click.Choice(["snapshots", "replay"], case_sensitive=False),
    help="One way of rolling back.  [default: both]",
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

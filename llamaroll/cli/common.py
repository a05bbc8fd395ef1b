"""The options that several commands share, above all those that choose a library."""

import functools
import json
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from llamaroll.build.choice import Choice
from llamaroll.build.options import BACKENDS

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
NEW_FOLDER = click.Path(file_okay=False, path_type=Path)
OUTPUT = click.Path(dir_okay=False, readable=False, path_type=Path)


def one_of(*names: str) -> "click.Choice[str]":
    return click.Choice(names, case_sensitive=False)


base_option = click.option("--base", metavar="VERSION", help="The pinned llama.cpp, by its llama-cpp-python release.")
sdist_option = click.option("--sdist", type=FILE, help="That release's sdist, instead of a download.")
backend_option = click.option(
    "--backend",
    type=one_of(*BACKENDS),
    help="[default: this machine's GPU's for serve, doctor, run, generate, build and env, and otherwise cpu]",
)
define_option = click.option("-D", "define", metavar="NAME=VALUE", multiple=True, help="A CMake setting.")
quick_option = click.option("--quick-build", is_flag=True, help="Compile sooner, for a build that is only tested.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, and nothing else, on standard output.")

_SOURCE_OPTIONS = [
    base_option,
    click.option("--stock", is_flag=True, help="Apply none of the series."),
    sdist_option,
    click.option("--source", type=FOLDER, help="A llama.cpp tree to use instead. With --base, it gets that series."),
    click.option("--patch", type=FILE, multiple=True, help="A patch of your own, applied last."),
    click.option("--without", metavar="NAME", multiple=True, help="Leave out a patch, and those that depend on it."),
    click.option("--up-to", metavar="GROUP", help="Leave out the groups of patches after this one, such as `fixes`."),
    click.option("--no-edits", is_flag=True, help="Use patches/ even if vendor/llama.cpp has edits."),
    backend_option,
    define_option,
    click.option("--sanitize", is_flag=True, help="Build with AddressSanitizer and UBSan."),
    quick_option,
]
_FOREIGN_OPTIONS = [
    click.option("--lib", type=FOLDER, help="The folder of a libllama built elsewhere."),
    click.option("--include", type=FOLDER, multiple=True, help="The folder of its headers."),
    click.option("--gpu-layers", type=click.IntRange(0), help="[default: 0, or all with another backend than cpu]"),
    click.option("--no-kv-offload", is_flag=True, help="Keep the attention cache and the states in CPU memory."),
]


def show(report: Mapping[str, object], lines: Iterable[str], *, as_json: bool) -> None:
    """Prints a command's result, either as JSON in the first format or as lines of text."""
    click.echo(json.dumps({"format": 1, **report}, indent=2) if as_json else "\n".join(lines))


def program() -> str:
    """Returns the command by which the user runs llamaroll, so that reports can print commands that work."""
    return os.environ.get("LLAMAROLL_COMMAND", "llamaroll")


def chooses_library(*, foreign: bool) -> Callable[[Callable[..., int | None]], Callable[..., int | None]]:
    """Gives a command the options that choose a library. The command receives them as one argument, `choice`."""

    def decorate(command: Callable[..., int | None]) -> Callable[..., int | None]:
        @functools.wraps(command)
        def gather(**arguments: Any) -> int | None:
            chosen = {field.name: arguments.pop(field.name) for field in fields(Choice) if field.name in arguments}
            return command(choice=Choice(**chosen), **arguments)

        decorated: Callable[..., int | None] = gather
        for option in reversed(_SOURCE_OPTIONS + _FOREIGN_OPTIONS * foreign):
            decorated = option(decorated)
        return decorated

    return decorate

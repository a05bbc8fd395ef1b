"""What the commands share: the options that choose a library."""

import functools
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import click

from llamaroll._errors import LlamarollError
from llamaroll._progress import progress
from llamaroll.build import builder
from llamaroll.build.options import BACKENDS, Options
from llamaroll.build.result import Build
from llamaroll.source import recipe
from llamaroll.source.recipe import Recipe

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
OUTPUT = click.Path(dir_okay=False, path_type=Path)

base_option = click.option("--base", metavar="VERSION", help="The pinned llama.cpp, by its llama-cpp-python release.")
sdist_option = click.option("--sdist", type=FILE, help="That release's sdist, instead of a download.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, and nothing else, on standard output.")

_SOURCE_OPTIONS = [
    base_option,
    click.option("--stock", is_flag=True, help="Apply none of the series."),
    sdist_option,
    click.option("--source", type=FOLDER, help="A llama.cpp tree to use instead. With --base, it gets that series."),
    click.option("--patch", type=FILE, multiple=True, help="A patch of your own, applied last."),
    click.option("--without", metavar="NAME", multiple=True, help="Leave out a patch, and those that depend on it."),
    click.option("--no-edits", is_flag=True, help="Use patches/ even if vendor/llama.cpp has edits."),
    click.option("--backend", type=click.Choice(list(BACKENDS), case_sensitive=False), help="[default: cpu]"),
    click.option("-D", "define", metavar="NAME=VALUE", multiple=True, help="A CMake setting."),
    click.option("--sanitize", is_flag=True, help="Build with AddressSanitizer and UBSan."),
]
_FOREIGN_OPTIONS = [
    click.option("--lib", type=FOLDER, help="The folder of a libllama built elsewhere."),
    click.option("--include", type=FOLDER, multiple=True, help="The folder of its headers."),
    click.option("--gpu-layers", type=click.IntRange(0), help="[default: 0, or all with a GPU backend]"),
]
_ALL_LAYERS = 9999


def program() -> str:
    """How the user runs llamaroll, for the commands that reports print."""
    return os.environ.get("LLAMAROLL_COMMAND", "llamaroll")


def compile_(source: Recipe, options: Options | None = None, *, quiet: bool = False) -> Build:
    with progress("Compiling") as report:
        return builder.build(source, options or Options(), report, quiet=quiet)


@dataclass(frozen=True)
class Choice:
    """The library that the user chose. Each field is an option."""

    base: str | None = None
    stock: bool = False
    sdist: Path | None = None
    source: Path | None = None
    patch: tuple[Path, ...] = ()
    without: tuple[str, ...] = ()
    no_edits: bool = False
    backend: str | None = None
    define: tuple[str, ...] = ()
    sanitize: bool = False
    lib: Path | None = None
    include: tuple[Path, ...] = ()
    gpu_layers: int | None = None

    def words(self) -> list[str]:
        """The options again, for a command that repeats a run."""
        words = []
        for name, value in vars(self).items():
            flag = "-D" if name == "define" else "--" + name.replace("_", "-")
            if value is True:
                words.append(flag)
            elif value is not False and value is not None:
                words += [
                    word for item in (value if isinstance(value, tuple) else [value]) for word in (flag, str(item))
                ]
        return words

    @property
    def layers(self) -> int:
        return self.gpu_layers if self.gpu_layers is not None else 0 if self.backend in (None, "cpu") else _ALL_LAYERS

    def build(self, programs: tuple[str, ...] = ()) -> Build:
        if self.lib or self.include:
            if not (self.lib and self.include):
                raise LlamarollError("--lib and --include go together. Pass both.")
            if self != Choice(lib=self.lib, include=self.include, gpu_layers=self.gpu_layers):
                raise LlamarollError("--lib takes a library as it is. Leave out the options that shape a build.")
            return Build.foreign(self.lib, list(self.include))
        for define in self.define:
            if not re.match(r"[\w.-]+(:\w+)?=", define):
                raise LlamarollError(f"-D {define} is not a CMake setting. Write -D NAME=VALUE.")
        if self.gpu_layers and self.backend in (None, "cpu") and not self.define:
            raise LlamarollError("--gpu-layers needs a GPU build. Add --backend cuda, vulkan or metal.")
        defines = {name.partition(":")[0]: value for name, _, value in (item.partition("=") for item in self.define)}
        options = Options(self.backend or "cpu", defines, self.sanitize, programs)
        options.machine()  # a missing compiler should not wait for a download
        source = recipe.choose(
            base=self.base,
            stock=self.stock,
            sdist=self.sdist,
            folder=self.source,
            patch_files=self.patch,
            without=self.without,
            edits=not self.no_edits,
        )
        return compile_(source, options)


def chooses_library(*, foreign: bool) -> Callable[[Callable[..., int | None]], Callable[..., int | None]]:
    """Give a command the library options, which it receives as one `choice`."""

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

"""Turns what a user asks for into a build. The command line, `llamaroll.load` and the drop-in all use this."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from llamaroll._errors import LlamarollError, unknown
from llamaroll._progress import progress
from llamaroll.build import builder, bundled
from llamaroll.build.options import BACKENDS, RPC_SERVER, Options
from llamaroll.build.placement import ALL_LAYERS, Placement
from llamaroll.build.result import Build
from llamaroll.source import recipe
from llamaroll.source.recipe import Recipe


def compile_(source: Recipe, options: Options | None = None, *, notice: str = "") -> Build:
    """Builds a recipe, and shows a progress bar while it compiles."""
    with progress("Compiling llama.cpp") as report:
        return builder.build(source, options or Options(), report, notice=notice)


@dataclass(frozen=True)
class Choice:
    """The library that the user chose. Each field is an option of the command line."""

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
    up_to: str | None = None
    no_kv_offload: bool = False
    quick_build: bool = False

    def words(self) -> list[str]:
        """Returns the options as they are typed, for a command that repeats a run."""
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
    def placement(self) -> Placement:
        usual = 0 if self.backend in (None, "cpu") else ALL_LAYERS
        return Placement(usual if self.gpu_layers is None else self.gpu_layers, not self.no_kv_offload)

    def without_offload(self) -> "Choice":
        """Returns the choice without the options that say how the library is run."""
        return replace(self, gpu_layers=None, no_kv_offload=False)

    def options(self, programs: tuple[str, ...] = ()) -> Options:
        """Returns how to compile the chosen library. `programs` are further CMake targets."""
        for define in self.define:
            if not re.match(r"[\w.-]+(:\w+)?=", define):
                raise LlamarollError(f"-D {define} is not a CMake setting. Write -D NAME=VALUE.")
        if self.gpu_layers and self.backend in (None, "cpu") and not self.define:
            raise LlamarollError("--gpu-layers needs a GPU build. Add --backend cuda, vulkan, metal or rpc.")
        defines = {name.partition(":")[0]: value for name, _, value in (item.partition("=") for item in self.define)}
        # The checks of llama-server use the RPC server as their GPU.
        programs += (RPC_SERVER,) * (self.backend == "rpc" or (self.quick_build and "llama-server" in programs))
        return Options(self.backend or "cpu", defines, self.sanitize, programs, self.quick_build)

    def prebuilt(self, programs: tuple[str, ...] = ()) -> Build | None:
        """Returns the wheel's build, unless this choice asks for something that it lacks."""
        if not (ready := bundled.build()):
            return None
        if self.backend == "cuda":
            ready = bundled.with_cuda(ready) or ready
        fits = self.base in (None, ready.base) and self.backend in (None, "cpu", ready.backend)
        plain = replace(self.without_offload(), base=None, backend=None, no_edits=False) == Choice()
        has_programs = set(programs) <= {*ready.manifest["options"]["targets"], "mtmd", "llama-common"}
        return replace(ready, backend=self.backend or "cpu") if fits and plain and has_programs else None

    def or_better(self, programs: tuple[str, ...] = ()) -> "Choice":
        """Returns the choice without --quick-build, if the fully optimised build is there already.

        Benchmarks and checks do not ask this. They compare builds of one kind, and need a quick build's RPC server.
        """
        full = replace(self, quick_build=False)
        if not self.quick_build or self.lib:
            return self
        is_there = full.prebuilt(programs) or (
            any(builder.cached()) and builder.find(self.recipe(), full.options(programs))
        )
        return full if is_there else self

    def build(self, programs: tuple[str, ...] = (), *, notice: str = "") -> Build:
        """Returns the chosen library, and compiles it if need be, after printing the `notice`.

        `programs` are further CMake targets.
        """
        if self.backend not in (None, *BACKENDS):
            raise unknown("backend", str(self.backend), BACKENDS)
        if self.no_kv_offload and not self.placement.gpu_layers:
            raise LlamarollError("--no-kv-offload needs offloaded layers. Add a --backend, and layers for it.")
        if self.lib or self.include:
            if not (self.lib and self.include):
                raise LlamarollError("--lib and --include go together. Pass both.")
            if self.without_offload() != Choice(lib=self.lib, include=self.include, backend=self.backend):
                raise LlamarollError("--lib takes a library as it is. Leave out the options that shape a build.")
            return Build.foreign(self.lib, list(self.include), self.backend or "cpu")
        options = self.options(programs)
        if ready := self.prebuilt(programs):
            return ready
        if not any(builder.cached()):
            options.machine()  # This reports a missing compiler before any download starts.
        return compile_(self.recipe(), options, notice=notice)

    def recipe(self) -> Recipe:
        return recipe.choose(
            base=self.base,
            stock=self.stock,
            sdist=self.sdist,
            folder=self.source,
            patch_files=self.patch,
            without=self.without,
            up_to=self.up_to,
            edits=not self.no_edits,
        )

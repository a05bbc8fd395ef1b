"""The run command."""

import os
import re
import shutil
import signal

import click

from llamaroll._errors import LlamarollError
from llamaroll.build import bundled
from llamaroll.build.choice import Choice
from llamaroll.build.gpu import with_gpu
from llamaroll.build.options import TOOLS, USUAL_TOOLS
from llamaroll.build.result import Build
from llamaroll.cli.common import chooses_library


def settings_of(build: Build) -> dict[str, str]:
    if os.pathsep in str(build.folder):
        raise LlamarollError(
            f"a search path cannot hold {build.folder}. Move LLAMAROLL_CACHE to a folder with no colon."
        )
    path = os.pathsep.join(filter(None, [str(build.bin_dir), os.environ.get("PATH")]))
    # llama-cpp-python loads its library from LLAMA_CPP_LIB_PATH, and so does `llamaroll.load`.
    return {"PATH": path, **build.search_path(), "LLAMA_CPP_LIB_PATH": str(build.lib_dir)}


def start(build: Build, command: tuple[str, ...]) -> None:
    """Replaces this process with the program."""
    settings = bundled.inherited_environment() | settings_of(build)
    # Python ignores these signals, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, settings)
    except OSError as error:
        tools = ", ".join(USUAL_TOOLS)
        raise LlamarollError(f"cannot run {command[0]}: {error.strerror}. The usual tools are {tools}.") from None


def _targets(choice: Choice, name: str) -> tuple[str, ...]:
    """A name such as llama-swap is no tool of llama.cpp's, so the tree is asked about those that are not usual."""
    if name in USUAL_TOOLS:
        return TOOLS if name in TOOLS else (name,)
    # A wheel may have no git to ask with, and a program on the path needs none.
    if not re.fullmatch(r"(llama|ggml)-[\w-]+", name) or (bundled.build() and shutil.which(name)):
        return ()
    tree, pattern = choice.recipe().tree(), rf"(set\(TARGET|add_executable\() *{name}[ )]"
    return (name,) if tree.repo.ask("grep", "-lE", pattern, tree.id, "--", "*/CMakeLists.txt") else ()


@click.command(context_settings={"allow_interspersed_args": False})
@chooses_library(foreign=False)
@click.argument("command", metavar="-- PROGRAM [ARGUMENT]...", nargs=-1, required=True)
def run(choice: Choice, command: tuple[str, ...]) -> None:
    """Run any of llama.cpp's tools, such as llama-cli, or another program with the patched library in its path."""
    programs = _targets(choice, command[0])
    start(with_gpu(choice, programs).build(programs), command)

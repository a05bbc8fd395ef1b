"""The run command."""

import os
import signal

import click

from llamaroll._errors import LlamarollError
from llamaroll.build.choice import Choice
from llamaroll.build.options import TOOLS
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


@click.command(context_settings={"allow_interspersed_args": False})
@chooses_library(foreign=False)
@click.argument("command", metavar="-- PROGRAM [ARGUMENT]...", nargs=-1, required=True)
def run(choice: Choice, command: tuple[str, ...]) -> None:
    """Run a patched tool, such as llama-server, or any program with the patched library first in its path."""
    settings = settings_of(choice.build(TOOLS if command[0] in TOOLS else ()))
    # Python ignores these signals, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, os.environ | settings)
    except OSError as error:
        raise LlamarollError(f"cannot run {command[0]}: {error.strerror}. The tools are {', '.join(TOOLS)}.") from None

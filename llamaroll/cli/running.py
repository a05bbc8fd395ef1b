"""Commands that put the patched library to use: run and env."""

import os
import shlex
import signal

import click

from llamaroll._errors import LlamarollError
from llamaroll.build.options import TOOLS
from llamaroll.build.result import Build
from llamaroll.cli.common import Choice, chooses_library


def _settings(build: Build) -> dict[str, str]:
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
    settings = _settings(choice.build(TOOLS if command[0] in TOOLS else ()))
    # Python ignores these signals, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, os.environ | settings)
    except OSError as error:
        raise LlamarollError(f"cannot run {command[0]}: {error.strerror}. The tools are {', '.join(TOOLS)}.") from None


@click.command()
@chooses_library(foreign=False)
@click.option("--tools", is_flag=True, help="Build the tools too, so that they are on the path.")
def env(choice: Choice, tools: bool) -> None:
    """Print the settings of `run` for a shell: eval "$(llamaroll env)"."""
    for name, value in _settings(choice.build(TOOLS if tools else ())).items():
        click.echo(f"export {name}={shlex.quote(value)}")


COMMANDS = (run, env)

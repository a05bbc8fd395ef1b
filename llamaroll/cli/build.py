"""The build command."""

import json
import os

import click

from llamaroll._errors import LlamarollError
from llamaroll.build.choice import Choice
from llamaroll.build.gpu import with_gpu
from llamaroll.build.options import USUAL_TOOLS
from llamaroll.build.result import Build
from llamaroll.cli.common import chooses_library, json_option


@click.command()
@chooses_library(foreign=False)
@click.option("--tools", is_flag=True, help=f"Also build {', '.join(USUAL_TOOLS)}.")
@click.option("--no-chat", is_flag=True, help="Leave out the part with which Python renders chat templates.")
@json_option
def build(choice: Choice, tools: bool, no_chat: bool, as_json: bool) -> None:
    """Build libllama, tuned for this CPU and GPU, into a relocatable folder."""
    programs = USUAL_TOOLS if tools else ()
    made = with_gpu(choice, programs).build(programs)
    _bundle_binding(made, chat=not no_chat and bool(made.base))
    if as_json:
        folders = {"lib_dir": made.lib_dir, "include_dir": made.include_dirs[0], "bin_dir": made.bin_dir}
        click.echo(json.dumps({**folders, "patches": made.patches}, indent=2, default=str))
    else:
        click.echo(f"{made.title}: {made.folder}")


def _bundle_binding(made: Build, *, chat: bool) -> None:
    """Lets Python load the build without a compiler. A build for which that fails still serves C programs."""
    if (made.include_dirs[0] / "ggml.h").exists() and os.access(made.folder, os.W_OK):
        from llamaroll.native import common_build, declarations

        try:
            declarations.bundle(made)
            if chat:
                common_build.bundle(made)
        except LlamarollError as error:
            click.echo(f"Python may not be able to load this build: {error}", err=True)

"""The env command."""

import os
import shlex

import click

from llamaroll.build import bundled
from llamaroll.build.choice import Choice
from llamaroll.build.gpu import with_gpu
from llamaroll.build.options import USUAL_TOOLS
from llamaroll.cli.common import chooses_library
from llamaroll.cli.run import settings_of


@click.command()
@chooses_library(foreign=False)
@click.option("--tools", is_flag=True, help="Build the tools too, so that they are on the path.")
def env(choice: Choice, tools: bool) -> None:
    """Print the settings of `run` for a shell: eval "$(llamaroll env)"."""
    programs = USUAL_TOOLS if tools else ()
    settings = settings_of(with_gpu(choice, programs).build(programs))
    for name in os.environ.keys() - bundled.inherited_environment().keys():
        click.echo(f"unset {name}")
    for name, value in settings.items():
        click.echo(f"export {name}={shlex.quote(value)}")

"""The env command."""

import shlex

import click

from llamaroll.build.choice import Choice
from llamaroll.build.options import USUAL_TOOLS
from llamaroll.cli.common import chooses_library
from llamaroll.cli.run import settings_of


@click.command()
@chooses_library(foreign=False)
@click.option("--tools", is_flag=True, help="Build the tools too, so that they are on the path.")
def env(choice: Choice, tools: bool) -> None:
    """Print the settings of `run` for a shell: eval "$(llamaroll env)"."""
    for name, value in settings_of(choice.build(USUAL_TOOLS if tools else ())).items():
        click.echo(f"export {name}={shlex.quote(value)}")

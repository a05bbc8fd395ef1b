"""The command line. Each command has the module of its name, which is imported only when the command runs."""

import errno
import importlib
import logging
import signal
import sys
from types import FrameType

import click

from llamaroll._errors import LlamarollError, unknown

_COMMANDS = {
    "Commands": {
        "serve": "Serve a model from a file or from Hugging Face.",
        "doctor": "Tell whether a model rolls back exactly, and how to serve it.",
        "run": "Run llama-server, another tool, or any program on the patched library.",
        "generate": "Generate text with a model.",
        "check": "Run the rollback scenarios on every architecture.",
        "apply": "Give your own llama.cpp tree the fixes that it needs.",
        "bench": "Measure speed, memory and the reuse of prompts.",
        "build": "Build the library and the tools.",
        "env": "Print the settings of `run` for a shell.",
        "cache": "List the cached builds, or prune them.",
    },
    "Commands for maintainers": {
        "fuzz": "Look for bugs in a library with random steps.",
        "fuzz-server": "Look for bugs in llama-server with random requests.",
        "repro": "Write a scenario as a C program, for a bug report.",
        "count": "Count the work in the graph of a speculative round.",
        "models": "Write test models as GGUF files.",
        "patches": "List the patches.",
        "source": "Check out the patched llama.cpp for editing.",
        "export": "Write the edited commits back to patches/.",
        "prove": "Show that each patch is needed.",
        "rebase": "Carry the series to another llama.cpp.",
        "send": "Prepare fixes, with their tests, for upstream.",
    },
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for names in _COMMANDS.values() for name in names]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in (names := self.list_commands(ctx)):
            raise unknown("command", cmd_name, names)
        name = cmd_name.replace("-", "_")
        command: click.Command = getattr(importlib.import_module(f"{__name__}.{name}"), name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for heading, commands in _COMMANDS.items():
            with formatter.section(heading):
                formatter.write_dl([(name.ljust(11), about) for name, about in commands.items()])


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.option("-v", "--verbose", is_flag=True, help="Show each patch that is applied, and each program that is run.")
@click.version_option(package_name="llamaroll")
def llamaroll(verbose: bool) -> None:
    """Build llama.cpp with exact rollback for recurrent models, and prove it.

    Exit status: 0 when all is well, 1 when a check fails, 2 for misuse or a broken environment.
    """
    logging.getLogger("llamaroll").setLevel(logging.DEBUG if verbose else logging.INFO)
    logging.getLogger("llamaroll.llama").setLevel(logging.INFO if verbose else logging.ERROR)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr)  # A progress bar replaces sys.stderr, so it is not kept.


def _terminated(number: int, _: FrameType | None) -> None:
    sys.exit(128 + number)


def _explain(error: OSError) -> str:
    place = f" ({error.filename})" if error.filename else ""
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"the disk is full{place}. Free some space (`llamaroll cache --prune`), or move LLAMAROLL_CACHE."
    return f"{error.strerror or error}{place}. Check that path, and LLAMAROLL_CACHE if it lies there."


def main() -> None:
    run_command(llamaroll, "llamaroll")


def run_command(command: click.Command, name: str) -> None:
    """Runs a command, turns each of its errors into one line, and exits with its status."""
    logging.getLogger("llamaroll").addHandler(_Notices())
    logging.getLogger("unearth").addHandler(logging.NullHandler())
    signal.signal(signal.SIGTERM, _terminated)
    try:
        sys.exit(command.main(prog_name=name, standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(2)
    except click.ClickException as error:
        message = f"{error.format_message().rstrip('.')}. See --help."
    except (click.Abort, KeyboardInterrupt):
        click.echo("Interrupted.", err=True)
        sys.exit(130)
    except LlamarollError as error:
        message = str(error)
    except OSError as error:
        message = _explain(error)
    line = "".join(character if character.isprintable() else " " for character in message)
    click.echo(f"error: {line}", err=True)
    sys.exit(2)

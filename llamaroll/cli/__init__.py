"""The command line. Commands import their work when they run, so that --help and an idle build stay quick."""

import errno
import logging
import signal
import sys
from types import FrameType

import click

from llamaroll._errors import LlamarollError
from llamaroll.cli import (
    benchmarking,
    building,
    checking,
    counting,
    diagnosing,
    generate,
    patching,
    running,
    sending,
    server_fuzzing,
)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.option("-v", "--verbose", is_flag=True, help="Show each program that is run.")
@click.version_option(package_name="llamaroll")
def llamaroll(verbose: bool) -> None:
    """Build llama.cpp with exact rollback for recurrent models, and prove it.

    Exit status: 0 when all is well, 1 when a check fails, 2 for misuse or a broken environment.
    """
    logging.getLogger("llamaroll").setLevel(logging.DEBUG if verbose else logging.INFO)
    logging.getLogger("llamaroll.llama").setLevel(logging.INFO if verbose else logging.ERROR)


for _module in (
    building,
    checking,
    diagnosing,
    server_fuzzing,
    patching,
    benchmarking,
    counting,
    running,
    generate,
    sending,
):
    for _command in _module.COMMANDS:
        llamaroll.add_command(_command)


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

"""Runs the checks that the changes since a revision can affect."""

import argparse
import shlex
import subprocess
import sys
from collections.abc import Callable

import changes
from changes import Step

from llamaroll import _places
from llamaroll._errors import LlamarollError
from llamaroll.source import vendor


def typed(step: Step) -> str:
    return shlex.join(["scripts/llamaroll", *step.words]) if step.words else "scripts/test"


def execute(step: Step) -> int:
    command = ["llamaroll", *step.words] if step.words else ["pytest"]
    return subprocess.run([sys.executable, "-m", *command], cwd=_places.checkout()).returncode


def run(steps: list[Step], execute: Callable[[Step], int]) -> int:
    """Runs the steps that need no other backend, and returns the exit status."""
    failed = []
    for step in (step for step in steps if not step.backend):
        print(f"\n== {typed(step)}", flush=True)
        if execute(step):
            failed.append(step)
    for step in failed:
        print(f"FAILED: {typed(step)}")
    for step in (step for step in steps if step.backend):
        print(f"NOT PROVED HERE, since it needs --backend {step.backend}: {typed(step)}")
    return int(bool(failed))


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/test", description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--changed", nargs="?", metavar="REV", help="default: the uncommitted changes, or else the last commit"
    )
    parser.add_argument("--dry-run", action="store_true", help="print the plan, and run nothing")
    options = parser.parse_args()
    tree = vendor.require()
    if tree.base and tree.edited():
        raise LlamarollError(f"{tree.folder} has edits, which no proof would see. Run `llamaroll export` first.")
    root = _places.patches().parent
    revision = options.changed or changes.default_revision(root)
    steps = changes.plan(root, revision)
    print(f"The changes since {revision} call for {'these steps:' if steps else 'no check.'}")
    for step in steps:
        print(f"  {typed(step)}  # {step.why}")
    return 0 if options.dry_run else run(steps, execute)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except LlamarollError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)

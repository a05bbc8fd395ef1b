"""Runs the checks that the changes since a revision can affect, within a time limit."""

import argparse
import shlex
import subprocess
import sys
import time
from collections.abc import Callable

import changes
from changes import Step

from llamaroll import _places
from llamaroll._errors import LlamarollError
from llamaroll.source import vendor

INCOMPLETE = 3


def typed(step: Step) -> str:
    return shlex.join(["scripts/llamaroll", *step.words]) if step.words else "scripts/test"


def execute(step: Step) -> int:
    command = ["llamaroll", *step.words] if step.words else ["pytest"]
    return subprocess.run([sys.executable, "-m", *command], cwd=_places.checkout()).returncode


def run_within(steps: list[Step], minutes: float, execute: Callable[[Step], int], clock: Callable[[], float]) -> int:
    """Starts each step that can end within the limit, and returns the exit status. `clock` gives seconds."""
    started, ran, failed, left_out = clock(), [], [], []
    for step in (step for step in steps if not step.backend):
        if (clock() - started) / 60 + step.cost(ran) > minutes:
            left_out.append(step)
            continue
        print(f"\n== {typed(step)}", flush=True)
        ran.append(step)
        before = clock()
        if execute(step):
            failed.append(step)
        print(f"== That took {clock() - before:.0f} s.", flush=True)
    print(f"\nRan {len(ran)} of {len(steps)} steps in {(clock() - started) / 60:.1f} minutes.")
    for step in failed:
        print(f"FAILED: {typed(step)}")
    for step in (step for step in steps if step.backend):
        print(f"NOT PROVED HERE, since it needs --backend {step.backend}: {typed(step)}")
    for step in left_out:
        print(f"NOT RUN{'' if step.required else ' (optional)'}: {typed(step)}")
    if left_out:
        print(f"Those might not end within {minutes:g} minutes. Raise --minutes, or run again: proofs are cached.")
    return 1 if failed else INCOMPLETE if any(step.required for step in left_out) else 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/test", description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--changed", nargs="?", metavar="REV", help="default: the uncommitted changes, or else the last commit"
    )
    parser.add_argument("--dry-run", action="store_true", help="print the plan, and run nothing")
    parser.add_argument("--minutes", type=float, default=15, help="start no step that might end later (default: 15)")
    options = parser.parse_args()
    tree = vendor.require()
    if tree.base and tree.edited():
        raise LlamarollError(f"{tree.folder} has edits, which no proof would see. Run `llamaroll export` first.")
    root = _places.patches().parent
    revision = options.changed or changes.default_revision(root)
    steps = changes.plan(root, revision)
    print(f"The changes since {revision} call for {'these steps:' if steps else 'no check.'}")
    for i, step in enumerate(steps):
        why = step.why if step.required else f"optional: {step.why}"
        cost = "not run here" if step.backend else f"up to {step.cost(steps[:i]):g} min"
        print(f"  {typed(step)}  # {why}; {cost}")
    return 0 if options.dry_run or not steps else run_within(steps, options.minutes, execute, time.monotonic)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except LlamarollError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)

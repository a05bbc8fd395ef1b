"""Writes a fix, with its test and instructions, into a folder."""

import re
from pathlib import Path

import jinja2

from llamaroll import _files
from llamaroll.checks.upstream import cases
from llamaroll.checks.upstream.fixes import Fix
from llamaroll.source.recipe import Recipe

DUTIES = (
    "Say how a language model was used. One wrote these fixes, their explanations and their tests.",
    "Search for an open pull request with the same change. If there is one, join it instead of opening another.",
    "Review every line yourself. Upstream expects an hour for 200 to 400 lines, and that you can explain each line.",
    "Write the issue, the commit message, the pull request and your replies yourself. A model may write none of them.",
    "Give a bug fix a reproducible issue and a regression test, and a pull request of its own.",
    "Keep to one open pull request while you are a new contributor.",
)
"""What upstream's CONTRIBUTING.md and AGENTS.md require of the person who submits a fix."""
SEED = 1
_README = Path(__file__).with_name("README.md.in")


def write(full: Recipe, fix: Fix, folder: Path) -> None:
    """The patches are plain diffs, because upstream refuses a commit message that a model wrote."""
    needs = {f"needs-{number}-{patch.name}.patch": patch.diff for number, patch in enumerate(fix.needs, 1)}
    files = needs | {"fix.patch": fix.patch.diff}
    if fix.test:
        files["test.patch"] = cases.as_patch(full, [fix.test]).diff
    template = jinja2.Template(_README.read_text(), trim_blocks=True, keep_trailing_newline=True)
    files["README.md"] = template.render(
        fix=fix,
        test=fix.test,
        base=full.base,
        reason=re.sub(r"\n\n([\w-]+:.*\n)+\Z", "", fix.patch.message).partition("\n")[2].strip(),
        needs=list(needs),
        duties=DUTIES,
        seed=SEED,
    )
    for name, text in files.items():
        _files.write(folder / name, text)

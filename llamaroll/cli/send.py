"""The send command."""

import json
from pathlib import Path

import click

from llamaroll import _files
from llamaroll._errors import LlamarollError
from llamaroll.build.choice import compile_
from llamaroll.checks.upstream import fixes, submission, verification
from llamaroll.cli.common import NEW_FOLDER, json_option
from llamaroll.source import series


@click.command()
@click.argument("names", metavar="[FIX]...", nargs=-1)
@click.option("-o", "--out", type=NEW_FOLDER, default="upstream", help="Where the folders go. [default: upstream]")
@click.option("--verify", is_flag=True, help="Build each test, and see it fail without its fix and pass with it.")
@json_option
def send(names: tuple[str, ...], out: Path, verify: bool, as_json: bool) -> int:
    """Write a folder for each fix to stock, with a test in llama.cpp's own harness, for you to submit.

    This sends nothing, and writes no post.
    """
    full = fixes.newest()
    chosen = fixes.find(full, [series.name_of(name.rpartition("patches/")[2]) for name in names])
    for fix in chosen:
        if (out / fix.name).exists():
            raise LlamarollError(f"{out / fix.name} exists, and may hold your edits. Remove it, or name another --out.")
    for fix in chosen:
        with _files.staged(out / fix.name) as folder:
            submission.write(full, fix, folder)

    def say(line: str) -> None:
        click.echo(line, err=as_json)

    margin = max((len(fix.name) for fix in chosen), default=0)
    for fix in chosen:
        needs = ", ".join(patch.name for patch in fix.needs)
        test = f"tested on {fix.test.architecture}" if fix.test else f"no test, since {fix.no_test}"
        say(f"{fix.name:{margin}}  {f'needs {needs}' if needs else 'stands alone'}; {test}")
    ready = [fix.name for fix in chosen if fix.test and not fix.needs]
    say(f"\nFolders written to {out}: {len(chosen)}. Fixes that stand alone and have a test: {len(ready)}.\n")

    verdicts = {}
    for verdict in verification.verify(full, chosen, compile_) if verify else ():
        verdicts[verdict.name] = verdict.holds
        say(f"{verdict.name:{margin}}  {'verified' if verdict.holds else 'NOT VERIFIED'}; {verdict}")
        outputs = f"{verdict}\n\n--- without the fix\n{verdict.before.output}\n--- with it\n{verdict.after.output}"
        _files.write(out / verdict.name / ("verified.txt" if verdict.holds else "not-verified.txt"), outputs)
    if verify:
        alone = sum(verdicts[name] for name in ready)
        say(f"\nVerified: {sum(verdicts.values())} of {len(verdicts)}. Of those, {alone} stand alone.\n")

    say("Nothing was sent. llama.cpp's CONTRIBUTING.md requires this of the person who submits a fix:")
    for duty in submission.DUTIES:
        say(f"- {duty}")
    if as_json:
        entries = [
            {
                "name": fix.name,
                "folder": str(out / fix.name),
                "needs": [patch.name for patch in fix.needs],
                "test": fix.test and {"case": fix.test.name, "architecture": fix.test.architecture},
                "no_test": fix.no_test,
                "verified": verdicts.get(fix.name),
            }
            for fix in chosen
        ]
        click.echo(json.dumps({"format": 1, "base": full.base.version, "fixes": entries}, indent=2))
    return int(not all(verdicts.values()))

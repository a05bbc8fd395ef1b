"""The fuzz-server command."""

import shlex
from pathlib import Path
from typing import Any

import click

from llamaroll import _files
from llamaroll._cpus import cores
from llamaroll._errors import LlamarollError, unknown
from llamaroll._progress import progress
from llamaroll.build.choice import Choice
from llamaroll.build.options import TOOLS
from llamaroll.checks.server.fuzz import campaign, draw, episode
from llamaroll.checks.server.probabilities import TOLERANCE
from llamaroll.cli.common import FILE, chooses_library, json_option, program, show
from llamaroll.cli.tested_options import findings_option, out_option, seed_option
from llamaroll.models import tiny

_MOST_PRINTED_REQUESTS = 6


@click.command("fuzz-server")
@chooses_library(foreign=False)
@click.option("--arch", metavar="NAME", multiple=True, help="A test model.  [default: seven kinds]")
@click.option("--use", metavar="FEATURE", multiple=True, help="Always use this feature, such as drafts or lora.")
@click.option("--avoid", metavar="FEATURE", multiple=True, help="Never use this feature.")
@seed_option
@click.option("--requests", type=click.IntRange(1, 10**7), default=2000, show_default=True, help="Send about so many.")
@findings_option
@click.option("--shrink/--no-shrink", default=True, help="Spend up to 20 seconds on shortening each failure.")
@click.option("--jobs", type=click.IntRange(1), help="Servers to test at once.  [default: all cores]")
@click.option("--again", type=FILE, help="Instead, run the episode that an earlier failure saved.")
@out_option
@json_option
def fuzz_server(
    choice: Choice,
    arch: tuple[str, ...],
    use: tuple[str, ...],
    avoid: tuple[str, ...],
    seed: int,
    requests: int,
    findings: int,
    shrink: bool,
    jobs: int | None,
    again: Path | None,
    out: Path,
    as_json: bool,
) -> int:
    """Send llama-server random requests from several clients, and compare each answer with an uncached one."""
    if again:
        return _again(choice, again, as_json)
    if strange := [name for name in (*use, *avoid) if name not in draw.FEATURES]:
        raise unknown("feature", strange[0], draw.FEATURES)
    if both := sorted(set(use) & set(avoid)):
        raise LlamarollError(f"--use and --avoid both name {both[0]}. Leave one of them out.")
    architectures = tiny.named([name.strip() for each in arch for name in each.split(",")]) or campaign.ARCHITECTURES
    build = choice.build(TOOLS)
    click.echo(f"Fuzzing the server of {build.title} with --seed {seed}", err=True)
    reports: list[dict[str, Any]] = []

    def save(finding: campaign.Finding) -> None:
        path, episode = out / f"server-{seed}-{finding.number}.json", finding.episode
        _files.write(path, episode.dumps())
        command = shlex.join([program(), "fuzz-server", *choice.words(), "--again", str(path)])
        sent = [f"wave {number}: {request}" for number, wave in enumerate(episode.waves, 1) for request in wave]
        failure = {"episode": finding.number, "kind": finding.failure.kind, "detail": finding.failure.detail}
        reports.append(failure | {"settings": str(episode.settings), "file": str(path), "command": command})
        shown = sent if len(sent) <= _MOST_PRINTED_REQUESTS else [f"{len(sent)} requests, which the file lists"]
        lines = [f"seed {seed}, episode {finding.number}: {finding.failure}", f"server: {episode.settings}", *shown]
        click.echo("\n  ".join([*lines, f"again: {command}"]), err=as_json)

    with progress("Fuzzing") as bar:
        result = campaign.fuzz(
            build,
            seed=seed,
            requests=requests,
            architectures=architectures,
            use=use,
            avoid=avoid,
            most_findings=findings,
            shrinks=shrink,
            jobs=jobs or cores(),
            on_finding=save,
            progress=bar,
        )
    facts = {"seed": seed, "seconds": result.seconds, "noise": result.noise, "reached": result.reached}
    lines = [
        f"Reached in {result.seconds:.0f} seconds:",
        *(f"{count:10}  {name}" for name, count in sorted(result.reached.items())),
        f"Without the same bits, log-probabilities differ by {result.noise:.1e}; {TOLERANCE:g} is allowed.",
        f"Failures found: {len(reports)}",
    ]
    show({**facts, "requests_by_model": result.requests_by_model, "findings": reports}, lines, as_json=as_json)
    if not reports and not result.reached["requests that reused a prefix"]:
        raise LlamarollError("no request reused a prefix, so the run shows nothing. Give it more --requests.")
    return int(bool(reports))


def _again(choice: Choice, path: Path, as_json: bool) -> int:
    saved = episode.read(path)
    failure = campaign.again(choice.build(TOOLS), saved)
    found = [{"kind": failure.kind, "detail": failure.detail}] if failure else []
    show({"findings": found}, [str(failure or "The episode passes.")], as_json=as_json)
    return int(bool(failure))

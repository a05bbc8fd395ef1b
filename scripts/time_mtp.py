"""Times llama-server's MTP drafts at one depth, with snapshots and with replay. scripts/gpu-check runs this."""

import itertools
import statistics
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import click

from llamaroll import _cpus
from llamaroll._errors import LlamarollError
from llamaroll.bench import measure, pairing
from llamaroll.build.choice import Choice
from llamaroll.build.options import TOOLS
from llamaroll.cli import run_command
from llamaroll.cli.common import FILE, chooses_library
from llamaroll.harness import server_models
from llamaroll.harness.llama_server import Server, serving
from llamaroll.harness.site import Site
from llamaroll.models import header, sized

_SHAPE = "qwen3.5-0.8b"
_PROMPT = "Rivers shape the land over time. Here is how that happens, step by step:"
_TOKENS = 64
_ACCEPTANCE = 0.7
"""The chance of each draft token on a random model, whose own drafts would all be rejected."""


def _seconds(server: Server, prompt: str | list[int], seeds: Iterator[int]) -> float:
    """Times one reply. Each way has the same seed in a turn, and so the same simulated acceptances."""
    reply = server.complete(prompt, _TOKENS, cache_prompt=False, seed=next(seeds))
    return float(reply["timings"]["predicted_ms"]) / 1000


@click.command()
@chooses_library(foreign=True)
@click.option("--depth", type=click.IntRange(1, 16), required=True)
@click.option("--model", type=FILE, help=f"A GGUF with an MTP head.  [default: random weights, shaped as {_SHAPE}]")
@click.option("--tiny", is_flag=True, help="Use a tiny random model, and the fewest turns.")
def time_mtp(choice: Choice, depth: int, model: Path | None, tiny: bool) -> None:
    build, threads = choice.build(TOOLS), _cpus.threads()
    # llama-server would go on without a device, on the CPU.
    site = Site.find(build, choice.placement)
    drafts: list[object] = ["--spec-type", "draft-mtp", "--spec-draft-n-max", depth]
    if model:
        path, about = header.files_of(model)[0], model.name
    else:
        keys = server_models.MTP if tiny else sized.REAL[_SHAPE][1] | {"block_count": 25, "nextn_predict_layers": 1}
        path = server_models.model(build, "qwen35", "target", keys, q4_0=not tiny)
        about = f"Random weights, {'tiny' if tiny else _SHAPE}. Acceptance is simulated, at {_ACCEPTANCE} a token."
        drafts += ["--spec-synth-rates", ",".join(f"{_ACCEPTANCE ** (i + 1):.4f}" for i in range(depth))]
    shared = ["-m", path, "-t", threads, *choice.placement.flags()]
    ways = {"no drafts": [], "snapshots": [*drafts, "--no-gdn-replay"], "replay": [*drafts, "--gdn-replay"]}
    with ExitStack() as stack:
        servers = {way: stack.enter_context(serving(build, *shared, *flags)) for way, flags in ways.items()}
        prompt = _PROMPT if model else [*range(10, 40)]
        turns = {way: partial(_seconds, server, prompt, itertools.count(1)) for way, server in servers.items()}
        for warm_up in turns.values():
            warm_up()
        for way in ("snapshots", "replay"):
            if not servers[way].rounds or f"target = {way}" not in servers[way].log:
                raise LlamarollError(f"llama-server made no MTP drafts with {way}. Use another --model.")
        times = pairing.paired(turns, seconds=0 if tiny else 10)
        click.echo(f"{site.after(measure.hardware(threads))}\n{about}")
        click.echo(f"{f'depth {depth}':12}{'tokens/s':>10}{'over no drafts':>20}{'tokens a round':>16}")
        for way, own in times.items():
            middle, (low, high) = pairing.ratio(times["no drafts"], own)
            kept = 1 + statistics.fmean([accepted for accepted, _ in servers[way].rounds] or [0])
            ratio = f"{middle:.2f} ({low:.2f}-{high:.2f})"
            click.echo(f"{way:12}{_TOKENS / statistics.median(own):10.1f}{ratio:>20}{kept:16.2f}")


if __name__ == "__main__":
    run_command(time_mtp, "scripts/time_mtp.py")

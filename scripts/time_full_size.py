"""Times models of the size that people run on a GPU, against stock. scripts/gpu-check runs this."""

import itertools
import random
import re
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import click

from llamaroll import _cpus
from llamaroll._errors import LlamarollError
from llamaroll.bench import measure
from llamaroll.bench.pairing import paired, ratio
from llamaroll.bench.work import named
from llamaroll.build.choice import Choice
from llamaroll.build.options import TOOLS
from llamaroll.build.result import Build
from llamaroll.cli import run_command
from llamaroll.cli.bench import shared
from llamaroll.cli.common import FILE, chooses_library
from llamaroll.harness import lab, llama_server, server_models
from llamaroll.harness.llama_server import Server, ServerError
from llamaroll.harness.pool import Worker
from llamaroll.models import header, sized
from llamaroll.report import speed

_TINY = "tiny"
_ACCEPTANCE = 0.75
"""The chance of each draft token on a random model, whose own drafts would all be rejected."""
_STOCKS_DEPTH = 3
_CLIENTS = (1, 4)
_QUESTION = "Explain how rivers shape the land over time."
_GIB = 1 << 30
_BESIDE_LAYERS = 2.5 * _GIB
"""A process also keeps the output matrix, the MTP head, its buffers and the driver's context on the device."""
_SERVER_STATES = 50 << 20
"""For each layer, in bytes: the snapshots and the attention cells of four slots on stock."""
_DRAFTER = _GIB
_FEWEST_LAYERS = 4
"""Every fourth layer has attention."""

_shape_option = click.option("--shape", type=click.Choice([*sized.FULL, _TINY]), default=next(iter(sized.FULL)))
_layers_option = click.option("--layers", type=click.IntRange(_FEWEST_LAYERS), help="[default: as many as fit]")


def layers_within(memory: float, shape: sized.Full, *, copies: int, states: int = 0) -> int:
    """Returns how many layers each of so many processes can have. `states` are further bytes for each layer."""
    fitting = int((memory / copies - _BESIDE_LAYERS) / (shape.layer_bytes + states))
    return max(_FEWEST_LAYERS, min(shape.layers, fitting - fitting % _FEWEST_LAYERS))


def _memory(choice: Choice, build: Build) -> int:
    """The bytes of all devices that layers go to. A CPU has none, and so gets the fewest layers."""
    with closing(Worker(build)) as worker:
        return worker.call(lab.device_memory, lab.Subject(Path(), choice.placement))


def _random_model(build: Build, name: str, layers: int) -> tuple[Path, str]:
    if name == _TINY:
        return server_models.model(build, "qwen35", "target", server_models.MTP), "A tiny model with random weights."
    shape = sized.FULL[name]
    about = f"{name} with {layers} of {shape.layers} layers, and random Q4_K_M weights."
    return server_models.full_size(build, shape.architecture, shape.keys_with(layers)), about


@click.group()
def time_full_size() -> None:
    """Time models of a real size against stock."""


@time_full_size.command()
@chooses_library(foreign=True)
@_shape_option
@_layers_option
@click.option("--prefill", type=click.IntRange(1), default=2048, show_default=True)
def rounds(choice: Choice, shape: str, layers: int | None, prefill: int) -> None:
    """Time a replay round of 4, a plain token and a prefill, over stock with rollback off."""
    (stock, ours), threads = shared.both(choice, () if choice.lib else TOOLS), _cpus.threads()
    click.echo(shared.machine(choice, ours, threads))
    if not layers and shape != _TINY:  # Stock and ours take turns, so both hold the model.
        layers = layers_within(_memory(choice, ours), sized.FULL[shape], copies=2)
    path, about = _random_model(ours, shape, layers or 0)
    works = named(["round", "token", f"prefill:{prefill}"], [_STOCKS_DEPTH])
    subject = lab.Subject(path, choice.placement, threads)
    lines = list(measure.measure(stock, ours, subject, works, ["floor", "replay"], seconds=2))
    click.echo("\n".join([about, *speed.table(lines)]))


@dataclass(frozen=True)
class _Drafts:
    name: str
    flags: tuple[object, ...] = ()
    clients: tuple[int, ...] = _CLIENTS


@dataclass(frozen=True)
class Throughput:
    tokens_per_second: float
    """The median over the turns, for all clients together."""
    quartiles: tuple[float, float]
    tokens_a_round: float
    drafted: bool


def throughput(server: Server, *, clients: int, tokens: int, text: bool) -> Throughput:
    """Times clients that each ask for so many tokens at once, after a short prompt of `text` or else of any tokens.

    A card has room for only one server, so the rivals cannot take turns. Every server gets the same seeds, which
    simulated acceptance follows.
    """
    seeds, timings = itertools.count(1), list[dict[str, float]]()

    def ask(seed: int) -> dict[str, float]:
        prompt = f"{seed}. {_QUESTION}" if text else random.Random(seed).choices(range(10, 100), k=16)
        return dict(server.complete(prompt, tokens, cache_prompt=False, seed=seed)["timings"])

    def turn() -> float:
        started = time.perf_counter()
        timings.extend(pool.map(ask, [next(seeds) for _ in range(clients)]))
        return time.perf_counter() - started

    with ThreadPoolExecutor(clients) as pool:
        seconds = paired({"only": turn}, seconds=0)["only"]
    made, kept, drafted = (
        sum(each.get(name, 0) for each in timings[clients:])  # The first turn only warmed up.
        for name in ("predicted_n", "draft_n_accepted", "draft_n")
    )
    return Throughput(*ratio([clients * tokens] * len(seconds), seconds), made / (made - kept), bool(drafted))


@contextmanager
def _server(build: Build, flags: list[object], *, simulated: bool) -> Iterator[Server]:
    """Simulating takes a chance for each draft token. A server that chooses another depth says which, and ends."""

    def start(depth: int) -> Server:
        chances = ["--spec-synth-rates", ",".join(f"{_ACCEPTANCE ** (i + 1):.6f}" for i in range(depth))]
        quiet = {"LLAMA_TRACE": "0"}
        return stack.enter_context(llama_server.serving(build, *flags, *chances * simulated, env=quiet, defaults=True))

    with ExitStack() as stack:
        try:
            server = start(_STOCKS_DEPTH)
        except ServerError as error:
            if not (depth := re.search(r"rates must contain (\d+) values", str(error))):
                raise
            server = start(int(depth[1]))
        yield server


@time_full_size.command()
@chooses_library(foreign=True)
@_shape_option
@_layers_option
@click.option("--model", type=FILE, help="A GGUF with an MTP head, whose own drafts are then verified.")
@click.option("--tokens", type=click.IntRange(8), default=128, show_default=True, help="In each reply.")
def servers(choice: Choice, shape: str, layers: int | None, model: Path | None, tokens: int) -> None:
    """Time llama-server with MTP and with a draft model: stock, stock with -bs, and ours, one after another."""
    (stock, ours), threads = shared.both(choice, TOOLS), _cpus.threads()
    click.echo(shared.machine(choice, ours, threads))
    kinds = [_Drafts("no drafts"), _Drafts("MTP", ("--spec-type", "draft-mtp"))]
    if model:
        path, about = header.files_of(model)[0], model.name
    else:
        if not layers and shape != _TINY:
            layers = layers_within(_memory(choice, ours) - _DRAFTER, sized.FULL[shape], copies=1, states=_SERVER_STATES)
        path, about = _random_model(ours, shape, layers or 0)
        about += f" Acceptance is simulated, at {_ACCEPTANCE} a token."
        if small := _drafter(ours, shape):
            kinds.append(_Drafts("draft model", ("--spec-type", "draft-simple", "-md", small), (1,)))
    click.echo(f"{about}\n{'drafts':13}{'server':11}{'clients':>8}{'tokens/s (quartiles)':>28}{'tokens a round':>16}")
    # With --fit, a model that is too large would be timed partly on the CPU.
    usual: list[object] = ["-m", path, "-t", threads, "-c", 8192, "--fit", "off", *choice.placement.flags()]
    rivals = {} if choice.lib else {"stock": (stock, []), "stock -bs": (stock, ["-bs"])}
    for kind in kinds:
        for name, (build, flags) in (rivals | {"ours": (ours, [])}).items():
            with _server(build, [*usual, *kind.flags, *flags], simulated=bool(kind.flags and not model)) as server:
                for clients in kind.clients:
                    found = throughput(server, clients=clients, tokens=tokens, text=bool(model))
                    if kind.flags and not found.drafted:
                        raise LlamarollError(f"{name} made no drafts with {kind.name}. Use another --model.")
                    rate = "{:.1f} ({:.1f}-{:.1f})".format(found.tokens_per_second, *found.quartiles)
                    click.echo(f"{kind.name:13}{name:11}{clients:8}{rate:>28}{found.tokens_a_round:16.2f}")


def _drafter(build: Build, shape: str) -> Path | None:
    """A mixture gets none, since its own tokens cost little more than a draft model's."""
    if shape == _TINY:
        return server_models.model(build, "qwen35", "drafter")
    if "expert_count" in sized.FULL[shape].keys:
        return None
    return server_models.full_size(build, *sized.REAL["qwen3.5-0.8b"], tied=True)


if __name__ == "__main__":
    run_command(time_full_size, "scripts/time_full_size.py")

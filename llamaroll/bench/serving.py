"""Time generation end to end on a talking hybrid, with stock's server, ours, and the Python API; or any one server."""

import importlib.util
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from llamaroll._errors import LlamarollError
from llamaroll.bench.pairing import paired, ratio
from llamaroll.build.result import Build
from llamaroll.harness import llama_server
from llamaroll.harness.llama_server import Server, serving
from llamaroll.models import smollm
from llamaroll.runtime.api.model import load
from llamaroll.runtime.generate.drafting import PromptLookup

_TOKENS = 96
PASSAGE = (
    "The keeper climbed the stairs of the lighthouse each evening at six. The keeper trimmed the wick, wiped the "
    "glass, and wrote the weather in a green book. When fog came in from the north, the keeper rang a bell until "
    "the boats were home. In winter the keeper mended nets by the stove, and read old letters from a brother who "
    "had gone to sea. Nobody in the village could remember a night when the lamp had not been lit. Each spring a "
    "boat brought oil, flour and paint, and the keeper carried them up the steep path from the harbour."
)
"""Its copy is longer than a reply, so that no reply goes on into free text."""
_TEXTS = {
    "copy and edit": (f"Repeat this text, but write 'seven' for 'six':\n\n{PASSAGE}", PASSAGE[:60]),
    "free prose": ("Explain how rivers shape the land over time.", ""),
}
"""A request, and the start of its reply: a model this small does not copy unless it has begun to."""
_TASKS = {
    "drafter": ("free prose", "hybrid drafter"),
    "copy": ("copy and edit", "n-gram"),
    "prose": ("free prose", "n-gram"),
}
"""The text and the drafter of each task."""
_SERVERS = ("stock", "ours", "replay", "no-replay")
_LOOKUP = ("--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", "2", "--spec-ngram-simple-size-m")
_SERVER_DRAFT = 8


@dataclass(frozen=True)
class Plan:
    """What to time. An empty collection selects everything."""

    threads: int
    seconds: float
    hybrid: str = "talking-hybrid"
    tasks: Collection[str] = ()
    programs: Collection[str] = ()
    draft: int | None = None
    """The length of the server's n-gram drafts, and the window of the Python API."""

    def runs(self, *programs: str) -> bool:
        """Whether any of these programs is to be timed."""
        return not self.programs or any(program in self.programs for program in programs)

    @property
    def needs_servers(self) -> bool:
        return self.runs(*_SERVERS)

    def drafted_texts(self) -> list[tuple[str, str]]:
        return [each for task, each in _TASKS.items() if not self.tasks or task in self.tasks]


@dataclass(frozen=True)
class Speed:
    text: str
    way: str
    tokens_per_second: float
    over_plain: float
    """The median of paired ratios, against plain decoding in stock's server or in the Python API."""
    quartiles: tuple[float, float]
    over_stock: float | None = None
    """Against the stock server with the same drafter."""
    rejected: float | None = None
    """The share of drafts with a wrong token in them."""
    in_python: float | None = None
    """The share of the time that is spent outside llama.cpp's decoding."""


def _prompt(text: str) -> str:
    request, start = _TEXTS[text]
    return f"<|im_start|>user\n{request}<|im_end|>\n<|im_start|>assistant\n{start}"


def _speeds(
    text: str, turns: Mapping[str, Callable[[], float]], seconds: float, servers: dict[str, Server]
) -> Iterator[Speed]:
    """Each turn returns the seconds that `_TOKENS` tokens took. The first way is plain decoding."""
    for warm_up in turns.values():
        warm_up()
    times = paired(turns, seconds=seconds)
    for way, own in times.items():
        over_plain = ratio(next(iter(times.values())), own)
        stock = times.get("stock, " + way.split(", ")[1]) if way.startswith("ours") else None
        over_stock = ratio(stock, own)[0] if stock else None
        rounds = servers[way].rounds if way in servers else []
        rejected = servers[way].rejections / len(rounds) if rounds else None
        yield Speed(text, way, _TOKENS / statistics.median(own), *over_plain, over_stock, rejected)


def talking(
    build: Build, model: str, threads: int, *flags: object, env: Mapping[str, str] | None = None
) -> AbstractContextManager[Server]:
    """Runs a server on a Q8_0 talking model, with the defaults that a user gets."""
    path = smollm.cached(model, quantized=True)
    return serving(build, "-m", path, "-t", threads, *flags, env=env, defaults=True)


def servers(stock: Build, patched: Build, plan: Plan) -> Iterator[Speed]:
    """Time llama-server, if the plan has it. Both builds then need their tools."""
    for text, name in plan.drafted_texts() if plan.needs_servers else ():
        drafter: tuple[object, ...] = (*_LOOKUP, plan.draft or _SERVER_DRAFT)
        if name == "hybrid drafter":
            small = smollm.cached("talking-drafter", quantized=True)
            drafter = ("--spec-type", "draft-simple", "-md", small, "-td", plan.threads)
        ways = {
            "stock, plain": (_SERVERS, stock, (), None),
            "ours, plain": (("ours",), patched, (), None),
            f"stock, {name}": (("stock",), stock, drafter, None),
            f"ours, {name}": (("ours",), patched, drafter, None),
            f"ours, {name}, replay": (("replay",), patched, drafter, llama_server.REPLAY),
            f"ours, {name}, no replay": (("no-replay",), patched, drafter, llama_server.NO_REPLAY),
        }
        with ExitStack() as stack:
            running = {
                way: stack.enter_context(talking(build, plan.hybrid, plan.threads, *flags, env=env))
                for way, (programs, build, flags, env) in ways.items()
                if plan.runs(*programs)
            }
            turns = {way: partial(_generate, server, text) for way, server in running.items()}
            yield from _speeds(text, turns, plan.seconds, running)


def drafted(builds: Mapping[str, Build], task: str, plan: Plan) -> dict[str, list[float]]:
    """Times one task with n-gram drafts on each build's server. Returns the seconds of a token in each turn."""
    flags = (*_LOOKUP, plan.draft or _SERVER_DRAFT)
    with ExitStack() as stack:
        turns = {}
        for name, build in builds.items():
            server = stack.enter_context(talking(build, plan.hybrid, plan.threads, *flags))
            turns[name] = partial(_generate, server, _TASKS[task][0])
            turns[name]()  # The first turn only warms up.
        return {name: [each / _TOKENS for each in own] for name, own in paired(turns, seconds=plan.seconds).items()}


def _generate(server: Server, text: str) -> float:
    return float(server.complete(_prompt(text), _TOKENS)["timings"]["predicted_ms"]) / 1000


@dataclass(frozen=True)
class Throughput:
    tokens_per_second: float
    """The median over the turns, for all clients together."""
    quartiles: tuple[float, float]
    tokens_a_round: float
    drafted: bool


def throughput(server: Server, *, clients: int, tokens: int, text: bool) -> Throughput:
    """Times clients that each ask for so many tokens at once, after a short prompt of `text` or else of any tokens.

    Every server gets the same seeds, which simulated acceptance follows.
    """
    seeds, timings = itertools.count(1), list[dict[str, float]]()

    def ask(seed: int) -> dict[str, float]:
        prompt = f"{seed}. {_TEXTS['free prose'][0]}" if text else random.Random(seed).choices(range(10, 100), k=16)
        return dict(server.complete(prompt, tokens, cache_prompt=False, seed=seed)["timings"])

    def turn() -> float:
        started = time.perf_counter()
        timings.extend(pool.map(ask, [next(seeds) for _ in range(clients)]))
        return time.perf_counter() - started

    with ThreadPoolExecutor(clients) as pool:
        turn()  # The first turn only warms up.
        timings.clear()
        seconds = paired({"only": turn}, seconds=0)["only"]
    made, kept, drafted = (
        sum(each.get(name, 0) for each in timings) for name in ("predicted_n", "draft_n_accepted", "draft_n")
    )
    return Throughput(*ratio([clients * tokens] * len(seconds), seconds), made / (made - kept), bool(drafted))


_BINDING = """
import json, sys, time, llama_cpp
threads = int(sys.argv[2])
options = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": True, "verbose": False}
llm = llama_cpp.Llama(sys.argv[1], n_ctx=2048, **options)
for line in sys.stdin:
    prompt, count = json.loads(line)
    tokens = llm.generate(llm.tokenize(prompt.encode(), special=True), temp=0)
    times = [time.perf_counter() for _ in zip(range(count), tokens)]
    print((times[-1] - times[0]) * count / (count - 1), flush=True)
"""


@contextmanager
def _binding(stock: Build, model: Path, threads: int) -> Iterator[Callable[[str], float]]:
    """llama-cpp-python on the stock library. It decodes plainly, since a drafter fails there."""
    command = [sys.executable, "-c", _BINDING, str(model), str(threads)]
    env = os.environ | {"LLAMA_CPP_LIB_PATH": str(stock.lib_dir)}
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:

        def turn(prompt: str) -> float:
            assert child.stdin and child.stdout
            print(json.dumps([prompt, _TOKENS]), file=child.stdin, flush=True)
            if not (seconds := child.stdout.readline()):
                raise LlamarollError("llama-cpp-python stopped. Install the release that the base is named after.")
            return float(seconds)

        yield turn


def python(stock: Build, patched: Build, plan: Plan) -> Iterator[Speed]:
    texts = [text for text, drafter in plan.drafted_texts() if drafter == "n-gram"]
    if not (texts and plan.runs("python", "binding")):
        return
    path, threads = smollm.cached(plan.hybrid, quantized=True), plan.threads
    with ExitStack() as stack:
        model = stack.enter_context(load(path, build=patched.folder, threads=threads))
        with_binding = plan.runs("binding") and importlib.util.find_spec("llama_cpp")
        binding = stack.enter_context(_binding(stock, path, threads)) if with_binding else None
        context = model.context(window=plan.draft) if plan.draft else model.context()
        sequence, shares = context.sequence(), []

        def turn(text: str, draft: PromptLookup | None) -> float:
            sequence.move_to(model.tokenize(_prompt(text)))
            inside, started = sequence._engine.native.seconds_decoding, time.perf_counter()
            reply = sequence.generate(max_tokens=_TOKENS, draft=draft)
            reply.read()
            taken = time.perf_counter() - started
            if draft:
                shares.append(1 - (sequence._engine.native.seconds_decoding - inside) / taken)
            return taken * _TOKENS / len(reply.tokens)

        for text in texts:
            shares.clear()
            turns: dict[str, Callable[[], float]] = {"Python, plain": partial(turn, text, None)}
            if plan.runs("python"):
                turns["Python, prompt lookup"] = partial(turn, text, PromptLookup())
            if binding:
                turns["llama-cpp-python, plain"] = partial(binding, _prompt(text))
            for speed in _speeds(text, turns, plan.seconds, {}):
                yield replace(speed, in_python=statistics.median(shares)) if "lookup" in speed.way else speed

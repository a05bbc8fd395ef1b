"""The row of the Python API and of llama-cpp-python. They are no servers, so they take whole replies in turn."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from llamaroll._errors import LlamarollError
from llamaroll.bench.comparison.figure import Figure
from llamaroll.bench.comparison.rows import REPLY_TOKENS
from llamaroll.bench.pairing import paired
from llamaroll.build.result import Build
from llamaroll.runtime.api.model import load
from llamaroll.runtime.generate.drafting import PromptLookup

_LOOKUP = "Python, prompt lookup"
_BINDING = """
import json, sys, time, llama_cpp
threads = int(sys.argv[2])
options = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": True, "verbose": False}
llm = llama_cpp.Llama(sys.argv[1], n_ctx=2048, **options)
for line in sys.stdin:
    prompt, count = json.loads(line)
    tokens = llm.generate(llm.tokenize(prompt.encode(), special=True), temp=0)
    times = [time.perf_counter() for _ in zip(range(count), tokens)]
    print(1000 * (times[-1] - times[0]) / (count - 1), flush=True)
"""


@contextmanager
def _binding(stock: Build, model: Path, threads: int, prompt: str) -> Iterator[Callable[[], float]]:
    """llama-cpp-python on the stock library. It decodes plainly, since a drafter fails there."""
    command = [sys.executable, "-c", _BINDING, str(model), str(threads)]
    env = os.environ | {"LLAMA_CPP_LIB_PATH": str(stock.lib_dir)}
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:

        def turn() -> float:
            assert child.stdin and child.stdout
            print(json.dumps([prompt, REPLY_TOKENS]), file=child.stdin, flush=True)
            if not (taken := child.stdout.readline()):
                raise LlamarollError("llama-cpp-python stopped. Install the release that the base is named after.")
            return float(taken)

        yield turn


def reply(
    ours: Build,
    path: Path,
    what: str,
    prompt: str,
    *,
    threads: int,
    seconds: float,
    lookup: bool,
    window: int | None,
    binding: Build | None,
) -> Iterator[Figure]:
    """Times plain decoding, and beside it prompt `lookup`, and llama-cpp-python on the build `binding`."""
    with load(path, build=ours.folder, threads=threads) as model, ExitStack() as stack:
        sequence, shares = (model.context(window=window) if window else model.context()).sequence(), []

        def turn(draft: PromptLookup | None) -> float:
            sequence.move_to(model.tokenize(prompt))
            inside, started = sequence._engine.native.seconds_decoding, time.perf_counter()
            generation = sequence.generate(max_tokens=REPLY_TOKENS, draft=draft)
            generation.read()
            taken = time.perf_counter() - started
            if draft:
                shares.append(1 - (sequence._engine.native.seconds_decoding - inside) / taken)
            return 1000 * taken / len(generation.tokens)

        turns: dict[str, Callable[[], float]] = {"Python, plain": partial(turn, None)}
        if lookup:
            turns[_LOOKUP] = partial(turn, PromptLookup())
        if binding:
            turns["llama-cpp-python, plain"] = stack.enter_context(_binding(binding, path, threads, prompt))
        found = paired(turns, seconds=seconds)
    for name in found:
        share = statistics.median(shares) if name == _LOOKUP else None
        yield Figure(what, "ms/token", name, found, REPLY_TOKENS, summed=False, in_python=share)

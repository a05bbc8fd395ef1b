"""Counts the stops in a long prompt, on a model whose layers lie on two RPC servers.

To save a state, the server waits for every device and copies from it, so the devices cannot overlap across a stop.
"""

import random
from collections.abc import Iterator
from pathlib import Path

from llamaroll._errors import LlamarollError
from llamaroll.bench.against_stock.figure import Figure
from llamaroll.bench.reuse import models
from llamaroll.bench.reuse.client import CHAT
from llamaroll.build.result import Build
from llamaroll.harness import rpc
from llamaroll.harness.llama_server import serving, spy

_SYSTEM_TOKENS, _USER_TOKENS = 2000, 14_000
_LAYERS = 4
"""With fewer, the second device would get only the output."""


def _count(build: Build, model: Path, route: str, body: dict[str, object]) -> int:
    with rpc.Server(build) as first, rpc.Server(build) as second:
        flags = ("-m", model, "-t", 1, "--rpc", f"{first.endpoint},{second.endpoint}")
        with serving(build, *flags, env=spy(build) | {"GGML_RPC_NO_RDMA": "1"}, defaults=True) as server:
            before = server.log.count("spy: checkpoint")
            server.post(route, n_predict=1, logit_bias=[["a", 100]], **body)
            return server.log.count("spy: checkpoint") - before


def measure(stock: Build, ours: Build, *, hybrid: bool) -> Iterator[Figure]:
    """Both builds need the RPC backend and llama-server."""
    family = models.family(ours, "qwen35", layers=_LAYERS)
    generator = random.Random(0)
    system, user = (" ".join(generator.choices(family.words, k=count)) for count in (_SYSTEM_TOKENS, _USER_TOKENS))
    requests: dict[str, tuple[str, dict[str, object]]] = {
        "chat": (CHAT, {"messages": [{"role": "system", "content": system}, {"role": "user", "content": user}]}),
        "completion": ("/completion", {"prompt": f"{system} {user}"}),
    }
    for name, request in requests.items():
        counts = [_count(build, family.hybrid if hybrid else family.control, *request) for build in (stock, ours)]
        if hybrid and not counts[0]:
            raise LlamarollError(
                "no checkpoint of stock's server was seen. Count stops on builds with shared libraries."
            )
        yield Figure(f"stops in a long {name}", "stops", counts[0], counts[1])

"""With its default cache, llama-server gives the plain text whatever it reuses, drafts or serves beside a request."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from llamaroll.checks.server.client import text
from llamaroll.harness import llama_server, server_models
from llamaroll.models.architectures import choosing

pytestmark = pytest.mark.slow

PASSAGE = "The cat sat on the mat. The cat saw a bird. The bird saw the cat and flew away. The cat went back. " * 2


def differing(build, model, tokens, count, *flags):
    """Returns the number of requests whose tokens or probabilities differ from a plain server's."""
    draw = random.Random(1)
    requests = [
        (tokens[: draw.randint(20, len(tokens))], {"n_probs": 2, "temperature": 0.9 * (seed % 2), "seed": seed})
        for seed in range(count)
    ]
    arithmetic = [flag for flag in flags if flag == "--no-same-bits"]
    with llama_server.serving(build, "-m", model, "--no-gdn-replay", "-t", 1, *arithmetic) as plain:
        expected = [plain.complete(prompt, 16, cache_prompt=False, **options) for prompt, options in requests]
    with (
        llama_server.serving(build, "-m", model, "-c", 2048, "-t", 2, *flags, defaults=True) as server,
        ThreadPoolExecutor(4) as clients,
    ):
        found = list(clients.map(lambda request: server.complete(request[0], 16, **request[1]), requests))
        assert server.rejections > 0
    assert sum(reply["timings"]["cache_n"] for reply in found) > 0
    return sum(
        a["completion_probabilities"] != b["completion_probabilities"] for a, b in zip(found, expected, strict=True)
    )


def test_with_ngram_drafts_on_a_quantized_hybrid(server_build, talking):
    model = talking("talking-hybrid", quantized=True)
    with llama_server.serving(server_build, "-m", model) as server:
        tokens = server.post("/tokenize", content=PASSAGE)["tokens"]
    drafts = ("--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", 2, "--spec-ngram-simple-size-m", 8)
    assert differing(server_build, model, tokens, 100, *drafts) == 0
    assert differing(server_build, model, tokens, 8, *drafts, "--no-same-bits") > 0


@pytest.mark.quick(count=8)
@pytest.mark.parametrize("count", [8, 100])
def test_with_mtp_drafts_on_a_routed_mixture(server_build, count):
    model = server_models.model(server_build, "qwen35moe", "target", server_models.MTP | choosing("qwen35moe"))
    assert differing(server_build, model, text(300, 1), count, "--spec-type", "draft-mtp") == 0
    assert differing(server_build, model, text(300, 1), 8, "--spec-type", "draft-mtp", "--no-same-bits") > 0

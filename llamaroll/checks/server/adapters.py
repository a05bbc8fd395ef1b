"""Checks that every token is decoded with the LoRA adapters of its own request."""

import tempfile
from collections.abc import Callable

from llamaroll.build.result import Build
from llamaroll.checks.server import vision
from llamaroll.checks.server.client import connected, text
from llamaroll.harness import llama_server, server_models


def _scaled(scale: float) -> list[dict[str, float]]:
    return [{"id": 0, "scale": scale}]


def _negative(build: Build) -> bool:
    """A slot that was saved under a negative scale does not serve a request without the adapter."""
    with (
        tempfile.TemporaryDirectory() as folder,
        connected(build, "-np", 1, "--cache-ram", 0, "--slot-save-path", folder, lora=True) as client,
    ):
        reply = client.ask(text(60, 1), lora=_scaled(-1))
        for action in ("save", "restore"):
            client.server.post(f"/slots/0?action={action}", filename="slot")
        return client.again(text(60, 1), reply["tokens"], lora=_scaled(0)) > 0


def _media(build: Build) -> bool:
    """A prompt goes on with an image, just after another slot has decoded without the adapter."""
    model = server_models.model(build, "llama", "target")
    flags = ("-m", model, "--lora", server_models.adapter(model), "--mmproj", vision.projector(), "-np", 2)
    prompt = vision.prompt(f"look:{vision.MARKER}what?", vision.image(1, 2, 2))
    env = vision.ENVIRONMENT | llama_server.SAME_BITS
    with llama_server.serving(build, *flags, "--image-min-tokens", 1, env=env) as server:
        server.complete(vision.prompt(f"look:{vision.MARKER}", vision.image(2, 2, 2)), 1, id_slot=0)
        server.complete("other", 1, id_slot=1, lora=_scaled(0))
        got, fresh = (server.complete(prompt, 3, n_probs=3, id_slot=0, cache_prompt=on) for on in (True, False))
    return bool(got["timings"]["cache_n"]) and got["completion_probabilities"] == fresh["completion_probabilities"]


def _alora_batch(build: Build) -> bool:
    """A prompt arrives while another slot generates with the same activated adapter."""
    invocation = [5, 6]
    with connected(build, "-np", 2, lora=True, invocation=invocation) as client:
        endless = {"n_predict": 1500, "ignore_eos": True, "stream": True}
        with client.server.stream("/completion", prompt=[*text(9, 1), *invocation, 7], **endless) as lines:
            next(lines)
            client.ask([*text(40, 2), *invocation, *text(5, 3)])
    return True


CHECKS: dict[str, Callable[[Build], bool]] = {
    "lora-negative": _negative,
    "lora-media": _media,
    "alora-batch": _alora_batch,
}

"""llama-server on a hybrid with a vision projector: what it reuses around an image must change nothing."""

import numpy as np
import pytest

from llamaroll.checks.server import vision
from llamaroll.checks.server.vision import MARKER
from llamaroll.harness import llama_server, server_models

pytestmark = pytest.mark.slow

MODES = pytest.mark.parametrize("mode", [[], ["--gdn-replay"]], ids=["snapshots", "replay"])
START = "system:be-brief,user:"
CAT, DOG = vision.image(1, 2, 2), vision.image(2, 2, 2)
WIDE = vision.image(3, 7, 3)


def serving(build, *arguments):
    model = (
        "-m",
        server_models.model(build, "qwen35", "target"),
        "--mmproj",
        vision.projector(),
        "--image-min-tokens",
        1,
    )
    return llama_server.serving(build, *model, "-t", 1, *llama_server.EXACT, *arguments, env=vision.ENVIRONMENT)


def complete(server, prompt, count, **options):
    return server.complete(prompt, count, n_probs=10, **options)


def log_probabilities(answer):
    return np.array([[top["logprob"] for top in step["top_logprobs"]] for step in answer["completion_probabilities"]])


@pytest.fixture(scope="module")
def uncached(server_build):
    with serving(server_build) as server:
        yield lambda prompt, count: complete(server, prompt, count, cache_prompt=False)


def test_the_image_matters(uncached):
    one, other = (log_probabilities(uncached(vision.prompt(f"{START}{MARKER}what?", i), 1)) for i in (CAT, DOG))
    assert np.abs(one - other).max() > 0.01


@MODES
@pytest.mark.quick(mode=["--gdn-replay"])
def test_editing_the_turn_that_holds_an_image(server_build, uncached, mode):
    turns = [
        (f"{START}{MARKER}what?", CAT),
        (f"{START}{MARKER}why?", CAT),
        (f"{START}{MARKER}why?", DOG),
        (f"{START}{MARKER}", WIDE),
        (f"{START}{MARKER}who?", CAT),
        (f"{START}no-picture",),
        (f"{START}{MARKER}and{MARKER}?", WIDE, DOG),
        (f"{START}{MARKER}and{MARKER}!", WIDE, CAT),
    ]
    with serving(server_build, "--rs-window", 15, "-ub", 16, "--ctx-checkpoints", 8, *mode) as server:
        reused = []
        for turn in turns:
            got, want = complete(server, vision.prompt(*turn), 3), uncached(vision.prompt(*turn), 3)
            assert got["tokens"] == want["tokens"], turn[0]
            np.testing.assert_allclose(log_probabilities(got), log_probabilities(want), atol=1e-3, err_msg=turn[0])
            reused.append(got["timings"]["cache_n"])
    # The image was kept when the text after it changed, and the text before it was kept when the image changed.
    assert reused[1] > reused[4] >= len(START), reused


@MODES
def test_drafting_after_an_image(server_build, uncached, mode):
    prompt = vision.prompt(f"{START}{MARKER}what?", WIDE)
    drafter = ("--spec-type", "draft-simple", "-md", server_models.model(server_build, "qwen35", "drafter"), "-td", 1)
    with serving(server_build, *drafter, *mode) as server:
        got, want = complete(server, prompt, 24), uncached(prompt, 24)
        assert server.rejections
    assert got["tokens"] == want["tokens"]
    np.testing.assert_allclose(log_probabilities(got), log_probabilities(want), atol=1e-3)

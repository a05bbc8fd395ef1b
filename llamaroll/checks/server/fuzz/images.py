"""Images in an episode's prompts. A prompt is a list of tokens, in which a negative one stands for an image."""

from typing import Any

from llamaroll.checks.server import vision
from llamaroll.harness.server_models import WORDS

LETTERS = range(5, len(WORDS))
"""The tokens that are one character each."""
OPENING = [WORDS.index("<s>"), WORDS.index("\u2581")]
"""The server puts these before a string. A prompt of tokens needs them to share its start with one that has images."""
_SIZES = {-1: (2, 2), -2: (2, 2), -3: (3, 2), -4: (1, 3)}
TOKENS = tuple(_SIZES)


def places(prompt: list[int]) -> list[int]:
    return [place for place, token in enumerate(prompt) if token in _SIZES]


def spelled(body: dict[str, Any]) -> dict[str, Any]:
    """The body to send. The server takes images only in a string, which can hold no other tokens than letters."""
    prompt = body["prompt"]
    if not (shown := [prompt[place] for place in places(prompt)]):
        return body
    kept = [token for token in prompt if token in _SIZES or token in LETTERS]
    text = "".join(vision.MARKER if token in _SIZES else WORDS[token] for token in kept)
    return body | {"prompt": vision.prompt(text, *(vision.image(-token, *_SIZES[token]) for token in shown))}

"""Chooses an episode's features, and the settings of its server."""

import random
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from llamaroll.checks.server.fuzz.episode import Settings
from llamaroll.models.architectures import CONTROLS, KEYS

FEATURES = {
    "backend-sampling": 0.3,
    "busy-save": 0.5,
    "cache-reuse": 0.6,
    "cancel": 0.7,
    "context-end": 0.5,
    "context-shift": 0.4,
    "damage": 0.5,
    "disk": 0.3,
    "drafts": 0.6,
    "images": 0.15,
    "lora": 0.35,
    "n-cmpl": 0.6,
    "n-cmpl-shift": 0.5,
    "overflow": 0.7,
    "overlap": 0.8,
    "pace": 0.5,
    "post-sampling": 0.5,
    "restart": 0.2,
    "samplers": 0.6,
    "save": 0.6,
    "shared-start": 0.6,
    "sleep": 0.06,
    "small-batch": 0.5,
    "small-memory": 0.6,
    "stop": 0.7,
    "tight-cache": 0.2,
}
"""The chance that an episode uses each feature. A bug that one feature would hide shows in the episodes without it."""

_SHIFTING = {"cache-reuse", "context-shift"}
FILLING = {"context-end", "context-shift"}
"""With one of these, slots are small and replies fill them. A server that shifts never reaches the end."""
_TEXT_ONLY = {*_SHIFTING, *FILLING}
"""A server with a projector does not shift, and we do not count the cells that an image takes."""
_SLOT_TOKENS = 512
_SMALLEST_STREAM = 256
"""llama.cpp rounds the cells of a slot that has its own up to this."""


def features(generator: random.Random, architecture: str, chances: Mapping[str, float]) -> set[str]:
    drawn = {name for name, chance in chances.items() if generator.random() < chance}
    if "images" in drawn:
        drawn -= {name for name in _TEXT_ONLY if chances[name] < 1}
        drawn |= {"overflow"}
    # An attention model reuses shifted cells, and we can say what it should then answer only for llama with one layer.
    return drawn - _SHIFTING if architecture in CONTROLS.keys() - {"llama"} else drawn


def settings(generator: random.Random, architecture: str, features: set[str], offered: Collection[str]) -> Settings:
    """`offered` holds the options that the server knows."""
    pick, tight = generator.choice, "tight-cache" in features
    flags = _capacity(generator, architecture, features) | rollback(generator, offered)
    if "small-batch" in features:
        flags["-b"] = pick([32, 32, 64, 64, 256])
    if "cache-reuse" in features:
        flags["--cache-reuse"] = pick([1, 4, 8, 32])
    if "disk" in features:
        flags |= _some(generator, {"--cache-disk-size": [0.3, 1, 4, 100]}, 1, offered)
    if "images" in features and not features & _TEXT_ONLY:
        flags["--image-min-tokens"] = 1
    if "sleep" in features:
        flags["--sleep-idle-seconds"] = 1
    if "--spec-pace" in offered:
        flags["--spec-pace" if "pace" in features else "--no-spec-pace"] = True
    optional: dict[str, Sequence[object]] = {
        "-ub": [8, 16, 32, 100],
        "--no-cache-idle-slots": [True],
        "--checkpoint-min-step": [0, 16, 64],
        "--slot-prompt-similarity": [0, 0.5],
    }
    flags |= _some(generator, optional, 0.5, offered)
    flags |= _some(generator, {"--checkpoint-interval": [8, 16, 33, 64]}, 0.8, offered)
    if "small-memory" in features:
        limits: dict[str, Sequence[object]] = {
            "--cache-ram": [0, 1, 1, 1, 2],
            "--ctx-checkpoints": [0, 1, 2, 4, 8],
            "--checkpoint-ram": [0.005, 0.05, 0.2, 1],
        }
        flags |= _some(generator, limits, 0.7, offered)
    drafter, mtp = None, False
    if "drafts" in features:
        kinds = ["ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-mod", "ngram-mod", *["draft-simple"] * 3]
        kind = flags["--spec-type"] = pick(kinds + ["draft-mtp"] * (architecture == "qwen35"))
        if kind == "ngram-mod":
            flags |= {"--spec-ngram-mod-n-match": pick([2, 4, 24]), "--spec-ngram-mod-n-min": 1}
        elif kind.startswith("ngram"):
            flags |= {f"--spec-{kind}-size-n": pick([1, 2, 3]), f"--spec-{kind}-size-m": pick([3, 8, 48, 48])}
        else:
            flags |= {"--spec-draft-n-max": pick([1, 3, 8]), "--spec-draft-p-min": 0}
            mtp = kind == "draft-mtp"
            drafter = None if mtp else pick([architecture, architecture, "llama", "mamba2", "rwkv7"])
            if drafter and "--image-min-tokens" in flags and "rope.dimension_sections" in KEYS[architecture]:
                drafter = architecture  # A draft model without M-RoPE cannot follow the positions after an image.
    one_layer = architecture in CONTROLS and bool(features & _SHIFTING)
    return Settings(architecture, flags, "lora" in features and not mtp, mtp, drafter, tight, one_layer)


def rollback(generator: random.Random, offered: Collection[str]) -> dict[str, Any]:
    """The options for a mode and a window."""
    mode = generator.choice(["--gdn-replay", "--no-gdn-replay"])
    flags = _some(generator, {mode: [True]}, 0.8, offered)
    return flags | _some(generator, {"--rs-window": [0, 1, 4, 16]}, 0.5, offered)


def _capacity(generator: random.Random, architecture: str, features: set[str]) -> dict[str, Any]:
    tight, small = "tight-cache" in features, bool(features & FILLING)
    slots = generator.choice([2, 3, 4, 8] if tight or "n-cmpl" in features else [1, 1, 1, 2, 3, 4, 8])
    unified = tight or generator.random() < 0.6
    cells = _SLOT_TOKENS if tight else slots * (_SMALLEST_STREAM if small else _SLOT_TOKENS)
    flags: dict[str, Any] = {"-np": slots, "-c": cells, "--kv-unified" if unified else "--no-kv-unified": True}
    if small and unified:
        flags["--kv-unified-per-slot"] = generator.choice([96, 160, _SMALLEST_STREAM])
    if "context-shift" in features:
        flags["--context-shift"] = True
        if "attention.sliding_window" in KEYS[architecture]:
            flags["--swa-full"] = True  # otherwise the cache cannot shift
    return flags


def _some(
    generator: random.Random, options: Mapping[str, Sequence[object]], chance: float, offered: Collection[str]
) -> dict[str, Any]:
    """Draws for every option, so that a seed means the same for a server that knows fewer of them."""
    drawn = [(flag, generator.choice(values), generator.random() < chance) for flag, values in options.items()]
    return {flag: value for flag, value, used in drawn if used and flag in offered}

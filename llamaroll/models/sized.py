"""Write models of any size with random weights. llama.cpp itself reports which tensors a model's keys require."""

import re
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from llamaroll import _files, _places
from llamaroll.models import tiny, weights, writer
from llamaroll.models.architectures import KEYS, Keys

Shapes = Mapping[str, tuple[int, ...]]

_COMMON_KEYS: Keys = {"context_length": 32768, "block_count": 24, "embedding_length": 1024, "feed_forward_length": 3584}
REAL: dict[str, tuple[str, Keys]] = {
    "qwen3.5-0.8b": (
        "qwen35",
        _COMMON_KEYS
        | {"vocab_size": 248_320, "full_attention_interval": 4}
        | {"attention.head_count": 8, "attention.key_length": 256, "attention.value_length": 256}
        | {"rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0]}
        | {"ssm.inner_size": 2048, "ssm.state_size": 128, "ssm.time_step_rank": 16, "ssm.group_count": 16},
    ),
    "mamba2-hybrid": (
        "granitehybrid",
        _COMMON_KEYS
        | {"vocab_size": 100_352, "attention.head_count": 16, "attention.head_count_kv": [0, 0, 0, 0, 0, 4] * 4}
        | {"ssm.inner_size": 2048, "ssm.state_size": 128, "ssm.time_step_rank": 32, "ssm.group_count": 1},
    ),
    "kda-hybrid": (
        "kimi-linear",
        _COMMON_KEYS
        | {"vocab_size": 163_840, "leading_dense_block_count": 24, "kda.head_dim": 128}
        | {"attention.head_count": 16, "attention.head_count_kv": [0, 0, 0, 1] * 6, "attention.kv_lora_rank": 512}
        | {"attention.key_length": 576, "attention.value_length": 512, "rope.dimension_count": 64}
        | {"attention.key_length_mla": 192, "attention.value_length_mla": 128},
    ),
}
"""The shapes that the benchmarks use. Each is an architecture, and the keys that differ from its tiny model's."""

STRAY = re.compile(r"\.\w*scale$|rope_f")
"""Matches optional tensors that ordinary models lack. We leave them out, since random scales would drown the state."""
REQUIRED = {"lfm3": "rope_freqs.weight"}
"""Tensors that STRAY matches, but without which an architecture does not load."""

_Q4_0_BLOCK = 32


def _draw_q4_0(name: str, shape: tuple[int, ...]) -> NDArray[np.uint8]:
    """Draw a Q4_0 matrix with the variance that `weights.draw` gives. Each block is a scale and 32 random nibbles."""
    generator = np.random.default_rng(zlib.crc32(name.encode()))
    blocks = generator.integers(0, 256, (int(np.prod(shape)) // _Q4_0_BLOCK, 2 + _Q4_0_BLOCK // 2), np.uint8)
    scales = generator.choice([-1, 1], len(blocks)) * shape[0] ** -0.5 / np.std(range(16))
    blocks[:, :2] = scales.astype(np.float16).view(np.uint8).reshape(-1, 2)
    return blocks.reshape(*shape[:0:-1], -1)


def model(
    architecture: str, changes: Keys, wanted: Callable[[Path], Shapes], *, base: str | None = None, q4_0: bool = False
) -> Path:
    """Return the path of a cached model that has the tiny model's keys, with `changes` applied.

    `wanted` receives a GGUF file that holds only the keys, and returns the shapes of the tensors that llama.cpp wants.
    """
    key = _files.digest([tiny.fingerprint(), changes, base, q4_0])
    path = _places.cache() / "models" / f"sized-{architecture}-{key}.gguf"
    if not path.exists():
        keys = {"tokenizer.ggml.model": "none", **KEYS[architecture], **changes}
        with _files.staged(path) as partial:
            writer.write(partial, architecture, keys, [])
            needed = REQUIRED.get(architecture)
            shapes = {name: dims for name, dims in wanted(partial).items() if name == needed or not STRAY.search(name)}
            # Small real models reuse the embedding as their output matrix, where the architecture allows it.
            if q4_0 and architecture != "kimi-linear":
                del shapes["output.weight"]
            tensors = (
                (
                    name,
                    _draw_q4_0(name, shape) if q4_0 and writer.is_matrix(name, shape) else weights.draw(name, shape, 1),
                )
                for name, shape in sorted(shapes.items())
            )
            writer.write(partial, architecture, keys, tensors)
    return path

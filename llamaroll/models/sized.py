"""Write models of any size with random weights. llama.cpp itself reports which tensors a model's keys require."""

import functools
import re
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

import gguf
import numpy as np

from llamaroll import _files, _places
from llamaroll.models import tiny, weights, writer
from llamaroll.models.architectures import KEYS, Keys

Shapes = Mapping[str, tuple[int, ...]]
_Types = Mapping[str, gguf.GGMLQuantizationType]

_COMMON_KEYS: Keys = {"context_length": 32768, "block_count": 24, "embedding_length": 1024, "feed_forward_length": 3584}
_QWEN35_KEYS: Keys = (
    {"vocab_size": 248_320, "full_attention_interval": 4}
    | {"attention.head_count": 8, "attention.key_length": 256, "attention.value_length": 256}
    | {"rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0]}
    | {"ssm.inner_size": 2048, "ssm.state_size": 128, "ssm.time_step_rank": 16, "ssm.group_count": 16}
)
REAL: dict[str, tuple[str, Keys]] = {
    "qwen3.5-0.8b": ("qwen35", _COMMON_KEYS | _QWEN35_KEYS),
    # This is a tenth of Qwen3.5-35B-A3B: a tenth of its layers, and of its vocabulary.
    "qwen3.5-mixture": (
        "qwen35moe",
        _COMMON_KEYS
        | _QWEN35_KEYS
        | {"block_count": 4, "embedding_length": 2048, "vocab_size": 24_832, "attention.head_count": 16}
        | {"expert_count": 256, "expert_used_count": 8}
        | {"expert_feed_forward_length": 512, "expert_shared_feed_forward_length": 512}
        | {"ssm.inner_size": 4096, "ssm.time_step_rank": 32},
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
UNWANTED = {"rwkv6qwen2": "time_mix_first"}
"""The loader takes this tensor as optional, and the graph then expects it to be absent."""
REQUIRED = {"lfm3": "rope_freqs.weight"}
"""Tensors that STRAY matches, but without which an architecture does not load."""


def model(
    architecture: str, changes: Keys, wanted: Callable[[Path], Shapes], *, base: str | None = None, q4_0: bool = False
) -> Path:
    """Return the path of a cached model that has the tiny model's keys, with `changes` applied.

    `wanted` receives a GGUF file that holds only the keys, and returns the shapes of the tensors that llama.cpp wants.
    With `q4_0`, every matrix is Q4_0.
    """

    def all_q4_0(shapes: Shapes) -> _Types:
        return {name: gguf.GGMLQuantizationType.Q4_0 for name, dims in shapes.items() if writer.is_matrix(name, dims)}

    return _cached(architecture, changes, wanted, all_q4_0 if q4_0 else None, [base, q4_0])


def quantized(
    architecture: str,
    changes: Keys,
    wanted: Callable[[Path], Shapes],
    quant: str,
    quantize: Callable[[Path, Path, str], None],
) -> Path:
    """Like `model`, but each tensor has the type that llama.cpp's quantizer, `quantize`, chooses for it in `quant`."""

    def chosen(shapes: Shapes) -> _Types:
        # The choice depends on a tensor's name and the length of its rows, so a stand-in with two rows of each will do.
        thin = {name: (dims[0], *(min(2, n) for n in dims[1:])) for name, dims in shapes.items()}
        tensors = ((name, np.zeros(dims[::-1], np.float32)) for name, dims in thin.items())
        with tempfile.TemporaryDirectory() as folder:
            source, destination = Path(folder, "source.gguf"), Path(folder, "destination.gguf")
            writer.write(source, architecture, _keys(architecture, changes), tensors)
            quantize(source, destination, quant)
            types = {tensor.name: tensor.tensor_type for tensor in gguf.GGUFReader(destination).tensors}
        return {name: kind for name, kind in types.items() if kind.name.startswith("Q")}

    return _cached(architecture, changes, wanted, chosen, [quant])


def _keys(architecture: str, changes: Keys) -> dict[str, object]:
    return {"tokenizer.ggml.model": "none", **KEYS[architecture], **changes}


def _cached(
    architecture: str,
    changes: Keys,
    wanted: Callable[[Path], Shapes],
    choose_types: Callable[[Shapes], _Types] | None,
    variant: list[object],
) -> Path:
    key = _files.digest([tiny.fingerprint(), changes, *variant])
    path = _places.model(f"sized-{architecture}-{key}.gguf")
    if not path.exists():
        keys = _keys(architecture, changes)
        with _files.staged(path) as partial:
            writer.write(partial, architecture, keys, [])
            needed = REQUIRED.get(architecture)
            shapes = {name: dims for name, dims in wanted(partial).items() if name == needed or not STRAY.search(name)}
            shapes = {name: dims for name, dims in shapes.items() if UNWANTED.get(architecture) not in name.split(".")}
            # Small real models reuse the embedding as their output matrix, where the architecture allows it.
            if choose_types and architecture != "kimi-linear":
                del shapes["output.weight"]
            types = choose_types(shapes) if choose_types else {}
            floats = functools.partial(weights.draw, seed=1, routed="expert_count" in changes)
            tensors = (
                (name, weights.draw_blocks(name, dims, types[name]) if name in types else floats(name, dims))
                for name, dims in sorted(shapes.items())
            )
            writer.write(partial, architecture, keys, tensors)
    return path

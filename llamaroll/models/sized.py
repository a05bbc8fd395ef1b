"""Write models of any size with random weights. llama.cpp itself reports which tensors a model's keys require."""

import functools
import re
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

from llamaroll import _files, _places
from llamaroll.models import tiny, weights, writer
from llamaroll.models.architectures import KEYS, Keys

Shapes = Mapping[str, tuple[int, ...]]
_Types = Mapping[str, gguf.GGMLQuantizationType]


@dataclass(frozen=True)
class Full:
    """The shape of a model that people run on a GPU. Its layers are followed by an MTP head."""

    architecture: str
    keys: Keys
    layers: int
    layer_bytes: int
    """About how much the weights of one layer take in Q4_K_M."""

    def keys_with(self, layers: int) -> Keys:
        return self.keys | {"block_count": layers + 1, "nextn_predict_layers": 1}


_COMMON_KEYS: Keys = {"context_length": 32768, "block_count": 24, "embedding_length": 1024, "feed_forward_length": 3584}
_QWEN35_KEYS: Keys = (
    {"vocab_size": 248_320, "full_attention_interval": 4}
    | {"attention.head_count": 8, "attention.key_length": 256, "attention.value_length": 256}
    | {"rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0]}
    | {"ssm.inner_size": 2048, "ssm.state_size": 128, "ssm.time_step_rank": 16, "ssm.group_count": 16}
)
_MIXTURE_KEYS: Keys = (
    _COMMON_KEYS
    | _QWEN35_KEYS
    | {"embedding_length": 2048, "attention.head_count": 16, "expert_count": 256, "expert_used_count": 8}
    | {"expert_feed_forward_length": 512, "expert_shared_feed_forward_length": 512}
    | {"ssm.inner_size": 4096, "ssm.time_step_rank": 32}
)
REAL: dict[str, tuple[str, Keys]] = {
    "qwen3.5-0.8b": ("qwen35", _COMMON_KEYS | _QWEN35_KEYS),
    # This is a tenth of Qwen3.5-35B-A3B: a tenth of its layers, and of its vocabulary.
    "qwen3.5-mixture": ("qwen35moe", _MIXTURE_KEYS | {"block_count": 4, "vocab_size": 24_832}),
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
FULL = {
    "qwen3.5-27b": Full(
        "qwen35",
        _COMMON_KEYS
        | _QWEN35_KEYS
        | {"embedding_length": 5120, "feed_forward_length": 17408}
        | {"attention.head_count": 24, "attention.head_count_kv": 4, "ssm.inner_size": 6144, "ssm.time_step_rank": 48},
        layers=64,
        layer_bytes=225 << 20,
    ),
    "qwen3.5-35b-a3b": Full("qwen35moe", _MIXTURE_KEYS, layers=40, layer_bytes=495 << 20),
}

QUANTS = ("Q4_0", "Q8_0", "Q4_K_M", "Q3_K_M", "IQ4_XS", "MXFP4_MOE", "BF16", "MIXED")
"""The formats that a shape can have. All but the last are llama-quantize's."""
_MIXED = {
    r"blk\.\d*[13579]\.ffn_gate(_exps)?\.": "IQ4_XS",
    r"blk\.\d*2\.ffn_up(_exps)?\.": "IQ3_S",
    r".*ffn_gate_inp\.": "BF16",
}
"""MIXED is Q4_K_M with these exceptions, which are like those of many published files."""

_STAND_IN_SIZES = {"vocab_size": 131, "feed_forward_length": 137, "expert_count": 11}
"""No other size of a tensor is one of these primes."""
_NOT_IN_QWEN35 = re.compile(r"^cls\.|attn_[qkv]\.bias|nextn\.(embed_tokens|shared_head_head)")
"""Matches the optional tensors that Qwen3.5's own files lack. They would cost time and memory."""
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
        matrices = (name for name, dims in shapes.items() if writer.is_matrix(architecture, name, dims))
        return dict.fromkeys(matrices, gguf.GGMLQuantizationType.Q4_0)

    return _cached(architecture, changes, wanted, all_q4_0 if q4_0 else None, [base, q4_0])


def quantized(
    architecture: str,
    changes: Keys,
    wanted: Callable[[Path], Shapes],
    quant: str,
    quantize: Callable[[Path, Path, str], None],
    *,
    tied: bool = True,
) -> Path:
    """Like `model`, but each tensor has the type that llama.cpp's quantizer, `quantize`, chooses for it in `quant`.

    A model that is not `tied` is a large one. It has an output matrix of its own, and its layers repeat the values of
    their matrices, so that it is written in seconds.
    """
    plain = {name: value for name, value in changes.items() if not name.startswith("tokenizer.")}  # It is slow to read.

    def chosen(shapes: Shapes) -> _Types:
        # The choice depends on a tensor's name and the length of its rows, so a stand-in with two rows of each will do.
        thin = {name: (dims[0], *(min(2, n) for n in dims[1:])) for name, dims in shapes.items()}
        tensors = ((name, np.zeros(dims[::-1], np.float32)) for name, dims in thin.items())
        with tempfile.TemporaryDirectory() as folder:
            source, destination = Path(folder, "source.gguf"), Path(folder, "destination.gguf")
            writer.write(source, architecture, _keys(architecture, plain), tensors)
            quantize(source, destination, "Q4_K_M" if quant == "MIXED" else quant)
            types = {tensor.name: tensor.tensor_type for tensor in gguf.GGUFReader(destination).tensors}
        for pattern, other in _MIXED.items() if quant == "MIXED" else ():
            types |= {name: gguf.GGMLQuantizationType[other] for name in types if re.match(pattern, name)}
        return {name: kind for name, kind in types.items() if kind.name not in ("F32", "F16")}

    return _cached(architecture, changes, wanted, chosen, [quant, tied], tied=tied)


def qwen35_shapes(architecture: str, changes: Keys, wanted: Callable[[Path], Shapes]) -> Shapes:
    """Return the tensors that a Qwen3.5 of any size has in its published files.

    llama.cpp reserves 4 bytes for each weight that it reports. So it is asked about one period of layers, with small
    numbers in place of the largest sizes.
    """
    keys = _keys(architecture, changes)
    period, heads = changes["full_attention_interval"], changes.get("nextn_predict_layers", 0)
    layers = changes["block_count"] - heads
    small = {name: size for name, size in _STAND_IN_SIZES.items() if name in changes}
    with tempfile.TemporaryDirectory() as folder:
        writer.write(
            path := Path(folder, "keys.gguf"), architecture, keys | small | {"block_count": period + heads}, []
        )
        found = wanted(path)
    real = {size: changes[name] for name, size in small.items()}
    shapes: dict[str, tuple[int, ...]] = {}
    for name, stand_in in found.items():
        dims, names = tuple(real.get(size, size) for size in stand_in), [name]
        if layer := re.fullmatch(r"blk\.(\d+)\.(.*)", name):
            numbers = range(int(layer[1]), layers, period) if int(layer[1]) < period else [layers]
            names = [f"blk.{number}.{layer[2]}" for number in numbers]
        if name.endswith("gate_up_exps.weight"):
            dims = (dims[0], dims[1] // 2, dims[2])
            names = [each.replace("gate_up", half) for each in names for half in ("gate", "up")]
        shapes |= {each: dims for each in names if not _NOT_IN_QWEN35.search(each)}
    return shapes


def _keys(architecture: str, changes: Keys) -> dict[str, object]:
    return {"tokenizer.ggml.model": "none", **KEYS[architecture], **changes}


def _cached(
    architecture: str,
    changes: Keys,
    wanted: Callable[[Path], Shapes],
    choose_types: Callable[[Shapes], _Types] | None,
    variant: list[object],
    *,
    tied: bool = True,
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
            if choose_types and tied and architecture != "kimi-linear":
                del shapes["output.weight"]
            types = choose_types(shapes) if choose_types else {}
            floats = functools.partial(weights.draw, seed=1, routed="expert_count" in changes)
            drawn = functools.cache(weights.draw_blocks)
            alike = {name: name if tied else re.sub(r"^blk\.\d+", "blk", name) for name in types}
            tensors = (
                (name, drawn(alike[name], dims, types[name]) if name in types else floats(name, dims))
                for name, dims in sorted(shapes.items())
            )
            writer.write(partial, architecture, keys, tensors)
    return path

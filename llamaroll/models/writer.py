"""Write a GGUF file from keys and tensors."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from llamaroll import _files

_TYPES: dict[type, gguf.GGUFValueType] = {
    bool: gguf.GGUFValueType.BOOL,
    int: gguf.GGUFValueType.UINT32,
    float: gguf.GGUFValueType.FLOAT32,
    str: gguf.GGUFValueType.STRING,
}
_ELEMENT_TYPES_BY_KEY = {
    "ple.layer_multipliers": gguf.GGUFValueType.UINT64,
    "ple.head_offsets": gguf.GGUFValueType.UINT64,
    "ple.head_vocab_sizes": gguf.GGUFValueType.UINT64,
    "engram.token_map": gguf.GGUFValueType.INT32,
    "tokenizer.ggml.suppress_tokens": gguf.GGUFValueType.INT32,
    "tokenizer.ggml.token_type": gguf.GGUFValueType.INT32,
}
_Q8_0 = gguf.GGMLQuantizationType.Q8_0
_EXEMPT = {
    "": r"_norm[._]|conv1d|shortconv\.conv|ffn_gate_(inp|tid2eid)\.|engram_gate|indexer\.[kq]_proj"
    r"|time_mix_(first|lerp_fused|(decay_)?[wvag]\d)",
    **dict.fromkeys(("inkling2", "inkling2_loop"), r"_(conv|clip|res_query|rel_bias)\.|\.loop_"),
    "glm5-next": r"hc_|indexer(\.|_compressor)|ssm_([fg]_[ab]|beta)|attn_(kv_a_mqa|[kv]_b)",
    "kimi-k31": r"indexer\.",
    "metis16": r"^(depth_mem|cont)_|stream_embd|attn_pass_lora|ffn_exp_embd|hc_",
    "zaya1": r"ffn_router_|cca_conv_grp",
}
"""The tensors that llama-quantize leaves as floats, in every architecture and in single ones. A test compares them."""


@dataclass(frozen=True)
class Blocks:
    """A tensor that is quantized already. The last axis of `data` holds the bytes of one row."""

    type: gguf.GGMLQuantizationType
    data: NDArray[np.uint8]


def write(
    path: Path,
    architecture: str,
    keys: Mapping[str, object],
    tensors: Iterable[tuple[str, NDArray[Any] | Blocks]],
    *,
    quantized: bool = False,
) -> None:
    """Write a model to `path`. The names in `keys` come without the architecture's prefix.

    With `quantized`, the matrices that are given as floats are stored as Q8_0.
    """
    with _files.staged(path) as partial:
        writer = gguf.GGUFWriter(partial, architecture)
        for key, value in keys.items():
            name = key if key.startswith(("general.", "tokenizer.", "adapter.")) else f"{architecture}.{key}"
            if isinstance(value, list):
                writer.add_key_value(
                    name, value, gguf.GGUFValueType.ARRAY, _ELEMENT_TYPES_BY_KEY.get(key, _TYPES[type(value[0])])
                )
            else:
                writer.add_key_value(name, value, _TYPES[type(value)])
        for name, values in tensors:
            if isinstance(values, Blocks):
                writer.add_tensor(name, values.data, raw_dtype=values.type)
            elif quantized and is_matrix(architecture, name, values.shape[::-1]):
                writer.add_tensor(name, gguf.quants.quantize(values, _Q8_0), raw_dtype=_Q8_0)
            else:
                writer.add_tensor(name, values)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()


def is_matrix(architecture: str, name: str, shape: tuple[int, ...]) -> bool:
    """Tell whether llama-quantize would quantize a tensor: no rule exempts it, and its rows are whole blocks."""
    exempt = any(re.search(_EXEMPT[each], name) for each in ("", architecture) if each in _EXEMPT)
    blocks = shape[0] % gguf.GGML_QUANT_SIZES[_Q8_0][0] == 0
    return name.endswith(".weight") and math.prod(shape[1:]) > 1 and blocks and not exempt

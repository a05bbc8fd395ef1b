"""Write SmolLM2-135M-Instruct from its real weights, and the talking hybrids that are made from it.

A talking hybrid has SmolLM2's real attention layers, with random Mamba-2 layers spread evenly among them. The random
layers are weak enough to leave the English fluent, and strong enough for a wrong state to show in the logits.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from llamaroll import _places
from llamaroll.models import hub, tiny, weights, writer

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
Tensors = dict[str, NDArray[np.float32]]


class _Mamba(NamedTuple):
    """The random layers of a talking hybrid."""

    seed: int
    scale: float
    """The size of a layer's output."""
    layers: int = 6
    state: int = 128


_HYBRIDS = {
    "talking-hybrid": _Mamba(1, 0.3),
    # The scale is larger, so that some of its drafts are wrong.
    "talking-drafter": _Mamba(2, 0.6),
    # The recurrent state has 19.4 MiB, and Qwen3.5-0.8B's has 19.3. Together, the layers are as strong as six at 0.3.
    # With this seed, the benchmark's free prose does not fall into a loop, which would flatter n-gram drafts.
    "talking-large": _Mamba(4, 0.18, layers=17, state=256),
}
NAMES = ("smollm2", *_HYBRIDS)

_HEAD, _CONV = 64, 4
_LAYER_TENSORS = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


def _fetch(name: str) -> bytes:
    return hub.download(REPOSITORY, name).read_bytes()


def _download_weights() -> Tensors:
    data = _fetch("model.safetensors")
    import safetensors

    found = {}
    for name, tensor in safetensors.deserialize(data):
        assert tensor["dtype"] == "BF16"  # A BF16 value is the upper half of an F32.
        halves = np.frombuffer(tensor["data"], np.uint16).reshape(tensor["shape"])
        found[name] = (halves.astype(np.uint32) << 16).view(np.float32)
    return found


def _tokenizer_keys() -> dict[str, object]:
    tokenizer, settings = (json.loads(_fetch(name)) for name in ("tokenizer.json", "tokenizer_config.json"))
    ids = tokenizer["model"]["vocab"] | {added["content"]: added["id"] for added in tokenizer["added_tokens"]}
    special = {added["content"] for added in tokenizer["added_tokens"] if added["special"]}
    tokens = sorted(ids, key=ids.get)
    types = [int(gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL) for token in tokens]
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in tokenizer["model"]["merges"]]
    keys: dict[str, object] = {"model": "gpt2", "pre": "smollm"}
    keys |= {"tokens": tokens, "token_type": types, "merges": merges}
    keys |= {f"{role}_token_id": ids[settings[f"{role}_token"]] for role in ("bos", "eos")} | {"add_bos_token": False}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {
        "tokenizer.chat_template": settings["chat_template"]
    }


def _attention_layers(config: dict[str, Any], real: Tensors) -> Iterator[Tensors]:
    for i in range(config["num_hidden_layers"]):
        layer = {f"{ours}.weight": real[f"model.layers.{i}.{theirs}.weight"] for theirs, ours in _LAYER_TENSORS.items()}
        # Hugging Face's RoPE pairs dimension j with j + half, and llama.cpp's pairs neighbours, so reorder the rows.
        for name, heads in (("attn_q", "num_attention_heads"), ("attn_k", "num_key_value_heads")):
            matrix = layer[f"{name}.weight"]
            halves = matrix.reshape(config[heads], 2, -1, matrix.shape[-1])
            layer[f"{name}.weight"] = halves.swapaxes(1, 2).reshape(matrix.shape)
        yield layer


def _mamba_layer(like: Tensors, index: int, mamba: _Mamba) -> Tensors:
    """Draw a Mamba-2 layer as wide as the layer `like`. Its feed-forward weights are zero, so they add nothing."""
    width = len(like["attn_norm.weight"])
    inner = 2 * width
    heads, channels = inner // _HEAD, inner + 2 * mamba.state
    shapes = {
        "attn_norm.weight": (width,),
        "ssm_in.weight": (width, inner + channels + heads),
        "ssm_conv1d.weight": (_CONV, channels),
        "ssm_conv1d.bias": (channels,),
        "ssm_dt.bias": (heads,),
        "ssm_a": (1, heads),
        "ssm_d": (1, heads),
        "ssm_norm.weight": (inner,),
        "ssm_out.weight": (inner, width),
    }
    layer = {name: weights.draw(f"blk.{index}.{name}", shape, mamba.seed) for name, shape in shapes.items()}
    layer["ssm_out.weight"] *= mamba.scale
    return layer | {name: np.zeros_like(values) for name, values in like.items() if name.startswith("ffn_")}


def write(path: Path, name: str, *, quantized: bool = False) -> None:
    config, real = json.loads(_fetch("config.json")), _download_weights()
    width, heads = config["hidden_size"], config["num_attention_heads"]
    depth, mamba = config["num_hidden_layers"], _HYBRIDS.get(name)
    layers: list[Tensors] = []
    for count, layer in enumerate(_attention_layers(config, real), 1):
        layers.append(layer)
        if mamba and count * mamba.layers // depth > len(layers) - count:
            layers.append(_mamba_layer(layer, len(layers), mamba))
    keys = _tokenizer_keys() | {
        "general.name": f"{name}, from {REPOSITORY}",
        "general.license": "apache-2.0",
        "vocab_size": config["vocab_size"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": width,
        "block_count": len(layers),
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": heads,
        "attention.head_count_kv": [config["num_key_value_heads"] * ("attn_k.weight" in layer) for layer in layers],
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "rope.freq_base": float(config["rope_theta"]),
        "rope.dimension_count": width // heads,
    }
    if mamba:
        ssm = {"conv_kernel": _CONV, "inner_size": 2 * width, "state_size": mamba.state, "group_count": 1}
        keys |= {f"ssm.{key}": value for key, value in (ssm | {"time_step_rank": 2 * width // _HEAD}).items()}
        keys["rope.scaling.finetuned"] = True  # Granite applies RoPE only if this key is set.
    tensors = {"token_embd.weight": real["model.embed_tokens.weight"], "output_norm.weight": real["model.norm.weight"]}
    tensors |= {f"blk.{i}.{part}": values for i, layer in enumerate(layers) for part, values in layer.items()}
    writer.write(path, "granitehybrid" if mamba else "llama", keys, tensors.items(), quantized=quantized)


def cached(name: str, *, quantized: bool = False) -> Path:
    path = _places.model(f"{name}-{'q8_0' if quantized else 'f32'}-{tiny.fingerprint()}.gguf")
    if not path.exists():
        write(path, name, quantized=quantized)
    return path

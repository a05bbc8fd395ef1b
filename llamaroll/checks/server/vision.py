"""A tiny random vision projector, and prompts with images for llama-server."""

import base64
from pathlib import Path

import numpy as np

from llamaroll import _files, _places
from llamaroll.models import weights, writer
from llamaroll.models.architectures import WIDTH

MARKER = "<image>"
"""Stands for an image in a prompt, for a server that has `ENVIRONMENT`."""
ENVIRONMENT = {"LLAMA_MEDIA_MARKER": MARKER}
_PATCH, _INNER = 4, 32
_PIXELS_PER_VECTOR = 2 * _PATCH
"""The projector merges two by two patches into one input vector."""


def projector() -> Path:
    """The path of a cached projector for the tiny models. It has Qwen2-VL's layout, and so gives M-RoPE positions."""
    path = _places.model(f"projector-{_files.sha256(Path(__file__))[:16]}.gguf")
    if path.exists():
        return path
    keys = {
        "projector_type": "qwen2vl_merger",
        "has_vision_encoder": True,
        "vision.embedding_length": _INNER,
        "vision.feed_forward_length": 2 * _INNER,
        "vision.block_count": 1,
        "vision.projection_dim": WIDTH,
        "vision.attention.head_count": 2,
        "vision.attention.layer_norm_epsilon": 1e-6,
        "vision.image_size": 8 * _PIXELS_PER_VECTOR,
        "vision.patch_size": _PATCH,
        "vision.image_mean": [0.5] * 3,
        "vision.image_std": [0.25] * 3,
    }
    layers: dict[str, tuple[int, ...]] = {f"v.blk.0.attn_{name}": (_INNER, _INNER) for name in ("q", "k", "v", "out")}
    layers |= {"v.blk.0.ln1": (_INNER,), "v.blk.0.ln2": (_INNER,), "v.post_ln": (_INNER,)}
    layers |= {"v.blk.0.ffn_up": (_INNER, 2 * _INNER), "v.blk.0.ffn_down": (2 * _INNER, _INNER)}
    layers |= {"mm.0": (4 * _INNER, 4 * _INNER), "mm.2": (4 * _INNER, WIDTH)}
    shapes = {f"{name}.weight": shape for name, shape in layers.items()}
    shapes |= {f"{name}.bias": shape[-1:] for name, shape in layers.items()}
    shapes |= dict.fromkeys(["v.patch_embd.weight", "v.patch_embd.weight.1"], (_PATCH, _PATCH, 3, _INNER))
    writer.write(path, "clip", keys, ((name, weights.draw(name, shape, 1)) for name, shape in shapes.items()))
    return path


def image(seed: int, width: int, height: int) -> str:
    """A random picture that becomes `width` by `height` input vectors, as the base64 of a PPM file."""
    columns, lines = width * _PIXELS_PER_VECTOR, height * _PIXELS_PER_VECTOR
    pixels = np.random.default_rng(seed).bytes(3 * columns * lines)
    return base64.b64encode(f"P6 {columns} {lines} 255\n".encode() + pixels).decode()


def prompt(text: str, *images: str) -> dict[str, object]:
    """The `prompt` of a completion request. `text` has a MARKER for each image."""
    return {"prompt_string": text, "multimodal_data": list(images)}

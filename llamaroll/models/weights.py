"""Draw random weights that make a wrong recurrent state show in the logits.

Small uniform weights would hide a wrong state, because a changed token then moves the logits by 1e-4 or less. With
these weights, signals keep their size from layer to layer, and states decay slowly.
"""

import re
import zlib

import gguf
import numpy as np
from numpy.typing import NDArray

from llamaroll.models.writer import Blocks

# Each rule is a pattern for a tensor's name, a mean and a standard deviation. The first rule that matches applies.
_RULES = [
    (r"token_embd\.weight", 0.0, 1.0),
    (r"ssm_a$|ssm_a\.", -0.15, 0.03),  # This is the logarithm of the decay.
    (r"ssm_d$|ssm_d\.", 0.3, 0.05),  # This weighs the skip connection around the state.
    (r"time_mix_(decay|w0)\.", -2.0, 0.2),  # This is RWKV's decay.
    # With larger norms, the state's term would dwarf the skip connection, and lose precision where it is near zero.
    (r"ssm_[bc]_norm", 0.4, 0.05),
    (r"res_score", 0.0, 0.1),  # This vector is used as a matrix.
    (r"lerp", 0.5, 0.1),
    (r"\.bias$", 0.0, 0.1),
    (r"norm|time_mix_ln", 1.0, 0.1),
    (r"conv(1d)?(_[qkv])?(\.weight)?$", 0.5, 0.2),
]

_FACTORS: dict[str, dict[int, float]] = {
    "Q4_0": {0: 1},
    "Q5_0": {0: 1},
    "Q8_0": {0: 1},
    "Q4_K": {0: 1, 2: 7.5},
    "Q5_K": {0: 1, 2: 15.5},
    "Q6_K": {208: 1},
    "Q3_K": {108: 1},
    "IQ3_S": {0: 1},
    "IQ4_NL": {0: 1},
    "IQ4_XS": {0: 1},
}
"""The byte offset and the relative size of each F16 factor in a block. A second factor centres the values on zero."""
_SAMPLE = 256
"""The number of blocks from which the spread of a matrix's values is estimated."""


def draw(name: str, shape: tuple[int, ...], seed: int, *, routed: bool = False) -> NDArray[np.float32]:
    """Draw a tensor's values. `shape` is in ggml's order, so its first number is the fan-in."""
    if "exp_probs_b" in name and not routed:
        # Where an architecture insists on one expert, biases that lie far apart keep rounding from changing the choice.
        return -4 * np.arange(np.prod(shape), dtype=np.float32).reshape(shape[::-1])
    default = (0.0, shape[0] ** -0.5) if len(shape) > 1 else (0.7, 0.1)
    mean, deviation = next((rule[1:] for rule in _RULES if re.search(rule[0], name)), default)
    generator = np.random.default_rng([seed, zlib.crc32(name.encode())])
    return (mean + deviation * generator.standard_normal(shape[::-1], np.float32)).astype(np.float32)


def draw_blocks(name: str, shape: tuple[int, ...], kind: gguf.GGMLQuantizationType) -> Blocks:
    """Draw a quantized matrix whose products keep a signal's size. Only the factors of its blocks are not random."""
    values, size = gguf.GGML_QUANT_SIZES[kind]
    if kind.name == "BF16":
        return Blocks(kind, gguf.quants.quantize(draw(name, shape, seed=1), kind))
    generator = np.random.default_rng(zlib.crc32(name.encode()))
    blocks = generator.integers(0, 256, (int(np.prod(shape)) // values, size), np.uint8)
    if kind.name == "Q8_0":
        blocks[blocks == 0x80] = 0  # The quantizer never writes -128, and kernels that negate a value rely on that.
    if kind.name == "MXFP4":  # Its factor is a power of two, and its values have a spread of 5.8.
        blocks[:, 0] = 128 + round(np.log2(shape[0] ** -0.5 / 5.8))
        return Blocks(kind, blocks.reshape(*shape[:0:-1], -1))

    def scale(by: NDArray[np.float64]) -> None:
        for offset, factor in _FACTORS[kind.name].items():
            blocks[:, offset : offset + 2] = (factor * by).astype(np.float16).view(np.uint8).reshape(-1, 2)

    signs = generator.choice([-1.0, 1.0], len(blocks))
    scale(signs)
    scale(signs * shape[0] ** -0.5 / gguf.quants.dequantize(blocks[:_SAMPLE], kind).std())
    return Blocks(kind, blocks.reshape(*shape[:0:-1], -1))

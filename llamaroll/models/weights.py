"""Draw random weights that make a wrong recurrent state show in the logits.

Small uniform weights would hide a wrong state, because a changed token then moves the logits by 1e-4 or less. With
these weights, signals keep their size from layer to layer, and states decay slowly.
"""

import re
import zlib

import numpy as np
from numpy.typing import NDArray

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


def draw(name: str, shape: tuple[int, ...], seed: int) -> NDArray[np.float32]:
    """Draw a tensor's values. `shape` is in ggml's order, so its first number is the fan-in."""
    if "exp_probs_b" in name:
        # Where an architecture insists on one expert, biases that lie far apart keep rounding from changing the choice.
        return -4 * np.arange(np.prod(shape), dtype=np.float32).reshape(shape[::-1])
    default = (0.0, shape[0] ** -0.5) if len(shape) > 1 else (0.7, 0.1)
    mean, deviation = next((rule[1:] for rule in _RULES if re.search(rule[0], name)), default)
    generator = np.random.default_rng([seed, zlib.crc32(name.encode())])
    return (mean + deviation * generator.standard_normal(shape[::-1], np.float32)).astype(np.float32)

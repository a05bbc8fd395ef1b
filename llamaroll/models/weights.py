"""Random weights under which a wrong recurrent state shows in the logits.

Small uniform weights hide it: a changed token moves the logits by 1e-4 or less. Here signals keep their size from
layer to layer, and states decay slowly.
"""

import re
import zlib

import numpy as np
from numpy.typing import NDArray

# (pattern, mean, deviation); the first match wins.
_RULES = [
    (r"token_embd\.weight", 0.0, 1.0),
    (r"ssm_a$|ssm_a\.", -0.15, 0.03),  # the log of the decay
    (r"ssm_d$|ssm_d\.", 0.3, 0.05),  # the path around the state
    (r"time_mix_(decay|w0)\.", -2.0, 0.2),  # RWKV's decay
    (r"ssm_[bc]_norm", 0.4, 0.05),  # or the state's term dwarfs that path, and cancels badly near zero
    (r"res_score", 0.0, 0.1),  # a vector that is used as a matrix
    (r"lerp", 0.5, 0.1),
    (r"\.bias$", 0.0, 0.1),
    (r"norm|time_mix_ln", 1.0, 0.1),
    (r"conv(1d)?(_[qkv])?(\.weight)?$", 0.5, 0.2),
]


def draw(name: str, shape: tuple[int, ...], seed: int) -> NDArray[np.float32]:
    """A tensor's values. `shape` is in ggml's order, so its first number is the fan-in."""
    if "exp_probs_b" in name:
        # Far-apart biases settle the choice where an architecture insists on one expert.
        return -4 * np.arange(np.prod(shape), dtype=np.float32).reshape(shape[::-1])
    default = (0.0, shape[0] ** -0.5) if len(shape) > 1 else (0.7, 0.1)
    mean, deviation = next((rule[1:] for rule in _RULES if re.search(rule[0], name)), default)
    generator = np.random.default_rng([seed, zlib.crc32(name.encode())])
    return (mean + deviation * generator.standard_normal(shape[::-1], np.float32)).astype(np.float32)

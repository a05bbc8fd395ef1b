"""Counts how much the result of a quantized matrix product depends on the size of its batch."""

import numpy as np

from llamaroll.native import matrix
from llamaroll.native.library import Library

FORMATS = (("Q8_0", False), ("Q4_K", False), ("Q5_K", False), ("Q6_K", False), ("Q4_0", True), ("Q4_K", True))
"""The types of the weights that people download, each with whether it is repacked."""
_ROWS, _WIDTH, _MOST_COLUMNS = 64, 1024, 16


def variants(library: Library) -> int:
    """Counts the bit patterns that one column gets as its batch grows from 2 to 16 columns, summed over the formats."""
    generator = np.random.default_rng(0)
    weights, columns = (generator.standard_normal((count, _WIDTH), np.float32) for count in (_ROWS, _MOST_COLUMNS))
    total = 0
    for kind, repacked in FORMATS:
        rows = matrix.quantized(library, kind, weights)
        batches = (columns[:count] for count in range(2, _MOST_COLUMNS + 1))
        total += len({matrix.multiply(library, kind, rows, batch, repacked=repacked)[0].tobytes() for batch in batches})
    return total

"""Quantized weights times a few columns, against the same columns one at a time, which take stock's code."""

import itertools

import gguf
import numpy as np
import pytest
import support

from llamaroll.checks.driver import jobs, products
from llamaroll.harness import lab, pool
from llamaroll.native import matrix

ROWS, WIDTH = 72, 768
"""Three threads get uneven shares of these rows, and two get uneven shares of the three blocks of a K-quant."""
COUNTS = (2, 3, 8, 15, 16, 17, 64, 65)
LAYOUTS = {  # The bytes of a block that hold F16 scales, those that hold quants, and the least and greatest of these.
    "Q8_0": (slice(0, 2), slice(2, None), 0x80, 0x7F),
    "Q4_0": (slice(0, 2), slice(2, None), 0x00, 0xFF),
    "Q4_K": (slice(0, 4), slice(16, None), 0x00, 0xFF),
    "Q5_K": (slice(0, 4), slice(16, None), 0x00, 0xFF),
    "Q6_K": (slice(208, 210), slice(0, 192), 0x00, 0xFF),
}
each_format = pytest.mark.parametrize(("kind", "repacked"), products.FORMATS)


@pytest.fixture(autouse=True)
def _needs_avx2(library):
    if not library.c.ggml_cpu_has_avx2():
        pytest.skip("the kernel needs AVX2")


def weights(kind, quants=None):
    """Rows of random bytes with moderate scales. `quants` replaces every byte that holds quants."""
    generator, (scales, where, *_) = np.random.default_rng(1), LAYOUTS[kind]
    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = generator.integers(0, 256, (ROWS * WIDTH // values, size), np.uint8)
    halves = blocks[:, scales].view(np.float16)
    halves[:] = generator.uniform(0.5, 1, halves.shape) * generator.choice([-0.01, 0.01], halves.shape)
    if quants is not None:
        blocks[:, where] = quants
    return blocks.reshape(ROWS, -1)


def plain(kind, rows):
    return gguf.dequantize(rows, gguf.GGMLQuantizationType[kind]).astype(np.float64)


def rounding(kind, columns):
    """The most that F32 sums may differ by: four roundings of the largest terms that the rows' scales allow."""
    largest = np.maximum(*(np.abs(plain(kind, weights(kind, byte))) for byte in LAYOUTS[kind][2:]))
    return 4 * np.finfo(np.float32).eps * (np.abs(columns) @ largest.T)


def random_columns(*shape):
    return np.random.default_rng(2).standard_normal((*shape, WIDTH), np.float32)


def one_at_a_time(library, kind, rows, columns, repacked):
    found = [matrix.multiply(library, kind, rows, column, repacked=repacked) for column in columns.reshape(-1, WIDTH)]
    return np.reshape(found, (*columns.shape[:-1], ROWS))


@each_format
def test_a_batch_is_its_columns_one_at_a_time(library, kind, repacked):
    rows, columns = weights(kind), random_columns(max(COUNTS))
    expected, limit = one_at_a_time(library, kind, rows, columns, repacked), rounding(kind, columns)
    for count, threads in itertools.product(COUNTS, (1, 2, 3)):
        found = matrix.multiply(library, kind, rows, columns[:count], repacked=repacked, threads=threads)
        assert np.max(np.abs(found - expected[:count]) / limit[:count]) <= 1, (count, threads)


@each_format
def test_columns_may_have_three_dimensions_and_gaps(library, kind, repacked):
    rows, wide = weights(kind), np.concatenate([random_columns(8, 16), np.full((8, 16, 40), np.nan, np.float32)], -1)
    padded = wide[..., :WIDTH]
    views = {
        "a token of each sequence": np.ascontiguousarray(padded[:3, :1]),
        "drafts of several sequences": np.ascontiguousarray(padded[:4]),
        "padded columns": padded[0],
        "every other column": padded[0, :6:2],
        "the end of each sequence": padded[:3, -5:],
        "swapped axes": padded[:2, :7].swapaxes(0, 1),
    }
    for (name, columns), threads in itertools.product(views.items(), (1, 2, 3)):
        found = matrix.multiply(library, kind, rows, columns, repacked=repacked, threads=threads)
        error = np.abs(found - one_at_a_time(library, kind, rows, columns, repacked))
        assert np.max(error / rounding(kind, columns)) <= 1, (name, threads)


@each_format
@pytest.mark.parametrize("end", [0, 1], ids=["least", "greatest"])
def test_extreme_quants_do_not_overflow_a_sum(library, kind, repacked, end):
    """Values of 127 are quantized without loss, so the product is also compared with exact arithmetic."""
    rows = weights(kind, LAYOUTS[kind][2 + end])
    signs = np.sign(random_columns(max(COUNTS)))
    signs[0], signs[1] = 1, -1
    # A K-quant's column is scaled so that the first largest value of each 256 is -127. These get +127 for the rest.
    signs[2:4] = signs[:2] * np.where(np.arange(WIDTH) % 256, 1, -1)
    signs[4:8] = [np.where(np.arange(WIDTH) // run % 2, 1, -1) for run in (1, 2, 4, 16)]
    columns = 127 * signs
    limit = rounding(kind, columns)
    for expected in (one_at_a_time(library, kind, rows, columns, repacked), columns @ plain(kind, rows).T):
        for count in COUNTS:
            found = matrix.multiply(library, kind, rows, columns[:count], repacked=repacked)
            assert np.max(np.abs(found - expected[:count]) / limit[:count]) <= 1, count


@each_format
def test_the_limit_shows_one_wrong_bit_in_each_row(library, kind, repacked):
    rows, columns = weights(kind), random_columns(8)
    wrong = rows.copy()
    wrong[:, LAYOUTS[kind][1].start] ^= 1
    changed = (plain(kind, wrong) != plain(kind, rows)).any(axis=1)  # A scale of 0 hides the bit.
    found = matrix.multiply(library, kind, wrong, columns, repacked=repacked)
    error = np.abs(found - one_at_a_time(library, kind, rows, columns, repacked)) / rounding(kind, columns)
    assert changed.sum() > ROWS // 2
    assert np.array_equal(error.max(axis=0) > 1, changed)


@each_format
def test_a_column_has_the_same_bits_in_any_batch_that_the_kernel_takes(library, kind, repacked):
    rows, columns = weights(kind), random_columns(16 if library.c.ggml_cpu_has_avx512() else 64)
    expected = matrix.multiply(library, kind, rows, columns, repacked=repacked)
    for count, threads in itertools.product([n for n in COUNTS if n <= len(columns)], (1, 2, 3)):
        found = matrix.multiply(library, kind, rows, columns[-count:], repacked=repacked, threads=threads)
        assert found.tobytes() == expected[-count:].tobytes(), (count, threads)


def test_the_count_of_variants_is_one_for_each_format_and_more_on_stock(patched, stock):
    def count(worker, subject):
        return worker.call(jobs.COUNTS["product-variants"], subject)

    subjects = [lab.Subject(support.tiny_model("llama"))]
    [ours], [theirs] = (pool.spread(build, count, subjects, jobs=1) for build in (patched, stock))
    assert ours == len(products.FORMATS) < theirs

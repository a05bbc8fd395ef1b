"""The kernels that have the same bits: right against exact arithmetic, and equal however the work is cut up."""

import itertools

import numpy as np
import ops
import pytest
import support

ROWS, WIDTH = 72, 768
"""These rows end in part of a tile, and two threads get uneven shares of the three blocks of a K-quant."""
COUNTS = (1, 2, 3, 7, 8, 17, 64, 65, 150)
LAYOUTS = {  # The bytes of a block that hold F16 scales, those that hold quants, and the least and greatest of these.
    "Q8_0": (slice(0, 2), slice(2, None), 0x80, 0x7F),
    "Q4_0": (slice(0, 2), slice(2, None), 0x00, 0xFF),
    "Q4_1": (slice(0, 4), slice(4, None), 0x00, 0xFF),
    "Q5_0": (slice(0, 2), slice(2, None), 0x00, 0xFF),
    "Q5_1": (slice(0, 4), slice(4, None), 0x00, 0xFF),
    "Q4_K": (slice(0, 4), slice(16, None), 0x00, 0xFF),
    "Q5_K": (slice(0, 4), slice(16, None), 0x00, 0xFF),
    "Q6_K": (slice(208, 210), slice(0, 192), 0x00, 0xFF),
    "Q2_K": (slice(80, 84), slice(16, 80), 0x00, 0xFF),
    "Q3_K": (slice(108, 110), slice(0, 96), 0x00, 0xFF),
    "Q1_0": (slice(0, 2), slice(2, None), 0x00, 0xFF),
    "Q2_0": (slice(0, 2), slice(2, None), 0x00, 0xFF),
    "TQ1_0": (slice(52, 54), slice(0, 52), 0x00, 0xFF),
    "TQ2_0": (slice(64, 66), slice(0, 64), 0x00, 0xFF),
    "IQ1_S": (slice(0, 2), slice(2, 34), 0x00, 0xFF),
    "IQ1_M": (slice(0, 0), slice(0, 48), 0x00, 0xFF),
    "IQ2_XXS": (slice(0, 2), slice(2, None), 0x00, 0xFF),
    "IQ2_XS": (slice(0, 2), slice(2, 66), 0x00, 0xFF),
    "IQ2_S": (slice(0, 2), slice(2, 74), 0x00, 0xFF),
    "IQ3_XXS": (slice(0, 2), slice(2, 66), 0x00, 0xFF),
    "IQ3_S": (slice(0, 2), slice(2, 106), 0x00, 0xFF),
    "IQ4_NL": (slice(0, 2), slice(2, None), 0x00, 0xFF),
    "IQ4_XS": (slice(0, 2), slice(8, None), 0x00, 0xFF),
    "MXFP4": (slice(0, 0), slice(1, None), 0xFF, 0x77),
    "NVFP4": (slice(0, 0), slice(4, None), 0xFF, 0x77),
}
TUNED = [*((kind, False) for kind in LAYOUTS), *((kind, True) for kind in ("Q4_0", "Q4_K", "IQ4_NL", "MXFP4"))]
OTHERS = [("F32", False), ("F16", False), ("BF16", False)]
each_tuned_format = pytest.mark.parametrize(("kind", "repacked"), TUNED)
each_format = pytest.mark.parametrize(("kind", "repacked"), TUNED + OTHERS)


@pytest.fixture(autouse=True)
def _needs_avx2(library, request):
    if "kind" in request.fixturenames and not support.cpu_has(library, "AVX2"):
        pytest.skip("the tuned kernels and these layouts need AVX2")


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def random_bytes(library, kind, quants=None):
    """Rows of random bytes with moderate scales. `quants` replaces every byte that holds quants."""
    generator, (scales, where, *_) = np.random.default_rng(1), LAYOUTS[kind]
    traits = library.c.ggml_get_type_traits(getattr(library.c, f"GGML_TYPE_{kind}"))
    values, size = traits.blck_size, traits.type_size
    blocks = generator.integers(0, 256, (ROWS * WIDTH // values, size), np.uint8)
    halves = blocks[:, scales].view(np.float16)
    halves[:] = generator.uniform(0.5, 1, halves.shape) * generator.choice([-0.01, 0.01], halves.shape)
    if kind == "MXFP4":
        blocks[:, 0] = 120 + blocks[:, 0] % 2
    if kind == "NVFP4":  # The first scale is not drowned by the others.
        blocks[:, 0] |= 0x60
    if kind == "IQ1_M":  # These bits are the top of its F16.
        blocks[:, -1] = blocks[:, -1] & 0x8F | 0x20
    if quants is not None:
        blocks[:, where] = quants
    return blocks.reshape(ROWS, -1)


def any_rows(library, kind):
    """Some formats take long to quantize."""
    return random_bytes(library, kind) if kind in LAYOUTS else ops.quantized(library, kind, normal(1, ROWS, WIDTH))


def rounding(library, kind, columns):
    """The most that F32 sums may differ by: four roundings of the largest terms that the rows' scales allow."""
    bytes_ = (*LAYOUTS[kind][2:], None)  # The ends of a table are not its largest values at each place.
    largest = np.max([np.abs(ops.plain(library, kind, random_bytes(library, kind, byte))) for byte in bytes_], axis=0)
    return 4 * np.finfo(np.float32).eps * (np.abs(columns) @ largest.T)


def whole_columns():
    """Columns that are quantized without loss, since each block has whole numbers up to 127. Some have no others."""
    columns = np.random.default_rng(2).integers(-127, 128, (20, WIDTH)).astype(np.float32)
    columns[:, ::32] = 127
    columns[0], columns[1] = 127, -127
    columns[2:6] = [np.where(np.arange(WIDTH) // run % 2, 127, -127) for run in (1, 2, 4, 16)]
    return columns


@each_tuned_format
@pytest.mark.parametrize("end", [None, 2, 3], ids=["random", "least", "greatest"])
def test_a_product_is_exact_but_for_rounding(library, kind, repacked, end):
    rows, columns = random_bytes(library, kind, end and LAYOUTS[kind][end]), whole_columns()
    found = ops.multiply(library, kind, rows, columns, repacked=repacked)
    assert np.max(np.abs(found - columns @ ops.plain(library, kind, rows).T) / rounding(library, kind, columns)) <= 1


@each_tuned_format
def test_that_limit_shows_one_wrong_bit_in_each_row(library, kind, repacked):
    rows, columns = random_bytes(library, kind), whole_columns()
    wrong = rows.copy()
    wrong[:, LAYOUTS[kind][1].start] ^= 1
    changed = (ops.plain(library, kind, wrong) != ops.plain(library, kind, rows)).any(
        axis=1
    )  # A scale of 0 hides the bit.
    found = ops.multiply(library, kind, wrong, columns, repacked=repacked)
    error = np.abs(found - columns @ ops.plain(library, kind, rows).T) / rounding(library, kind, columns)
    assert changed.sum() > ROWS // 2
    assert np.array_equal(error.max(axis=0) > 1, changed)


@each_format
def test_a_product_is_as_accurate_as_stocks(library, kind, repacked):
    rows, columns = any_rows(library, kind), normal(2, 64, WIDTH)
    if not kind.startswith(("IQ1", "IQ2", "IQ3")):
        rows = ops.quantized(library, kind, normal(1, ROWS, WIDTH))
    columns[0] = 0
    exact = columns @ ops.plain(library, kind, rows).T
    ours = ops.multiply(library, kind, rows, columns, repacked=repacked)
    stocks = [ops.multiply(library, kind, rows, each, repacked=repacked, same_bits=False) for each in columns]
    assert np.std(ours - exact) <= 1.02 * np.std(stocks - exact) + 1e-7 * np.std(exact)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(("height", "width"), [(1, 1), (3, 5), (37, 41)])
def test_floats_may_have_any_shape(library, dtype, height, width):
    rows, columns = normal(1, 2, height, width).astype(dtype), normal(2, 6, 11, width)
    exact = columns @ np.repeat(rows, 3, axis=0).swapaxes(1, 2).astype(np.float64)
    assert np.abs(ops.multiply(library, None, rows, columns, threads=3) - exact).max() < 1e-5


@each_format
def test_a_column_has_the_same_bits_in_any_batch(library, kind, repacked):
    rows, columns = any_rows(library, kind), normal(2, max(COUNTS), WIDTH)
    expected = np.array([ops.multiply(library, kind, rows, column, repacked=repacked) for column in columns])
    for count, threads in itertools.product(COUNTS, (1, 2, 3)):
        found = ops.multiply(library, kind, rows, columns[-count:], repacked=repacked, threads=threads)
        assert found.tobytes() == expected[-count:].tobytes(), (count, threads)


@each_format
def test_columns_may_have_three_dimensions_and_gaps(library, kind, repacked):
    rows, wide = any_rows(library, kind), normal(2, 4, 8, WIDTH + 40)
    wide[..., WIDTH:] = np.nan
    padded = wide[..., :WIDTH]
    for columns in (padded[:3, :1], padded[0, :6:2], padded[:3, -5:], padded[:2, :7].swapaxes(0, 1)):
        expected = ops.multiply(library, kind, rows, columns.reshape(-1, WIDTH).copy(), repacked=repacked)
        assert ops.multiply(library, kind, rows, columns, repacked=repacked, threads=2).tobytes() == expected.tobytes()


def routed(library, kind, repacked, tokens, **options):
    rows, columns = (
        np.array([np.roll(any_rows(library, kind), i, 0) for i in range(5)]),
        normal(2, 150, 1, WIDTH)[:tokens],
    )
    experts = np.argsort(normal(3, 150, 5))[:tokens, :3].astype(np.int32)
    found = ops.multiply(library, kind, rows, columns, repacked=repacked, experts=experts, **options)
    return found, rows, columns[:, 0], experts


@each_format
def test_an_expert_has_the_bits_of_its_own_matrix(library, kind, repacked):
    for tokens, threads in ((1, 2), (9, 1), (150, 3)):
        found, rows, columns, experts = routed(library, kind, repacked, tokens, threads=threads)
        each = np.array([ops.multiply(library, kind, matrix, columns, repacked=repacked) for matrix in rows])
        assert found.tobytes() == each[experts, np.arange(tokens)[:, None]].tobytes()


@pytest.mark.parametrize(("kind", "repacked"), [("F16", False), ("Q6_K", False), ("Q4_K", True)], ids=str)
def test_without_the_flag_a_column_depends_on_its_batch(library, kind, repacked):
    """These take llamafile's kernels, the tiled ones, and those for repacked weights."""
    rows, columns = ops.quantized(library, kind, normal(1, ROWS, WIDTH)), normal(2, 64, WIDTH)
    alone, together = (
        ops.multiply(library, kind, rows, columns[:count], repacked=repacked, same_bits=False)[0] for count in (1, 64)
    )
    assert alone.tobytes() != together.tobytes()


@pytest.mark.parametrize("kind", ["Q6_K"])
def test_without_the_flag_an_expert_depends_on_other_tokens(library, kind):
    alone, together = (routed(library, kind, False, tokens, same_bits=False)[0][0] for tokens in (1, 150))
    assert alone.tobytes() != together.tobytes()


CELLS, TOKENS = 700, 70


def attention(heads=8, groups=2, width=96, window=CELLS, growth=1):
    """The last tokens of a sequence. With a large `growth`, later cells get far higher scores than the first."""
    k, v = (normal(seed, CELLS, groups, width) for seed in (1, 2))
    k *= np.linspace(1, growth, CELLS, dtype=np.float32)[:, None, None]
    back = np.arange(CELLS - TOKENS, CELLS)[:, None] - np.arange(CELLS)
    mask = np.where((back >= 0) & (back < window), 0, -np.inf)
    return normal(3, TOKENS, heads, width), *(each.astype(np.float16) for each in (k, v, mask))


def exact_attention(q, k, v, mask, bias=0, cap=0, sinks=None):
    heads = q.shape[1]
    k, v = (np.repeat(each.astype(np.float64), heads // each.shape[1], axis=1) for each in (k, v))
    scores = np.einsum("thd,chd->thc", q, k) * q.shape[-1] ** -0.5
    scores = cap * np.tanh(scores / cap) if cap else scores
    scores += mask[:, None] * 2 ** (-bias * np.arange(1, heads + 1) / heads)[:, None]
    top = scores.max(axis=-1, keepdims=True)
    weights = np.exp(scores - top)
    total = weights.sum(axis=-1, keepdims=True) + (0 if sinks is None else np.exp(sinks[:, None] - top))
    return np.einsum("thc,chd->thd", weights / total, v)


CASES = {
    "grouped": ({}, {}),
    "one head each": ({"heads": 2, "width": 40}, {}),
    "one group": ({"heads": 64, "groups": 1, "width": 32}, {}),
    "sliding": ({"window": 45}, {}),
    "growing scores": ({"growth": 40}, {}),
    "capped": ({"growth": 10}, {"cap": 5}),
    "sinks": ({"window": 45}, {"sinks": np.linspace(-3, 6, 8, dtype=np.float32)}),
    "ALiBi": ({}, {"bias": 8}),
}


@pytest.fixture(params=CASES)
def case(request):
    shape, options = CASES[request.param]
    q, k, v, mask = attention(**shape)
    if "bias" in options:
        mask -= np.abs(np.arange(CELLS - TOKENS, CELLS)[:, None] - np.arange(CELLS))
    return (q, k, v, mask), options


def test_attention_is_exact_but_for_rounding(library, case):
    inputs, options = case
    assert np.abs(ops.attend(library, *inputs, **options) - exact_attention(*inputs, **options)).max() < 1e-4


def test_attention_has_the_same_bits_in_any_batch(library, case):
    (q, k, v, mask), options = case
    expected = ops.attend(library, q, k, v, mask, **options)
    for count, threads in itertools.product((1, 2, 7, 33), (1, 2, 3, 8)):
        seen = CELLS - TOKENS + 5 + count
        part = q[5 : 5 + count], k[:seen], v[:seen], mask[5 : 5 + count, :seen].copy()
        assert ops.attend(library, *part, threads=threads, **options).tobytes() == expected[5 : 5 + count].tobytes()


def test_attention_has_the_same_bits_in_scattered_cells(library, case):
    (q, k, v, mask), options = case
    order = np.random.default_rng(4).permutation(CELLS + 300).astype(np.int32)
    keys, values = (np.full((CELLS + 300, *each.shape[1:]), np.nan, np.float16) for each in (k, v))
    wider = np.full((TOKENS, CELLS + 300), -np.inf, np.float16)
    keys[order[:CELLS]], values[order[:CELLS]], wider[:, order[:CELLS]] = k, v, mask
    expected = ops.attend(library, q, k, v, mask, **options).tobytes()
    assert ops.attend(library, q, keys, values, wider, order=order, threads=3, **options).tobytes() == expected
    assert ops.attend(library, q, keys, values, wider, **options).tobytes() != expected


@pytest.mark.parametrize("threads", [1, 8])
def test_an_infinite_value_harms_only_the_tokens_that_see_it(library, threads):
    q, k, v, mask = attention()
    expected = ops.attend(library, q, k, v, mask)
    k[-1], v[-1] = np.nan, np.inf
    found = ops.attend(library, q[-3:], k, v, mask[-3:], threads=threads)
    assert found[:-1].tobytes() == expected[-3:-1].tobytes()
    assert np.isnan(found[-1]).all()


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q5_1", "BF16"])
def test_attention_reads_a_quantized_cache(library, kind):
    q, k, v, mask = attention()
    k, v = (ops.quantized(library, kind, each.astype(np.float32)) for each in (k, v))
    found = ops.attend(library, q, k, v, mask, kind=kind)
    assert np.abs(found - exact_attention(q, *(ops.plain(library, kind, each) for each in (k, v)), mask)).max() < 1e-5
    assert ops.attend(library, q[:1], k, v, mask[:1], kind=kind, threads=4).tobytes() == found[0].tobytes()


@pytest.mark.parametrize("span", [1, 33, 256, CELLS])
def test_attention_has_the_same_bits_whoever_takes_its_spans(library, case, span):
    """The spans of 1 and 33 are too many to be kept, so there one thread takes them all."""
    (q, k, v, mask), options = case
    expected = ops.attend(library, q[-2:], k, v, mask[-2:], span=span, **options)
    assert np.abs(expected - exact_attention(q[-2:], k, v, mask[-2:], **options)).max() < 1e-4
    for threads in (3, 5, 64):
        found = ops.attend(library, q[-2:], k, v, mask[-2:], span=span, threads=threads, **options)
        assert found.tobytes() == expected.tobytes()


def test_without_the_flag_attention_depends_on_its_batch_and_its_threads(library):
    """These take the kernel for single queries, the one that splits the cells, and the tiled one."""
    q, k, v, mask = attention()
    found = [
        ops.attend(library, q[:count], k, v, mask[:count], threads=threads, same_bits=False)[0].tobytes()
        for count, threads in ((2, 1), (1, 2), (TOKENS, 1))
    ]
    assert len(set(found)) == 3


def test_of_equal_scores_the_earlier_position_is_chosen(library):
    scores, order = np.array([[0, 0, 0, 1, 0, -np.inf]], np.float32), np.array([4, 3, 1, 0, 2, -1], np.int32)
    assert ops.top_k(library, scores, 3, order).tolist() == [[3, 4, 1]]


@pytest.mark.parametrize(("channels", "taps"), [(64, 4), (37, 4), (48, 3), (5, 7)])
def test_a_convolution_is_right_and_has_the_same_bits_in_any_batch(library, channels, taps):
    inputs, weights = normal(1, 2, channels, 29 + taps), normal(2, channels, taps)
    windows = np.lib.stride_tricks.sliding_window_view(inputs.astype(np.float64), taps, axis=-1)
    expected = ops.convolve(library, inputs, weights)
    assert np.abs(expected - np.einsum("sctk,ck->stc", windows, weights)).max() < 1e-5
    for count, threads in itertools.product((1, 2, 7), (1, 3)):
        found = ops.convolve(library, inputs[..., 5 : 4 + count + taps].copy(), weights, threads=threads)
        assert found.tobytes() == expected[:, 5 : 5 + count].tobytes()

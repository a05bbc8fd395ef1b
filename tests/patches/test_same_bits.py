"""The sixth promise, on whole models."""

import itertools

import gguf
import numpy as np
import pytest
import support

import llamaroll
from llamaroll.checks.driver import jobs
from llamaroll.harness import pool, tested
from llamaroll.models import sized, tiny
from llamaroll.models.architectures import CONTROLS, RECURRENT, choosing
from llamaroll.native.context import Context, Settings
from llamaroll.native.model import Model, tensors_wanted
from llamaroll.native.quantize import quantize

FORMATS = [
    *("Q8_0", "Q4_0", "Q4_K_M", "Q1_0", "Q2_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K_M", "Q5_K_M", "Q6_K", "TQ1_0"),
    *("TQ2_0", "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_M", "IQ3_XXS", "IQ3_M", "IQ4_NL", "IQ4_XS", "MXFP4_MOE"),
    *("F16", "BF16"),
]
"""Between them, these have every type of tensor that llama-quantize writes."""
LENGTH = 600
WAYS = [  # the size of a batch, the threads, whether the cache is unified, and whether another sequence shares batches
    (1, 1, False, False),
    (2, 2, True, True),
    (7, 3, False, True),
    (8, 4, True, False),
    (33, 1, True, True),
    (64, 2, False, False),
    (255, 3, True, True),
    (512, 4, False, False),
]


@pytest.fixture(autouse=True)
def _needs_avx2(library):
    if not support.cpu_has(library, "AVX2"):
        pytest.skip("the same bits are the default only with AVX2")


def logits(model, size, threads, unified, beside, *, replay=False, same_bits=None, quantized=False):
    mine, other = np.random.default_rng(0).integers(model.vocabulary, size=(2, LENGTH)).tolist()
    settings = {
        "threads": threads,
        "unified": unified,
        "replay": replay,
        "same_bits": same_bits,
        "quantized": quantized,
    }
    found = []
    with Context(
        model, Settings(sequences=2, length=768, ubatch=512, swa_full=False, flash=True, **settings)
    ) as context:
        context.decode(
            {0: other[:50]}
        )  # These cells are given up half-way, so that later tokens lie before earlier ones.
        for start in range(0, LENGTH, size):
            if start - size < LENGTH // 2 <= start:
                context.truncate(0, length=0)
            tokens = {0: other[start : start + size - start % 3]} if beside and start % 3 < size else {}
            found.append(context.decode(tokens | {1: mine[start : start + size]})[1])
    found = np.concatenate(found)
    assert np.isfinite(found).all()
    return found


def differing_tokens(library, path, **options):
    with Model(library, path) as model:
        expected, *others = (logits(model, *way, replay=i % 3 == 2, **options) for i, way in enumerate(WAYS))
    return [int((each.view(np.uint32) != expected.view(np.uint32)).any(axis=1).sum()) for each in others]


@pytest.mark.parametrize("quant", ["F32", "Q8_0"])
@pytest.mark.parametrize(
    "architecture",
    [name if name == "qwen35moe" else pytest.param(name, marks=pytest.mark.slow) for name in (*RECURRENT, *CONTROLS)],
)
def test_no_bit_depends_on_batches_threads_or_cells(library, architecture, quant, tmp_path):
    path = tested.models(library.build, [architecture])[0].subjects[0].path
    # llama.cpp's quantizer would narrow a tensor that these do not multiply as a matrix.
    if quant != "F32" and ("rwkv" in architecture or architecture == "qwen4exp"):
        tiny.write(path := tmp_path / "narrow.gguf", architecture, library.build.base, quantized=True)
    elif quant != "F32":
        quantize(library, path, path := tmp_path / "narrow.gguf", quant)
    must_ask = architecture in CONTROLS or support.cpu_has(library, "AMX_INT8")
    assert not any(differing_tokens(library, path, same_bits=must_ask or None))


def mixture(library, quant):
    keys = choosing("qwen35moe") | {"expert_count": 16, "embedding_length": 256, "expert_feed_forward_length": 256}
    return sized.quantized(
        "qwen35moe", keys, lambda path: tensors_wanted(library, path), quant, lambda *names: quantize(library, *names)
    )


@pytest.mark.slow
@pytest.mark.parametrize("quant", ["Q4_0", "Q4_K_M"])
def test_a_routed_mixture_has_the_same_bits_where_stocks_arithmetic_has_not(library, quant):
    assert not any(differing_tokens(library, mixture(library, quant)))
    assert all(differing_tokens(library, mixture(library, quant), same_bits=False))


def in_format(library, source, destination, quant):
    """Quantizes as llama-quantize does, with an importance matrix of ones.

    llama.cpp has no fallback for a matrix that is too narrow for Q1_0, so such a one is asked for in Q8_0.
    """
    c, ffi = library.c, library.ffi
    tensors = gguf.GGUFReader(source).tensors
    kept = [
        (
            ffi.new("char[]", each.name.encode()),
            np.ones(each.data[..., 0, :].size if each.data.ndim > 1 else 1, np.float32),
        )
        for each in tensors
    ]
    entries = [(name, ffi.from_buffer("float[]", ones), ones.size) for name, ones in kept]
    params = ffi.new("llama_model_quantize_params *", c.llama_model_quantize_default_params())
    params.ftype = getattr(c, f"LLAMA_FTYPE_MOSTLY_{quant}")
    params.imatrix = matrix = ffi.new("struct llama_model_imatrix_data[]", [*entries, (ffi.NULL, ffi.NULL, 0)])
    narrow = [ffi.new("char[]", each.name.encode()) for each in tensors if quant == "Q1_0" and each.shape[0] % 128]
    overrides = [*((name, c.GGML_TYPE_Q8_0) for name in narrow), (ffi.NULL, 0)]
    params.tt_overrides = types = ffi.new("struct llama_model_tensor_override[]", overrides)
    assert ffi.NULL not in (matrix, types)
    assert c.llama_model_quantize(bytes(source), bytes(destination), params) == 0
    return destination


@pytest.mark.slow
@pytest.mark.parametrize("quant", FORMATS)
def test_every_format_has_the_same_bits_by_default(library, quant, tmp_path):
    """A batch of 2, 7 or 8 is also what verifies a draft."""
    keys = choosing("qwen35moe") | {"expert_count": 4, "embedding_length": 256, "expert_feed_forward_length": 256}
    source = sized.model("qwen35moe", keys, lambda path: tensors_wanted(library, path))
    path = in_format(library, source, tmp_path / "model.gguf", quant)
    assert not any(differing_tokens(library, path, quantized=FORMATS.index(quant) % 2 == 1))


def test_they_are_the_default_for_every_recurrent_model_and_the_check_compares_bits(patched):
    def facts(worker, model):
        return worker.call(jobs.examine, model.open(worker))

    models = tested.models(patched)
    found = dict(zip((model.name for model in models), pool.spread(patched, facts, models), strict=True))
    assert {name for name, each in found.items() if each.same_bits} == set(RECURRENT)
    assert {(each.calibration.compared, each.calibration.tolerance) for each in found.values()} == {("bits", 0)}


@pytest.mark.parametrize(
    ("quant", "settings", "default"),
    [
        ("Q8_0", {"flash": True}, True),
        ("F16", {"flash": True}, True),
        ("BF16", {"flash": True}, True),
        ("Q8_0", {"flash": True, "flash_kernel": "DISABLED"}, False),
        ("Q8_0", {"quantized": True}, True),
        ("Q8_0", {}, False),
    ],
)
def test_they_are_the_default_only_where_they_cost_no_time(library, quant, settings, default, tmp_path):
    if default and support.cpu_has(library, "AMX_INT8"):
        pytest.skip("AMX takes these weights, if the system lets it")
    quantize(library, support.tiny_model("qwen35"), tmp_path / "model.gguf", quant)
    with Model(library, tmp_path / "model.gguf") as model:
        for asked in (None, True, False):
            with Context(model, Settings(same_bits=asked, **settings)) as context:
                assert context.same_bits is (default if asked is None else asked)
                cause = "turned off" if asked is False else "flash attention" if settings else "cache"
                assert context.same_bits_cause is None if context.same_bits else cause in context.same_bits_cause


@pytest.mark.parametrize("value", ["0", "1"])
@pytest.mark.parametrize("architecture", ["qwen35", "llama"])
def test_a_variable_sets_the_default(open_model, monkeypatch, architecture, value):
    monkeypatch.setenv("LLAMA_SAME_BITS", value)
    with Context(open_model(architecture), Settings(flash=True)) as context:
        assert context.same_bits is (value == "1")


def test_python_says_which_arithmetic_a_context_has(library):
    for architecture, asked in itertools.product(("qwen35", "llama"), (None, True, False)):
        with llamaroll.load(support.tiny_model(architecture), same_bits=asked) as model:
            expected = architecture == "qwen35" if asked is None else asked
            assert model.context().same_bits is model.context(unified=True).same_bits is expected
            assert model.context(precise=True).same_bits is (asked is not False)
    with pytest.raises(llamaroll.ArgumentError, match="same_bits"):
        llamaroll.load(support.tiny_model("llama"), same_bits="no")


@pytest.mark.slow
def test_python_gives_the_plain_text_with_drafts_forks_and_batches(library, talking):
    prompt = "The cat sat on the mat. The cat saw a bird. The bird saw the cat. The cat"
    samplers = [{"max_tokens": 24, "logprobs": 0, "temperature": 0.9 * (seed > 0), "seed": seed} for seed in range(4)]

    def outcome(generation):
        generation.read()
        return [(each.token, each.logprob) for each in generation.logprobs]

    with llamaroll.load(talking("talking-hybrid", quantized=True)) as model:
        plain = [outcome(model.generate(model.tokenize(prompt), **options)) for options in samplers]
        assert len({tuple(each) for each in plain}) == len(samplers)
        for depth, unified in zip((1, 3, 8, 20, None), itertools.cycle((False, True))):
            with model.context(sequences=5, unified=unified, length=256) as context:
                first = context.sequence()
                first.extend(model.tokenize(prompt + " will be taken back"))
                first.move_to(model.tokenize(prompt))
                draft = {"draft": llamaroll.PromptLookup()} | ({"depth": depth} if depth else {})
                tries = [first.fork().generate(**options, **draft) for options in samplers]
                llamaroll.Batch(tries).read()
                assert [outcome(each) for each in tries] == plain
                assert (
                    0 < sum(each.statistics.accepted for each in tries) < sum(each.statistics.drafted for each in tries)
                )


def logprobs(library, path, tokens, **settings):
    """Yields those of each 512 tokens, which get a context of their own."""
    with Model(library, path) as model:
        for start in range(0, len(tokens), 512):
            with Context(model, Settings(sequences=1, length=512, ubatch=512, threads=2, **settings)) as context:
                found = context.decode({0: tokens[start : start + 512]})[0].astype(np.float64)
            found -= found.max(axis=1, keepdims=True)
            yield found - np.log(np.exp(found).sum(axis=1, keepdims=True))


@pytest.fixture(scope="module")
def unrounded(library, talking):
    """SmolLM2 with weights and a cache in F32, so that it shares no rounding with what it judges."""
    with llamaroll.load(talking("smollm2")) as model:
        tokens = model.tokenize((support.ROOT / "docs/python.md").read_text())[:4096]
    return tokens, list(logprobs(library, talking("smollm2"), tokens, same_bits=False))


@pytest.mark.slow
@pytest.mark.parametrize("quant", FORMATS)
def test_a_real_model_is_as_accurate_as_with_stocks_arithmetic(library, talking, unrounded, tmp_path, quant):
    """Prints SmolLM2's KL divergence from its F32 self, with the same bits and without."""
    tokens, right = unrounded
    path = in_format(library, talking("smollm2"), tmp_path / "model.gguf", quant)

    def divergence(same_bits):
        found = logprobs(library, path, tokens, flash=True, same_bits=same_bits)
        return np.mean([(np.exp(p) * (p - q)).sum(axis=1) for p, q in zip(right, found, strict=True)])

    ours, stocks = divergence(same_bits=True), divergence(same_bits=False)
    print(f"{quant}: {ours:.3g} against {stocks:.3g}, {ours / stocks:.3f}")
    assert ours <= 1.02 * stocks

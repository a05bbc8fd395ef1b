import re

import gguf
import numpy as np
import pytest
import support

from llamaroll.checks.oracle.reference import Reference
from llamaroll.models import tiny, weights
from llamaroll.models.architectures import KEYS, RECURRENT
from llamaroll.native.context import Context, Settings
from llamaroll.native.model import Model
from llamaroll.native.quantize import quantize
from llamaroll.source import bases, store


@pytest.mark.parametrize("base", ["0.3.38", pytest.param("0.3.35", marks=pytest.mark.slow)])
def test_there_is_a_model_for_every_recurrent_architecture(base):
    source = store.of_base(bases.get(base))("show", f"{store.PRISTINE}:src/llama-arch.cpp")
    names = dict(re.findall(r'\{ (LLM_ARCH_\w+), +"(.*)" +\}', source))
    lists = source[source.index("bool llm_arch_is_recurrent") : source.index("bool llm_arch_is_diffusion")]
    assert {names[name] for name in re.findall(r"case (\w+):", lists)} == RECURRENT.keys() & set(tiny.known_to(base))


@pytest.mark.parametrize("architecture", RECURRENT)
def test_each_kind_of_state_shows_in_the_logits(open_model, architecture):
    model = open_model(architecture)
    reference = Reference(model, flash=False, threads=1)
    assert reference.calibration.noise < 1e-5
    names = Context(model, Settings(), watch=True).tensors.names
    # The 128-token compressor and the indexer's show in the state's bytes, not in the next logits.
    kinds = {re.sub(r"\d+$", "", name) for name in names if "hca" not in name and "lid" not in name}
    assert kinds
    for kind in kinds:
        assert reference.planted(kind) > 1e-2, kind


@pytest.mark.parametrize(("same_bits", "scale"), [("0", 1e-7), ("1", 0)], ids=["in the noise", "in every bit"])
def test_a_model_that_hides_its_state_is_inconclusive(tmp_path, monkeypatch, same_bits, scale):
    monkeypatch.setenv("LLAMA_SAME_BITS", same_bits)
    draw = weights.draw
    monkeypatch.setattr(weights, "draw", lambda name, *rest: draw(name, *rest) * (scale if "ssm_out" in name else 1))
    tiny.write(tmp_path / "weak.gguf", "qwen35", "0.3.38")
    found = support.verdicts("--model", tmp_path / "weak.gguf", "--scenario", "rewind-depths", status=2)
    assert list(found.values()) == ["inconclusive"]


def test_models_come_from_their_seed(tmp_path):
    for folder, seed in (("a", 1), ("b", 1), ("c", 2)):
        support.llamaroll("models", "Qwen3.5", "--seed", seed, "--out", tmp_path / folder)
    a, b, c = ((tmp_path / folder / "qwen35-f32.gguf").read_bytes() for folder in "abc")
    assert a == b != c


def in_q8_0(path):
    return {each.name for each in gguf.GGUFReader(path).tensors if each.tensor_type == gguf.GGMLQuantizationType.Q8_0}


@pytest.mark.parametrize(
    "architecture",
    [name if name in ("inkling2_loop", "metis16") else pytest.param(name, marks=pytest.mark.slow) for name in KEYS],
)
def test_a_quantized_model_has_llama_quantizes_types_and_decodes(library, architecture, tmp_path):
    tiny.write(ours := tmp_path / "ours.gguf", architecture, library.build.base, quantized=True)
    quantize(library, tiny.candidates(architecture, library.build.base)[0], theirs := tmp_path / "theirs.gguf", "Q8_0")
    assert in_q8_0(ours) == in_q8_0(theirs) != set()
    for path in (ours, theirs):
        with Model(library, path) as model, Context(model, Settings(replay=True)) as context:
            assert np.isfinite(context.decode({0: range(9)})[0]).all()


@pytest.mark.slow
def test_a_quantized_model_is_exact_when_patched_and_wrong_on_stock(tmp_path):
    support.llamaroll("models", "qwen35", "--type", "q8_0", "--out", tmp_path)
    path = tmp_path / "qwen35-q8_0.gguf"
    assert in_q8_0(path)
    assert set(support.verdicts("--model", path).values()) == {"exact"}
    assert support.verdicts("--model", path, "--stock", status=1)[path.name, "fork-pending"] == "wrong"

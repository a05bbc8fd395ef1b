import gguf
import pytest
import support

from llamaroll.bench import measure
from llamaroll.native.context import Context, Settings
from llamaroll.native.model import Model

pytestmark = pytest.mark.slow

PROMPT = "<|im_start|> user Ċ What Ġis Ġthe Ġcapital Ġof ĠFrance ? <|im_end|> Ċ <|im_start|> ass istant Ċ"


@pytest.fixture
def write(tmp_path):
    def write(name, kind):
        support.llamaroll("models", name, "--type", kind, "--out", tmp_path)
        return tmp_path / f"{name}-{kind}.gguf"

    yield write
    for path in tmp_path.glob("*.gguf"):
        path.unlink()


@pytest.mark.parametrize("name", ["smollm2", "talking-hybrid", "talking-drafter", "talking-large"])
def test_it_talks(library, write, name):
    path = write(name, "q8_0")
    vocabulary = gguf.GGUFReader(path).fields["tokenizer.ggml.tokens"].contents()
    tokens, reply = [vocabulary.index(word) for word in PROMPT.split()], []
    with Model(library, path) as model:
        assert model.recurrent == (name != "smollm2")
        context = Context(model, Settings(sequences=1))
        for _ in range(10):
            tokens = [int(context.decode({0: tokens})[0][-1].argmax())]
            reply.append(vocabulary[tokens[0]])
    assert "ĠParis" in reply


def test_the_large_hybrid_has_the_state_of_a_real_model(library, talking):
    sizes = []
    for path in (talking("talking-large", quantized=True), measure.shaped(library.build, "qwen3.5-0.8b")):
        with Model(library, path) as model:
            sizes.append(Context(model, Settings(window=0, sequences=1)).recurrent_bytes)
    assert sizes[0] == pytest.approx(sizes[1], rel=0.02)


@pytest.mark.parametrize("kind", ["f32", "q8_0"])
def test_real_weights_are_exact(write, kind):
    assert set(support.verdicts("--model", write("smollm2", kind)).values()) == {"exact"}


@pytest.mark.parametrize("kind", ["f32", "q8_0"])
def test_the_talking_hybrid_needs_the_fork_fix(write, kind):
    path = write("talking-hybrid", kind)
    assert set(support.verdicts("--model", path).values()) == {"exact"}
    without = ("--without", "recurrent-fork-pending", "--scenario", "fork-pending,fork-pending-source")
    by_bytes, by_distance = support.report("check", "--model", path, *without, status=1)["results"]
    assert (by_bytes["verdict"], by_distance["verdict"]) == ("wrong", "wrong")
    assert "off by" in by_distance["detail"]

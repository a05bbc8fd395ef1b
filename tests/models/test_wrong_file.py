"""A file that is given as the model and is something else, or is not whole."""

import re

import pytest
import support

import llamaroll
from llamaroll.models import header, lora, writer

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 5000000000\n"


def refusal(path):
    with pytest.raises(llamaroll.LlamarollError) as caught:
        llamaroll.load(path)
    return str(caught.value)


@pytest.mark.parametrize(
    ("data", "words"),
    [(b"", "is empty"), (POINTER, "Git LFS pointer"), (b"\n<!DOCTYPE html><html>Sign in</html>", "web page")],
    ids=["empty", "pointer", "page"],
)
def test_a_download_that_failed(tmp_path, data, words):
    (path := tmp_path / "model.gguf").write_bytes(data)
    assert words in refusal(path)
    assert "Convert" not in refusal(path)


@pytest.mark.parametrize(
    ("architecture", "keys", "words"),
    [
        ("clip", {"general.type": "mmproj"}, "is a multimodal projector"),
        ("clip", {}, "is a multimodal projector"),
        ("controlvector", {}, "is a control vector"),
        ("qwen35", {"general.type": "imatrix"}, "is an importance matrix"),
    ],
)
def test_a_gguf_that_only_goes_with_a_model(tmp_path, architecture, keys, words):
    writer.write(tmp_path / "other.gguf", architecture, keys, [])
    assert words in refusal(tmp_path / "other.gguf")


def test_a_lora_is_named_by_load_doctor_and_check():
    path = lora.adapter(support.tiny_model("qwen35"))
    assert f"{path} is a LoRA adapter" in refusal(path)
    for command in (["doctor"], ["check", "--model"]):
        assert "is a LoRA adapter" in support.error(*command, path)


@pytest.mark.parametrize("keep", [0, 30, 200, -40])
@pytest.mark.parametrize(("cut", "given"), [(1, 0), (-1, 0), (0, -1)])
def test_the_part_that_is_cut_is_the_one_named(tmp_path, keep, cut, given):
    parts = support.split(support.tiny_model("qwen35"), tmp_path / "model.gguf", tensors=20)
    parts[cut].write_bytes(parts[cut].read_bytes()[:keep])
    with pytest.raises(llamaroll.LlamarollError, match=r"truncated|is empty") as caught:
        header.architecture_of(parts[given])
    assert re.findall(r"model-\d+-of-\d+\.gguf", str(caught.value)) == [parts[cut].name]

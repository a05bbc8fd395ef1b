"""Tiny random models that have a tokenizer, without which llama.cpp's tools do not run."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np

from llamaroll import _files
from llamaroll.build.result import Build
from llamaroll.checks.driver import lab
from llamaroll.checks.driver.pool import Worker
from llamaroll.models import sized, writer
from llamaroll.models.architectures import VOCABULARY, Keys

WORDS = ["<unk>", "<s>", "</s>", "<0x0A>", "\u2581", *map(chr, range(33, 127))]
"""The texts of the first tokens."""
MTP: Keys = {"block_count": 4, "nextn_predict_layers": 1}
_RANK = 4


def _tokenizer(size: int) -> Keys:
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": WORDS + [f"w{i}" for i in range(len(WORDS), size)],
        "tokenizer.ggml.token_type": [2, 3, 3, 6] + [1] * (size - 4),
    }


def model(build: Build, architecture: str, name: str, keys: Keys | None = None, *, q4_0: bool = False) -> Path:
    """The path of a cached model of this architecture. `keys` replace or add to those of its tiny model."""

    def wanted(path: Path) -> sized.Shapes:
        with closing(Worker(build)) as worker:
            return worker.call(lab.shapes, path)

    changes: Keys = {"general.name": name} | (keys or {})
    changes = _tokenizer(changes.get("vocab_size", VOCABULARY)) | changes
    return sized.model(architecture, changes, wanted, base=build.base, q4_0=q4_0)


def adapter(path: Path, seed: int = 1, invocation: Sequence[int] = ()) -> Path:
    """The path of a cached random LoRA adapter for the tiny model at `path`.

    At a scale of 1 it adds to each matrix of every layer a change of half that matrix's size. It leaves the output
    matrix alone, so the logits move only through the layers and the states that they keep. With `invocation`,
    it is an activated LoRA, which applies from the last place where a prompt has those tokens.
    """
    result = path.with_name(f"{path.stem}-lora-{_files.digest([_files.sha256(Path(__file__)), seed, invocation])}.gguf")
    if not result.exists():
        reader, generator, tensors = gguf.GGUFReader(path), np.random.default_rng(seed), []
        for tensor in reader.tensors:
            shape = tuple(map(int, tensor.shape))
            if tensor.name.startswith("blk.") and len(shape) == 2 and writer.is_matrix(tensor.name, shape):
                down = generator.standard_normal((_RANK, shape[0]), np.float32) * shape[0] ** -0.5
                up = generator.standard_normal((shape[1], _RANK), np.float32) * 0.5 * _RANK**-0.5
                tensors += [(f"{tensor.name}.lora_a", down), (f"{tensor.name}.lora_b", up)]
        keys: Keys = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": float(_RANK)}
        if invocation:
            keys["adapter.alora.invocation_tokens"] = list(invocation)
        writer.write(result, reader.fields["general.architecture"].contents(), keys, tensors)
    return result

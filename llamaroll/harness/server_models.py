"""Random models that have a tokenizer, without which llama.cpp's tools do not run."""

from contextlib import closing
from pathlib import Path

from llamaroll.build.result import Build
from llamaroll.harness import lab
from llamaroll.harness.pool import Worker
from llamaroll.models import sized
from llamaroll.models.architectures import VOCABULARY, Keys
from llamaroll.models.lora import adapter as adapter

WORDS = ["<unk>", "<s>", "</s>", "<0x0A>", "\u2581", *map(chr, range(33, 127))]
"""The texts of the first tokens."""
MTP: Keys = {"block_count": 4, "nextn_predict_layers": 1}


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


def full_size(build: Build, architecture: str, keys: Keys, *, tied: bool = False) -> Path:
    """The path of a cached Q4_K_M model with the keys of a real Qwen3.5. A small one is `tied`."""
    with closing(Worker(build)) as worker:

        def wanted(_: Path) -> sized.Shapes:
            return sized.qwen35_shapes(architecture, keys, lambda path: worker.call(lab.shapes, path))

        changes = _tokenizer(keys["vocab_size"]) | keys
        return sized.quantized(
            architecture, changes, wanted, "Q4_K_M", lambda *job: worker.call(lab.quantize, *job), tied=tied
        )

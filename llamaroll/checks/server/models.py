"""Tiny random models that have a tokenizer, without which llama.cpp's tools do not run."""

from contextlib import closing
from pathlib import Path

from llamaroll.build.result import Build
from llamaroll.checks.driver import lab
from llamaroll.checks.driver.pool import Worker
from llamaroll.models import sized
from llamaroll.models.architectures import VOCABULARY, Keys

_WORDS = ["<unk>", "<s>", "</s>", "<0x0A>", "\u2581", *map(chr, range(33, 127))]
_TOKENIZER: Keys = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": _WORDS + [f"w{i}" for i in range(len(_WORDS), VOCABULARY)],
    "tokenizer.ggml.token_type": [2, 3, 3, 6] + [1] * (VOCABULARY - 4),
}
MTP: Keys = {"block_count": 4, "nextn_predict_layers": 1}


def model(build: Build, architecture: str, name: str, keys: Keys | None = None) -> Path:
    """The path of a cached model of this architecture. `keys` replace or add to those of its tiny model."""

    def wanted(path: Path) -> sized.Shapes:
        with closing(Worker(build)) as worker:
            return worker.call(lab.shapes, path)

    return sized.model(architecture, _TOKENIZER | {"general.name": name} | (keys or {}), wanted, base=build.base)

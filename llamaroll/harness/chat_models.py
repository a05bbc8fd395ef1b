"""Very small random models that the server treats like real ones, because of their vocabulary and chat template."""

import json
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import gguf

from llamaroll import _files, _places
from llamaroll.build.result import Build
from llamaroll.harness.server_models import model
from llamaroll.models.architectures import Keys
from llamaroll.source import bases, store

BARE_VOCABULARY = 256

_KEPT_TOKENS = 3072
"""The start of a byte-pair vocabulary is a vocabulary too. With all of it, sampling would take most of the time."""
_BYTE_TOKENS = 256
_CONTROL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|repo_name|>", "<|file_sep|>"]
_CONTROL += [f"<|fim_{part}|>" for part in ("prefix", "middle", "suffix")]
_MARKUP = [f"<{slash}{tag}>" for tag in ("think", "tool_call", "tool_response") for slash in ("", "/")]
"""The source tree's vocabulary has only padding where the released models have these."""

_NARROW: Keys = {"context_length": 32768, "embedding_length": 32, "feed_forward_length": 32, "block_count": 2}
_NARROW |= {"attention.head_count": 1, "attention.head_count_kv": 1}
_FAMILIES: dict[str, tuple[str, Keys]] = {
    "qwen35": ("Qwen3.5-4B.jinja", {"ssm.inner_size": 32, "ssm.time_step_rank": 1, "ssm.group_count": 1}),
    "lfm2": ("LFM2-8B-A1B.jinja", {"attention.head_count_kv": [0, 1]}),
}
"""For each hybrid architecture, its chat template and the keys that make it narrow."""


@dataclass(frozen=True)
class Family:
    """A hybrid and an attention-only control with the same vocabulary and chat template."""

    hybrid: Path
    control: Path
    words: list[str] = field(default_factory=list)
    """Each of these is one token when a space precedes it."""


def family(build: Build, architecture: str, *, layers: int | None = None) -> Family:
    """Without `layers`, each model has as few as it can."""
    template, narrow = _FAMILIES[architecture]
    tokens, merges = _vocabulary()
    kinds = {gguf.TokenType.NORMAL: tokens, gguf.TokenType.CONTROL: _CONTROL, gguf.TokenType.USER_DEFINED: _MARKUP}
    every = [token for group in kinds.values() for token in group]
    keys = _NARROW | {
        "vocab_size": len(every),
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen35",
        "tokenizer.ggml.tokens": every,
        "tokenizer.ggml.token_type": [int(kind) for kind, group in kinds.items() for _ in group],
        "tokenizer.ggml.merges": merges,
        "tokenizer.ggml.bos_token_id": every.index("<|endoftext|>"),
        "tokenizer.ggml.eos_token_id": every.index("<|im_end|>"),
        "tokenizer.chat_template": _source_file(f"models/templates/{template}").decode(),
    }
    deeper = {"block_count": layers} if layers else {}
    spaced = [token[1:] for token in tokens if token.startswith("\u0120")]
    return Family(
        model(build, architecture, "hybrid", keys | narrow | deeper),
        model(build, "llama", "control", keys | {"block_count": 1} | deeper),
        [word for word in spaced if len(word) > 2 and word.isascii() and word.isalpha() and word.islower()],
    )


def bare(build: Build, context: int) -> Family:
    """Models for long prompts that come as tokens. They have no words and no chat template."""
    keys = _NARROW | {"vocab_size": BARE_VOCABULARY, "context_length": context}
    return Family(
        model(build, "qwen35", "hybrid", keys | _FAMILIES["qwen35"][1]),
        model(build, "llama", "control", keys | {"block_count": 1}),
    )


def _source_file(name: str) -> bytes:
    """A file of the default base. Every build gets the same models, so that their counts can be compared."""
    return (
        store.of_base(bases.get()).raw("cat-file", "blob", f"{store.PRISTINE}:{name}").encode(errors="surrogateescape")
    )


def _vocabulary() -> tuple[list[str], list[str]]:
    """The first tokens of Qwen3.5's test vocabulary, and their merges. They are cached, since gguf reads slowly."""
    path = _places.cache() / "models" / f"vocabulary-{_files.digest([bases.get().sha256, _KEPT_TOKENS])}.json"
    if not path.exists():
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_bytes(_source_file("models/ggml-vocab-qwen35.gguf"))
            fields = gguf.GGUFReader(file.name).fields
            tokens = fields["tokenizer.ggml.tokens"].contents(slice(_KEPT_TOKENS))
            merges = fields["tokenizer.ggml.merges"].contents(slice(_KEPT_TOKENS - _BYTE_TOKENS))
        _files.write(path, json.dumps([tokens, merges]))
    tokens, merges = json.loads(path.read_text())
    return tokens, merges

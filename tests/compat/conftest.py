import pytest

from llamaroll.harness import server_models
from llamaroll.source import recipe


@pytest.fixture(scope="session")
def chat_model(patched):
    """A tiny hybrid with Qwen3.5's chat template, its control tokens, and a token for each character or byte."""
    repo, commit = recipe.of_series().pristine()
    kinds = {
        2: ["<unk>"],
        3: ["<s>", "<|im_end|>", "<|im_start|>"],
        6: [f"<0x{i:02X}>" for i in range(256)],
        1: ["\u2581", *map(chr, range(33, 127))],
    }
    types = {word: kind for kind, words in kinds.items() for word in words}
    keys = {"tokens": list(types), "token_type": list(types.values()), "add_space_prefix": False}
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    keys["tokenizer.chat_template"] = repo.raw("show", f"{commit}:models/templates/Qwen3.5-4B.jinja")
    return server_models.model(patched, "qwen35", "test", keys | {"vocab_size": len(types), "context_length": 4096})

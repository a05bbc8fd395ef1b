import functools

import pytest

import llamaroll
from llamaroll.harness import server_models
from llamaroll.models import tiny
from llamaroll.native.context import Context
from llamaroll.source import recipe

CONTROL = [f"<|{name}|>" for name in ("end_of_msg", "im_start", "im_end", "open", "close", "sep")]
TAGS = [f"<{slash}{name}>" for name in ("think", "tool_call", "tool_response") for slash in ("", "/")]
CONTROL += [f"<|tool_call_{name}|>" for name in ("start", "end")]


@pytest.fixture
def load(library, request):
    """Loads test models: plain ones, or with `text` a tokenizer of single characters.

    After a name such as "deepseek4:snapshots", the model's contexts default to that mode, as they do on a GPU. RWKV has
    no snapshots, so "rwkv7:snapshots" has no window, and goes back by checkpoints alone.
    """
    opened = []

    def load(name, *, text=False, mtp_depth=0, **keys):
        if "tokenizer.chat_template" in keys:  # The server's build lends its libllama-common.
            request.getfixturevalue("server_build")
        build, (architecture, _, default) = library.build, name.partition(":")
        path = (
            server_models.model(build, architecture, "test", keys)
            if text
            else tiny.candidates(architecture, build.base)[0]
        )
        opened.append(llamaroll.load(path, threads=1, mtp_depth=mtp_depth))
        opened[-1].path = path
        if default:
            loaded, engine = opened[-1]._weights, opened[-1]._weights.engine
            loaded.engine = lambda guard, mode=None, **options: engine(guard, mode=mode or default, **options)
        return opened[-1]

    yield load
    for model in opened:
        model.close()


@pytest.fixture(scope="session")
def template():
    """Gives a real model's chat template, from llama.cpp's tree."""
    repo, commit = recipe.of_series().pristine()
    return functools.cache(lambda name: repo.raw("show", f"{commit}:models/templates/{name}.jinja"))


@pytest.fixture
def chatting(load, template, server_build):
    """Loads a test model with a real template, its special tokens, and a token for each character or byte."""

    def chatting(name="Qwen3.5-4B", architecture="qwen35", control=(), source=None, words=(), **more):
        plain = ["\u2581", *map(chr, range(33, 127)), *words]
        kinds = {
            2: ["<unk>"],
            3: ["<s>", *CONTROL, *control],
            4: TAGS,
            6: [f"<0x{i:02X}>" for i in range(256)],
            1: plain,
        }
        types = {word: kind for kind, words in kinds.items() for word in words}
        keys = {"tokens": list(types), "token_type": list(types.values()), "add_space_prefix": False}
        keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
        keys |= {"tokenizer.chat_template": source or template(name), "vocab_size": len(types), "context_length": 32768}
        return load(architecture, text=True, **keys | more)

    return chatting


@pytest.fixture
def decoded(monkeypatch):
    """The size of each batch that reaches llama.cpp, whatever the statistics say."""
    sizes, submit = [], Context.submit

    def counting(self, tokens, **options):
        sizes.append(sum(map(len, tokens.values())))
        return submit(self, tokens, **options)

    monkeypatch.setattr(Context, "submit", counting)
    return sizes

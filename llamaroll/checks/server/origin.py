"""Checks that a stored state serves only the model that computed it, in a slot file and in the disk cache."""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import gguf

from llamaroll.build.result import Build
from llamaroll.checks.server import slots
from llamaroll.checks.server.client import text
from llamaroll.harness import llama_server, server_models

PROMPT = text(300, 1)


def serves(build: Build, folder: Path, model: Path, *flags: object, **env: str) -> tuple[bool, bool]:
    """Whether the folder's disk cache and its slot file serve this model. The first call fills them."""
    env = llama_server.spy(build) | env | {"LLAMA_ARG_CACHE_DISK": str(folder)}
    with llama_server.serving(build, "-m", model, "--slot-save-path", folder, *flags, env=env) as server:
        hit = server.complete(PROMPT, 1)["timings"]["cache_n"] > 0
        restored = not slots.act(server, "restore") if (folder / "slot").exists() else bool(slots.act(server, "save"))
        server.stop()
    return hit, restored


def flip(model: Path, tensor: str, row: int) -> None:
    [found] = [each for each in gguf.GGUFReader(model, "r+").tensors if each.name == tensor]
    found.data[row] *= -1


def _keys(build: Build) -> bool:
    """A name and a chat template do not count. Any other key does, and so does its override."""
    yarn, found = ("--rope-scaling", "yarn", "--rope-scale", 4), []
    changes: list[tuple[dict[str, object], tuple[str, ...]]] = [
        ({}, ()),
        ({"general.name": "other", "tokenizer.chat_template": "chatml"}, ()),
        ({}, ("--override-kv", "llama.context_length=int:131072")),
        ({}, ("--override-kv", "llama.attention.layer_norm_rms_epsilon=float:0.1")),
        ({"attention.layer_norm_rms_epsilon": 0.1}, ()),
        ({"a_key_of_later_models": [1, 2]}, ()),
    ]
    with tempfile.TemporaryDirectory() as folder:
        for keys, more in changes:
            model = Path(shutil.copy(server_models.model(build, "llama", "target"), Path(folder, "model.gguf")))
            rewrite(model, keys)
            found.append(serves(build, Path(folder), model, *yarn, *more))
    return found == [(False, False), (True, True), *[(False, False)] * 4]


def rewrite(model: Path, keys: dict[str, object]) -> None:
    """Sets keys of a model, and keeps its weights. A key without a known prefix is the architecture's."""
    reader, new = gguf.GGUFReader(model), model.with_suffix(".new")
    architecture = reader.fields["general.architecture"].contents()
    keys = {k if k.startswith(("general.", "tokenizer.")) else f"{architecture}.{k}": v for k, v in keys.items()}
    writer = gguf.GGUFWriter(new, architecture)
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.architecture")) and name not in keys:
            writer.add_key_value(name, field.contents(), *field.types)
    for name, value in keys.items():
        writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    new.replace(model)


def _replaced(build: Build) -> bool:
    """Another file takes the model's name once its weights are loaded. What they compute serves only the old file."""
    old = server_models.model(build, "llama", "target")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model, new = (Path(shutil.copy(old, folder / each)) for each in ("model.gguf", "new.gguf"))
        flip(new, "token_embd.weight", PROMPT[0])
        serves(build, folder, model, SPY_RENAME_FROM=str(new), SPY_RENAME_TO=str(model))
        return [new.exists(), serves(build, folder, model), serves(build, folder, old)] == [
            False,
            (False, False),
            (True, True),
        ]


CHECKS: dict[str, Callable[[Build], bool]] = {"origin-keys": _keys, "origin-replaced": _replaced}

"""Find the files of a user's model and read its header, so that a bad one is refused before anything is built."""

import math
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from llamaroll._errors import LlamarollError

_STRING, _ARRAY = 8, 9
_SIZES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
"""The size in bytes of each of GGUF's fixed-size value types."""
_PART = re.compile(r"(.+)-\d{5}-of-(\d{5})\.gguf")
"""llama.cpp finds the parts of a split model by names of this form."""
_COMPANIONS = {
    b"adapter": "a LoRA adapter",
    b"clip": "a multimodal projector (mmproj)",
    b"controlvector": "a control vector",
    b"imatrix": "an importance matrix",
}
"""The GGUF files that only go with a model, by their `general.type` or `general.architecture`."""


def architecture_of(path: Path) -> str:
    """Return the architecture that a model names. A split model must have all of its parts, and each whole."""
    first, *others = files = files_of(path)
    for part in files if others else ():
        _require_whole(part)  # llama.cpp would not say which part is cut.
    # The type is optional and comes early, so the search for it ends at the vocabulary.
    name, kind = _read_key(first, b"general.architecture"), _read_key(first, b"general.type", b"tokenizer.ggml.tokens")
    if what := _COMPANIONS.get(kind or b"") or _COMPANIONS.get(name or b""):
        raise LlamarollError(f"{path} is {what}, and not a model. Pass the model that it was made for.")
    if name is None:
        raise LlamarollError(f"{path} names no architecture. Pass a model. The parts of a split one need their names.")
    return name.decode(errors="replace")


def has_mtp_head(path: Path) -> bool:
    layers = _read_key(files_of(path)[0], f"{architecture_of(path)}.nextn_predict_layers".encode())
    return any(layers or b"")


def layers_of(path: Path) -> int:
    return int.from_bytes(
        _read_key(files_of(path)[0], f"{architecture_of(path)}.block_count".encode()) or b"", "little"
    )


def files_of(path: Path) -> list[Path]:
    """Return the absolute paths of a model's files, given any one of them. llama.cpp must be given the first.

    A symlink is followed only until it has the name of a part. In Hugging Face's cache, that name is itself a symlink,
    to a file that is named after its hash.
    """
    named = path.absolute()
    while not _PART.fullmatch(named.name) and named.is_symlink() and named.exists():
        named = named.parent / named.readlink()
    if not is_part(named):
        return [path.resolve() if path.exists() else path]
    parts = [named.parent.resolve() / name for name in part_names(named.name)]
    if missing := [part for part in parts if not part.is_file()]:
        raise LlamarollError(
            f"{path} is one of {len(parts)} parts of a model, and {missing[0]} is missing. Put them in one folder."
        )
    return parts


def is_part(path: Path) -> bool:
    """Tell whether a file is one of several parts of a model, both by its name and by its header."""
    return len(part_names(path.name)) > 1 and int.from_bytes(_read_key(path, b"split.count") or b"", "little") > 1


def part_names(name: str) -> list[str]:
    """Return the names of all the parts that a file's name implies."""
    if not (found := _PART.fullmatch(name)):
        return [name]
    return [f"{found[1]}-{i + 1:05}-of-{found[2]}.gguf" for i in range(int(found[2]))]


def _read_key(path: Path, wanted: bytes, last: bytes | None = None) -> bytes | None:
    """Return the bytes of a string or a number in a GGUF's header, or None if no such key comes before `last`.

    This reads only as far as that key, because the gguf package's reader takes ten seconds over a large vocabulary.
    """
    with _opened(path) as (file, _, keys):
        for _ in range(keys):
            key, kind = _read_string(file), _read_number(file, "<I")
            if key == wanted:
                return _read_string(file) if kind == _STRING else file.read(_SIZES[kind])
            if key == last:
                break
            _skip_value(file, kind)
    return None


def _require_whole(path: Path) -> None:
    """Raise unless a file is long enough for all the tensors that its header lists."""
    import gguf  # It is slow to import, and only a split model needs it.

    sizes = {int(kind): size for kind, size in gguf.GGML_QUANT_SIZES.items()}
    alignment, end = gguf.GGUF_DEFAULT_ALIGNMENT, 0
    with _opened(path) as (file, tensors, keys):
        for _ in range(keys):
            key, kind = _read_string(file), _read_number(file, "<I")
            if key == b"general.alignment":
                alignment = _read_number(file, "<I") or 1
            else:
                _skip_value(file, kind)
        for _ in range(tensors):
            _read_string(file)
            elements = math.prod(_read_number(file, "<Q") for _ in range(_read_number(file, "<I")))
            # A type that is newer than the gguf package counts as empty.
            block, size = sizes.get(_read_number(file, "<I"), (1, 0))
            end = max(end, _read_number(file, "<Q") + elements // block * size)
        padding = -file.tell() % alignment if tensors else 0
        if file.tell() + padding + end > path.stat().st_size:
            raise ValueError


@contextmanager
def _opened(path: Path) -> Iterator[tuple[IO[bytes], int, int]]:
    """Yield a GGUF at its first key, with its counts of tensors and of keys. A failure to read it names the file."""
    try:
        with path.open("rb") as file:
            if (magic := file.read(4)) != b"GGUF":
                raise LlamarollError(f"{path} {_not_gguf(magic + file.read(60))}")
            _, tensors, keys = struct.unpack("<IQQ", file.read(20))
            yield file, tensors, keys
    except OSError as error:
        raise LlamarollError(f"cannot read {path}: {error.strerror}. Check the name.") from None
    except (struct.error, KeyError, ValueError):
        raise LlamarollError(
            f"cannot load {path}, which is truncated or damaged. Check that the file is whole, or get it again."
        ) from None


def _not_gguf(start: bytes) -> str:
    """Return what a file that begins with `start` is, and the next step."""
    if not start:
        return "is empty, and so not a GGUF file. Get it again."
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, and not the model itself. Run `git lfs pull`, or download the file."
    if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        return "is a web page, and not a GGUF file. Download the file itself, and not the page that shows it."
    return "is not a GGUF file. Convert the model with llama.cpp first."


def _read_number(file: IO[bytes], layout: str) -> int:
    return int(struct.unpack(layout, file.read(struct.calcsize(layout)))[0])


def _read_string(file: IO[bytes]) -> bytes:
    size = _read_number(file, "<Q")
    if size > 1 << 28 or len(data := file.read(size)) < size:
        raise ValueError
    return data


def _skip_value(file: IO[bytes], kind: int) -> None:
    kind, count = (_read_number(file, "<I"), _read_number(file, "<Q")) if kind == _ARRAY else (kind, 1)
    if kind == _STRING:
        for _ in range(count):
            _read_string(file)
    else:
        file.seek(_SIZES[kind] * count, 1)

"""Find the files of a user's model and read its header, so that a bad one is refused before anything is built."""

import re
import struct
from pathlib import Path
from typing import IO

from llamaroll._errors import LlamarollError

_STRING, _ARRAY = 8, 9
_SIZES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
"""The size in bytes of each of GGUF's fixed-size value types."""
_PART = re.compile(r"(.+)-\d{5}-of-(\d{5})\.gguf")
"""llama.cpp finds the parts of a split model by names of this form."""


def architecture_of(path: Path) -> str:
    """Return the architecture that a model names. A split model must have all of its parts."""
    name = _read_key(files_of(path)[0], b"general.architecture")
    if name is None:
        raise LlamarollError(f"{path} names no architecture. Pass a model. The parts of a split one need their names.")
    return name.decode(errors="replace")


def has_mtp_head(path: Path) -> bool:
    layers = _read_key(files_of(path)[0], f"{architecture_of(path)}.nextn_predict_layers".encode())
    return any(layers or b"")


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


def _read_key(path: Path, wanted: bytes) -> bytes | None:
    """Return the bytes of a string or a number in a GGUF's header, or None if the header has no such key.

    This reads only as far as that key, because the gguf package's reader takes ten seconds over a large vocabulary.
    """
    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise LlamarollError(f"{path} is not a GGUF file. Convert the model with llama.cpp first.")
            for _ in range(struct.unpack("<IQQ", file.read(20))[2]):
                key, kind = _read_string(file), _read_number(file, "<I")
                if key == wanted:
                    return _read_string(file) if kind == _STRING else file.read(_SIZES[kind])
                _skip_value(file, kind)
    except OSError as error:
        raise LlamarollError(f"cannot read {path}: {error.strerror}. Check the name.") from None
    except (struct.error, KeyError, ValueError):
        raise LlamarollError(f"{path} is truncated or damaged. Get it again.") from None
    return None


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

"""Read the header of a user's model file, so that a bad file is refused before anything is built for it."""

import struct
from pathlib import Path
from typing import IO

from llamaroll._errors import LlamarollError

_STRING, _ARRAY = 8, 9
_SIZES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
"""The size in bytes of each of GGUF's fixed-size value types."""


def architecture_of(path: Path) -> str:
    """Return the architecture that a GGUF file names.

    This reads only as far as that key, because the gguf package's reader takes ten seconds over a large vocabulary.
    """
    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise LlamarollError(f"{path} is not a GGUF file. Convert the model with llama.cpp first.")
            for _ in range(struct.unpack("<IQQ", file.read(20))[2]):
                key, kind = _read_string(file), _read_number(file, "<I")
                if key == b"general.architecture" and kind == _STRING:
                    return _read_string(file).decode(errors="replace")
                _skip_value(file, kind)
    except OSError as error:
        raise LlamarollError(f"cannot read {path}: {error.strerror}. Check the name.") from None
    except (struct.error, KeyError, ValueError):
        raise LlamarollError(f"{path} is truncated or damaged. Get it again.") from None
    raise LlamarollError(f"{path} names no architecture. Pass a model, or the first file of a split one.")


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

"""The pinned llama.cpp trees, as patches/bases.json lists them."""

import json
from dataclasses import asdict, dataclass

from llamaroll import _files, _places
from llamaroll._errors import LlamarollError, unknown

FORMAT = 1


@dataclass(frozen=True)
class Base:
    version: str
    """The llama-cpp-python release that ships the tree."""
    commit: str
    sha256: str
    """The digest of that release's sdist."""


def _read() -> tuple[str, dict[str, Base]]:
    path = _places.patches() / "bases.json"
    try:
        data = json.loads(path.read_text(encoding="utf-8-sig"))
        if data["format"] > FORMAT:
            raise LlamarollError(f"{path} has format {data['format']}, which is too new. Upgrade llamaroll.")
        return data["default"], {entry["version"]: Base(**entry) for entry in data["bases"]}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise LlamarollError(f"cannot read {path} ({error}). Restore it from version control.") from None


def pinned() -> dict[str, Base]:
    return _read()[1]


def get(version: str | None = None) -> Base:
    """Returns a pinned base, or the default one for None."""
    default, bases = _read()
    if (version := version or default) not in bases:
        raise unknown("base", version, bases)
    return bases[version]


def pin(base: Base) -> None:
    default, bases = _read()
    entries = [asdict(entry) for entry in (bases | {base.version: base}).values()]
    text = json.dumps({"format": FORMAT, "default": default, "bases": entries}, indent=2)
    _files.write(_places.patches() / "bases.json", text + "\n")

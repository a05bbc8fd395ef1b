"""Reads what a user has told llama-server, from all the places in which it looks."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

OFF = ("off", "disabled", "false", "0")
_LONG_NAMES = {
    "c": "ctx-size",
    "ctk": "cache-type-k",
    "ctv": "cache-type-v",
    "dev": "device",
    "fa": "flash-attn",
    "gpu-layers": "n-gpu-layers",
    "ngl": "n-gpu-layers",
    "t": "threads",
}
"""The other names of those settings whose values matter to llamaroll."""
_SWITCHES = ("same-bits", "context-shift")
"""Likewise, the flags that take no value."""
_SYSTEM_FILE = Path("/etc/llama.cpp/config.ini")


def _in_file(path: Path) -> Iterator[tuple[str, str]]:
    """A tool reads the section `*`, and then `default`, which is also where a file starts."""
    with suppress(OSError):
        parts = ["default", *re.split(r"(?m)^\[\s*([^]]*?)\s*\]", path.read_text(errors="replace"))]
        sections = dict(zip(parts[::2], parts[1::2], strict=True))
        for name in ("*", "default"):
            yield from re.findall(r"(?m)^([\w.-]+)[ \t]*=[ \t]*([^;#\n]*)", sections.get(name, ""))


def given(flags: Sequence[str] = ()) -> dict[str, str]:
    """Returns the values by the flags' names, without their dashes. `--no-NAME` gives NAME the value 0.

    Flags override variables, and those override the configuration files.
    """
    home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")  # noqa: PTH111 (there may be no home)
    pairs = [*_in_file(_SYSTEM_FILE), *_in_file(Path(home, "llama.cpp/config.ini"))]
    pairs += [(name, value) for name, value in os.environ.items() if re.match("LLAMA_ARG_(?!NO_)", name)]
    pairs += [(name, "1") for name in os.environ if name.startswith("LLAMA_ARG_NO_")]
    for flag, value in zip(flags, [*flags[1:], ""], strict=False):
        if flag.startswith("-"):
            pairs.append((flag, "1" if flag.replace("_", "-").endswith(_SWITCHES) else value))
    found = {}
    for key, value in pairs:
        name = key.removeprefix("LLAMA_ARG_").lower() if key.startswith("LLAMA_ARG_") else key
        name, value = name.replace("_", "-").lstrip("-"), value.strip()
        if name.startswith("no-"):
            name, value = name.removeprefix("no-"), "1" if value in OFF else "0"
        found[_LONG_NAMES.get(name, name)] = value
    return found

"""Asks NVIDIA's driver about this machine's cards."""

import functools
import os
import re
import shutil
from dataclasses import dataclass

from llamaroll._process import CommandError, run


@dataclass(frozen=True)
class Card:
    name: str
    uuid: str
    architecture: int
    """The compute capability without its dot, such as 89."""
    memory: int
    """In bytes, or 0 for a card that shares the host's."""


@functools.cache
def _ask(*options: str) -> str:
    """Without a driver that works, the answer is empty."""
    try:
        return run("nvidia-smi", *options) if shutil.which("nvidia-smi") else ""
    except CommandError:
        return ""


def cards() -> list[Card]:
    listing = _ask("--query-gpu=name,uuid,compute_cap,memory.total", "--format=csv,noheader,nounits")
    return [
        Card(name, uuid, int(major + minor), int(mib or 0) << 20)
        for name, uuid, major, minor, mib in re.findall(r"^(.*), (\S+), (\d+)\.(\d), (\d*)", listing, re.MULTILINE)
    ]


def visible_cards() -> list[Card]:
    """Returns the cards that CUDA_VISIBLE_DEVICES leaves. As in CUDA, a word that names none ends the list."""
    if (words := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return cards()
    every = cards() if words else []
    if os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":  # CUDA counts from the fastest, which is mostly the newest.
        every.sort(key=lambda card: -card.architecture)
    found: list[Card] = []
    for word in map(str.strip, words.split(",")):
        if word.startswith("MIG-"):  # This is a part of a card, which the list does not name.
            return every[:1]
        named = [card for i, card in enumerate(every) if word == str(i) or (word and card.uuid.startswith(word))]
        if not named:
            break
        found.append(named[0])
    return found


def newest_cuda() -> int | None:
    """Returns the newest major release of CUDA whose programs the driver runs, if it says so."""
    found = re.search(r"CUDA (?:UMD )?Version: (\d+)", _ask())
    return int(found[1]) if found else None

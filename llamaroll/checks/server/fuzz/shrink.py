"""Makes a failing episode shorter, with bounded effort."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from llamaroll.checks.server.fuzz.episode import COMPLETION, Episode, Request

_SECONDS = 20
_SAMPLING_FIELDS = ("backend_sampling", "post_sampling_probs")
_OPTIONAL_FIELDS = ("n_cmpl", "id_slot", "lora", "cache_prompt", "n_keep", "n_discard", *_SAMPLING_FIELDS)
_SHIFT_FLAGS = ("--context-shift", "--kv-unified-per-slot", "--swa-full")
_CAPACITY_FLAGS = ("-np", "-c", "--kv-unified", "--no-kv-unified", "--spec-type", "--image-min-tokens", *_SHIFT_FLAGS)
"""The requests and the models were chosen to suit these, so without them a correct server could fail too."""


def shrink(episode: Episode, fails: Callable[[Episode], bool]) -> Episode:
    """`fails` runs an episode on a new server, and says whether it fails in the same way."""
    deadline = time.monotonic() + _SECONDS

    def take(candidate: Episode) -> bool:
        nonlocal episode
        if taken := time.monotonic() < deadline and fails(candidate):
            episode = candidate
        return taken

    if not episode.settings.tight:
        take(replace(episode, waves=[[replace(request, delay_ms=0)] for wave in episode.waves for request in wave]))
    # Most failures need only the last few waves.
    any(take(replace(episode, waves=episode.waves[-n:])) for n in (1, 2, 4, 8, 16, 32) if n < len(episode.waves))
    size = sum(map(len, episode.waves))
    while size := size // 2:
        start = 0
        while start < sum(map(len, episode.waves)):
            start += 0 if take(_without(episode, range(start, start + size))) else size
    for flag in [flag for flag in episode.settings.flags if flag not in _CAPACITY_FLAGS]:
        flags = {name: value for name, value in episode.settings.flags.items() if name != flag}
        take(replace(episode, settings=replace(episode.settings, flags=flags)))
    while any(map(take, _simpler_requests(episode))):
        pass
    return episode


def _without(episode: Episode, numbers: range) -> Episode:
    """Leaves out the requests with these numbers, counted through all waves."""
    counter = iter(range(sum(map(len, episode.waves))))
    waves = [[request for request in wave if next(counter) not in numbers] for wave in episode.waves]
    return replace(episode, waves=[wave for wave in waves if wave])


def _simpler_requests(episode: Episode) -> Iterator[Episode]:
    for old in [request for wave in episode.waves for request in wave]:
        for new in _simpler(old):
            yield replace(episode, waves=[[new if each is old else each for each in wave] for wave in episode.waves])


def _simpler(request: Request) -> list[Request]:
    found = [replace(request, asleep=False), replace(request, restart=None), replace(request, damage=None)]
    found.append(replace(request, disk=None))
    for name in _OPTIONAL_FIELDS if request.path == COMPLETION else ():
        found.append(replace(request, body={key: value for key, value in request.body.items() if key != name}))
    return [each for each in found if each != request]

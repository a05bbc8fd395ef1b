"""Checks that a slot file is never lost, loads under other flags, and is refused where it would give wrong answers."""

import random
import resource
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import gguf

from llamaroll._process import KilledError
from llamaroll.build.result import Build
from llamaroll.checks.server.client import Client, connected, drafter, text
from llamaroll.harness import llama_server, server_models
from llamaroll.harness.llama_server import Server
from llamaroll.harness.loopback import ServerError

PROMPT = text(300, 1)


def act(server: Server, action: str) -> str:
    """Saves slot 0 to the file "slot", or restores it. Returns the server's error, or nothing."""
    try:
        server.post(f"/slots/0?action={action}", filename="slot")
    except ServerError as error:
        return str(error)
    return ""


def flags(file: Path) -> tuple[object, ...]:
    """The flags of a server that has one slot, and nowhere else to find a prompt than in this file."""
    return ("-np", 1, "--cache-ram", 0, "--slot-save-path", file.parent)


@contextmanager
def saved(build: Build, *arguments: object, architecture: str = "qwen35") -> Iterator[Path]:
    """Yields a slot file that holds PROMPT."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "slot")
        with connected(build, *flags(file), *arguments, architecture=architecture) as client:
            client.ask(PROMPT, 1)
            client.server.post("/slots/0?action=save", filename="slot")
        yield file


def resumes(client: Client) -> bool:
    """Whether the file restores, and the server then answers rightly without decoding PROMPT again."""
    return not act(client.server, "restore") and client.again(PROMPT, [5]) == 0


def _interrupted(build: Build, cause: str, **env: str) -> bool:
    """The server may write only a part of a file. Beyond that, the kernel fails its writes or kills it."""
    with saved(build) as file:
        good, model, error = file.read_bytes(), server_models.model(build, "qwen35", "target"), ""
        limited = llama_server.serving(build, "-m", model, *flags(file), env=llama_server.spy(build) | env)
        with suppress(KilledError), limited as server:
            server.complete(text(1000, 2), 1)
            server.limit(resource.RLIMIT_CORE, 0)
            server.limit(resource.RLIMIT_FSIZE, 64 << 10)
            error = act(server, "save")
        whole = file.read_bytes() == good
        with connected(build, *flags(file)) as client:
            tidy = resumes(client) and not act(client.server, "save") and [*file.parent.iterdir()] == [file]
    return bool(error) and cause in error and whole and tidy


def _damaged(build: Build) -> bool:
    """Damage to the state is refused. A damaged checkpoint is left out, which the answers show."""
    generator = random.Random(1)
    with saved(build) as file, connected(build, *flags(file)) as client:
        good, found = file.read_bytes(), []
        end = min(good.index(magic) for magic in (b"SNOT", b"SCKP") if magic in good)  # The state ends here.
        # The second place zeroes the end of the state together with the start of the notes.
        places = [0, end - 100, *generator.sample(range(end), 40), *generator.sample(range(end, len(good)), 20)]
        for trial, at in enumerate(places):
            data = bytearray(good)
            if trial % 2:
                data[at : at + 4096] = bytes(len(data[at : at + 4096]))
            else:
                data[at] ^= 0x40
            file.write_bytes(data)
            found.append(bool(act(client.server, "restore")) or data[:end] == good[:end])
            client.ask([*PROMPT[: generator.choice([240, 296, 300])], 5])
        file.write_bytes(good)
        return all(found) and resumes(client)


def _weights(build: Build) -> bool:
    """A copy of the model under another name takes the file. It no longer does once one of its weights has changed."""
    with saved(build) as file:
        copy, errors = file.with_name("copy.gguf"), []
        shutil.copy(server_models.model(build, "qwen35", "target"), copy)
        override = ("--override-kv", "qwen35.attention.layer_norm_rms_epsilon=float:0.1")
        for change, more in ((0, ()), (0, ("--rope-freq-base", 500)), (0, override), (1, ())):
            gguf.GGUFReader(copy, "r+").tensors[-1].data.flat[-1] += change
            with llama_server.serving(build, "-m", copy, *llama_server.EXACT, *flags(file), *more) as server:
                errors.append(act(server, "restore"))
    same, rope, overridden, changed = errors
    return not same and "RoPE settings" in rope and "overrides" in overridden and "other model weights" in changed


def _any_mode(build: Build) -> bool:
    """A file that a wide window has saved goes to a narrower one, to snapshots, and to no window."""
    with saved(build, "--gdn-replay", "--rs-window", 64) as file:
        found = []
        for mode in (("--gdn-replay", "--rs-window", 3), ("--no-gdn-replay", "--rs-window", 3), ("--rs-window", 0)):
            with connected(build, *flags(file), *mode) as client:
                found.append(resumes(client))
        return all(found)


def _drafter_catch_up(build: Build) -> bool:
    """The draft model is the target, so each draft is right if the drafter has the prompt, which the file lacks."""
    with (
        saved(build, architecture="llama") as file,
        connected(build, *flags(file), *drafter(build, name="target"), architecture="llama") as client,
    ):
        client.server.post("/slots/0?action=restore", filename="slot")
        timings = client.ask([*PROMPT, 5], 40)["timings"]
    return bool(timings["prompt_n"] == 1 and timings["draft_n_accepted"] == timings["draft_n"] > 0)


CHECKS: dict[str, Callable[[Build], bool]] = {
    "slot-full-disk": lambda build: _interrupted(build, "File too large", SPY_FULL_DISK="1"),
    "slot-killed": lambda build: _interrupted(build, ""),
    "slot-damaged": _damaged,
    "slot-weights": _weights,
    "slot-any-mode": _any_mode,
    "drafter-catch-up": _drafter_catch_up,
}

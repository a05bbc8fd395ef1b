"""Checks of how many old tokens llama-server decodes again when it reuses a prompt on a recurrent model."""

import json
import re
import tempfile
from collections.abc import Callable

from llamaroll.build.result import Build
from llamaroll.checks.server import vision
from llamaroll.checks.server.client import Client, connected, text
from llamaroll.checks.server.status import counters
from llamaroll.harness import llama_server
from llamaroll.harness.llama_server import NO_REPLAY
from llamaroll.models.architectures import Keys

FEW = 8
"""The most old tokens that are decoded again where prompts have parted before."""

END_OF_TURN = 2

_INTERVAL = 256
"""The least distance of the checkpoints in the middle of a prompt."""
_FIM: Keys = {f"tokenizer.ggml.fim_{part}_token_id": 6 + i for i, part in enumerate(("pre", "suf", "mid"))}


def cut_reply(client: Client, cut: int) -> int:
    """Sends a prompt back with its reply, less the last `cut` tokens. Returns the old tokens that were decoded."""
    prompt = text(40, cut)
    reply = client.ask(prompt, 300)["tokens"]
    return client.again([*prompt, *reply[:-cut]], [5])


def questions(client: Client) -> list[int]:
    """Asks four questions after one document. Returns how many of its tokens each one but the first decoded."""
    document = text(1000, 1)
    client.ask([*document, *text(300, 2)])
    return [client.again(document, text(300, seed)) for seed in (3, 4, 5)]


def _window(build: Build) -> bool:
    with connected(build, "--gdn-replay", "--ctx-checkpoints", 0) as client:
        return cut_reply(client, 5) == 0


def _junction(build: Build) -> bool:
    with connected(build) as client:
        return max(questions(client)[1:]) <= FEW


def _ladder(build: Build) -> bool:
    """The first prompt to part in the middle of a prompt, or of a reply, finds a checkpoint nearby."""
    with connected(build) as client:
        return questions(client)[0] <= _INTERVAL and cut_reply(client, 20) <= _INTERVAL // 4


def _infill(build: Build) -> bool:
    """An editor's user types 20 tokens between requests."""
    file, suffix, decoded = text(1000, 1), text(100, 2), []
    with connected(build, keys=_FIM) as client:
        for cursor in (900, 920, 940):
            reply = client.server.post("/infill", input_prefix=file[:cursor], input_suffix=suffix, n_predict=2)
            decoded.append(reply["timings"]["prompt_n"] - 20 - len(suffix) - 2)
    return bool(max(decoded[1:]) <= FEW)


def _checkpoint_bytes(build: Build) -> bool:
    """A long prompt gets more checkpoints than --cache-ram holds. The slot's file shows how many were kept."""
    with tempfile.TemporaryDirectory() as folder:
        flags = ("-np", 1, "--cache-ram", 1, "--checkpoint-interval", 16, "--slot-save-path", folder)
        with connected(build, *flags, architecture="mamba2", keys={"ssm.state_size": 128}) as client:
            client.ask(text(1000, 1))
            client.server.post("/slots/0?action=save", filename="slot")
            found = re.search(r"appended (\d+) context checkpoint\(s\) \(([\d.]+) MiB", client.server.log)
            return found is not None and int(found[1]) > 1 and float(found[2]) <= 1


def _choice(build: Build) -> bool:
    """Of two prompts, the longer shares more with the new one, but only the shorter has a state to go on from.

    The two are held by idle slots, and then by the prompt cache.
    """
    short, more, found = text(100, 1), text(100, 2), []
    for cache in (("--cache-ram", 0), ("--kv-unified",)):
        with connected(build, "-np", 3, "--ctx-checkpoints", 0, *cache) as client:
            for slot, prompt in enumerate((short, [*short, *more], text(20, 3))):
                client.ask(prompt, 1, id_slot=slot, cache_prompt=False)
            found.append(client.again(short, [*more[:50], 5]))
    return found == [0, 0]


def borrow(client: Client) -> int:
    """Returns the tokens that a request decodes of the prefix that it shares with a slot that is generating."""
    system = text(1000, 1)
    endless = {"prompt": [*system, *text(3, 2)], "n_predict": 1000, "ignore_eos": True, "stream": True}
    with client.server.stream("/completion", id_slot=0, **endless) as lines:
        next(line for line in lines if line.startswith("data: ") and json.loads(line[6:])["tokens"])
        return client.again(system, text(20, 3), id_slot=1)


def _borrow(build: Build) -> bool:
    """Without a prompt cache, the prefix can only come from the other slot, whether or not that has finished."""
    with connected(build, "-np", 2, "--cache-ram", 0) as client:
        return borrow(client) <= FEW


def _borrow_price(build: Build) -> bool:
    """Two chats share a short system prompt. Borrowing it copies a whole stream, which pays only if that is small."""
    system, found = [*text(29, 1), END_OF_TURN], []
    for context in (4096, 131072):
        with connected(build, "-np", 2, "-c", context, "--cache-ram", 0) as client:
            client.ask([*system, *text(400, 2), END_OF_TURN], id_slot=0)
            found.append(client.again(system, text(400, 3), id_slot=1))
    return found == [0, len(system)]


def _uncached_repeats(build: Build) -> bool:
    """The same request comes before and after a similar one. Other batches would round otherwise on most models."""
    prompt, found = text(400, 1), []
    with connected(build, "-np", 1, "--cache-ram", 0, "--metrics") as client:
        for each in (prompt, [*prompt[:123], *text(100, 2)], prompt):
            before = counters(client.server)["n_decode_total"]
            reply = client.server.complete(each, 4, n_probs=5, cache_prompt=False)
            found.append((reply["completion_probabilities"], counters(client.server)["n_decode_total"] - before))
    return found[0] == found[2]


def held(client: Client) -> tuple[int, int]:
    """How many checkpoints the slots hold, and their bytes."""
    slots = [slot["rollback"] for slot in client.server.http.get("/slots").json()]
    return sum(slot["checkpoints"] for slot in slots), sum(slot["checkpoint_bytes"] for slot in slots)


def _checkpoint_memory(build: Build) -> bool:
    """Stock would keep two checkpoints of the first request, and one of the second."""
    found = []
    with connected(build, "-np", 1, "--cache-ram", 0) as client:
        for length in (1500, 100):
            client.server.complete(text(length, length), 1200)
            found.append(held(client)[0])
    return found[0] <= 5 and found[1] <= 3


def _checkpoint_kept(build: Build) -> bool:
    """One checkpoint is larger than --cache-ram. Stock decodes 4 tokens to regenerate, and 516 after an edit."""
    prompt, found = text(900, 1), []
    for env in ({}, NO_REPLAY):
        large: Keys = {"ssm.state_size": 1024}
        with connected(build, "--cache-ram", 1, architecture="mamba2", keys=large, env=env) as client:
            client.ask(prompt, 30)
            count, size = held(client)
            found.append(size > count << 20 and client.again(prompt, []) <= 4 and client.again(prompt[:384], [5]) == 0)
    return all(found)


def _checkpoint_stops(build: Build) -> bool:
    """On what passes for a GPU, a long prompt and its reply get stock's two checkpoints. A junction gets its own."""
    document = text(3000, 1)
    with connected(build, "-np", 1, "--cache-ram", 0, env=llama_server.spy(build) | {"SPY_BACKEND": "CUDA"}) as client:
        client.server.complete(document, 300)
        stops = client.server.log.count("spy: checkpoint of")
        again = [client.again(document[:1000], text(900, seed)) for seed in (2, 3)]
    return stops == 2 and again[1] <= FEW


def _checkpoint_wide(build: Build) -> bool:
    """The checkpoints of a wide window are as small as those of no window, and still serve a regenerated reply."""
    prompt, sizes = text(300, 1), []
    for window in (64, 0):
        with connected(build, "--gdn-replay", "--rs-window", window) as client:
            client.ask(prompt, 100)
            count, size = held(client)
            sizes.append(size / count if client.again(prompt, []) <= 4 else 0)
    return sizes[0] == sizes[1] > 0


def _picture(build: Build) -> bool:
    """Another question about a picture decodes the question again, and at most the mark that ends the picture."""
    picture, decoded = vision.image(1, 16, 16), []
    with connected(build, images=True) as client:
        for letter in "xy":
            timings = client.ask(vision.prompt(f"Look{vision.MARKER}{letter * 100}", picture))["timings"]
            decoded.append(timings["prompt_n"])
    return bool(decoded[0] > 356 and decoded[1] <= 100 + len("<|vision_end|>") + 1)


def _note(build: Build) -> bool:
    """A client keeps a note two messages above the end. Only the first prompt to move it finds no checkpoint there."""
    note, history, again = [*text(30, 9), END_OF_TURN], [[*text(200, 1), END_OF_TURN]], []
    with connected(build) as client:
        for turn in range(6):
            history += [[*text(150 + 7 * turn, seed), END_OF_TURN] for seed in (20 + turn, 40 + turn)]
            old = [token for message in history[:-4] for token in message]
            new = [token for message in (*history[-4:-2], note, *history[-2:], [5, END_OF_TURN]) for token in message]
            again.append(client.again(old, new))
    return max(again[2:]) <= FEW


CHECKS: dict[str, Callable[[Build], bool]] = {
    "prompt-window": _window,
    "prompt-junction": _junction,
    "prompt-ladder": _ladder,
    "prompt-infill": _infill,
    "checkpoint-bytes": _checkpoint_bytes,
    "prompt-choice": _choice,
    "prompt-borrow": _borrow,
    "borrow-price": _borrow_price,
    "uncached-repeats": _uncached_repeats,
    "checkpoint-memory": _checkpoint_memory,
    "checkpoint-kept": _checkpoint_kept,
    "checkpoint-stops": _checkpoint_stops,
    "checkpoint-wide": _checkpoint_wide,
    "prompt-picture": _picture,
    "prompt-note": _note,
}

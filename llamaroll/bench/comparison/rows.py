"""The rows of the comparison. Each gives its work to whichever servers it gets."""

import random
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

from llamaroll._errors import LlamarollError
from llamaroll.bench.comparison.figure import Figure
from llamaroll.bench.comparison.rivals import Rival, Rivals, counted, timed, turn
from llamaroll.bench.reuse.client import CHAT, Client, system, user
from llamaroll.harness import chat_models, rpc
from llamaroll.harness.llama_server import Server, spy

_PASSAGE = (
    "The keeper climbed the stairs of the lighthouse each evening at six. The keeper trimmed the wick, wiped the "
    "glass, and wrote the weather in a green book. When fog came in from the north, the keeper rang a bell until "
    "the boats were home. In winter the keeper mended nets by the stove, and read old letters from a brother who "
    "had gone to sea. Nobody in the village could remember a night when the lamp had not been lit. Each spring a "
    "boat brought oil, flour and paint, and the keeper carried them up the steep path from the harbour."
)
"""Its copy is longer than a reply, so that no reply goes on into free text."""
_ASKED = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n{}"
PROMPTS = {
    # A model this small does not copy unless it has begun to.
    "copy": _ASKED.format(f"Repeat this text, but write 'seven' for 'six':\n\n{_PASSAGE}", _PASSAGE[:60]),
    "prose": _ASKED.format("Explain how rivers shape the land over time.", ""),
}
REPLY_TOKENS = 96
LOOKUP = ("--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", 2, "--spec-ngram-simple-size-m")
"""The flags for n-gram drafts. The length of a draft has to follow them."""

_COUNTED_TOKENS, _TIMED_TOKENS = range(1000, 9000), range(5, 99)
_SAME_REPLY = [[_TIMED_TOKENS[-1], 100]]
"""A logit bias. Rounding could otherwise give each server another reply, which the next turn would not continue."""
_PREFILL, _GENERATION = 1100, 128
_LONGEST_TEXT = 6000
"""A talking model's context holds 8,192 tokens."""


def _decoded(server: Server, prompt: int, reply: int) -> int:
    tokens = random.Random(0).choices(_COUNTED_TOKENS, k=prompt)
    return int(server.complete(tokens, reply, logit_bias=[[_COUNTED_TOKENS.stop, 100]])["timings"]["prompt_n"])


def _mib(server: Server, field: str) -> float:
    [kib] = re.findall(rf"^{field}:\s*(\d+) kB", Path(f"/proc/{server.pid}/status").read_text(), re.MULTILINE)
    return int(kib) / 1024


def _memory(rival: Rival) -> dict[str, float]:
    with rival.serving() as server:
        idle, loading = _mib(server, "VmRSS"), _mib(server, "VmHWM")
        Path(f"/proc/{server.pid}/clear_refs").write_text("5")  # The kernel forgets the peak of loading.
        _decoded(server, 1500, 1200)
        peak = _mib(server, "VmHWM")
        return {"memory growth": peak - idle, "peak memory": max(loading, peak)}


def _regenerate(rival: Rival) -> dict[str, float]:
    with rival.serving("--cache-ram", 16) as server:
        _decoded(server, 400, 400)
        return {"regenerate, --cache-ram 16": _decoded(server, 400, 1)}


def _chat(rival: Rival) -> dict[str, float]:
    """The user regenerates the second reply, and then replaces the second message."""
    with closing(Client(rival.serving, re.findall(r"\b[a-z]+\b", _PASSAGE), "chat")) as client:
        history = [system(client.text(100)), user(client.text(100))]
        history.append(client.chat(history, 50))
        question = user(client.text(100))
        for last, reply in [(question, 400), (question, 1), (user(client.text(100)), 1)]:
            client.chat([*history, last], reply)
        decoded = [each.decoded for each in client.counts]
        return {"regenerate in a chat": decoded[2], "the whole chat": sum(decoded)}


COUNTS = {"memory": (_memory, "MiB"), "regenerate": (_regenerate, "tokens"), "chat": (_chat, "tokens")}
"""For each row that counts on a talking model, the arguments of `counted`."""


def stops(rivals: Rivals, *, hybrid: bool) -> Iterator[Figure]:
    """Counts the stops in a long prompt, on a model of its own whose layers lie on two RPC servers.

    To save a state, the server waits for every device and copies from it, so the devices cannot overlap across a stop.
    """
    floor, *_, last = rivals.values()
    family = chat_models.family(
        last.build, "qwen35", layers=4
    )  # With fewer, the second device would get only the output.
    model, generator = family.hybrid if hybrid else family.control, random.Random(0)
    rules, question = (" ".join(generator.choices(family.words, k=count)) for count in (2000, 14_000))

    def in_request(rival: Rival, route: str, **body: object) -> int:
        with rpc.Server(rival.build) as first, rpc.Server(rival.build) as second:
            flags = ("-m", model, "-t", 1, "--rpc", f"{first.endpoint},{second.endpoint}")
            with rival.serving(*flags, **spy(rival.build), GGML_RPC_NO_RDMA="1") as server:
                before = server.log.count("spy: checkpoint")
                server.post(route, n_predict=1, logit_bias=[["a", 100]], **body)
                found = server.log.count("spy: checkpoint") - before
        if hybrid and rival is floor and not found:
            raise LlamarollError("stock's server showed no checkpoint. Count stops on builds with shared libraries.")
        return found

    def count(rival: Rival) -> dict[str, float]:
        return {
            "stops in a long chat": in_request(rival, CHAT, messages=[system(rules), user(question)]),
            "stops in a long completion": in_request(rival, "/completion", prompt=f"{rules} {question}"),
        }

    return counted(rivals, count, "stops")


def _prefill(servers: Sequence[Server]) -> Iterator[list[float]]:
    """Each turn decodes a new prompt."""
    generator = random.Random(0)
    while True:
        yield turn(servers, generator.choices(_TIMED_TOKENS, k=_PREFILL), 1, logit_bias=_SAME_REPLY)[0]


def _generation(servers: Sequence[Server]) -> Iterator[list[float]]:
    """Each turn continues one text, so that the turns together pass the places where checkpoints are taken."""
    generator = random.Random(1)
    while True:
        text = generator.choices(_TIMED_TOKENS, k=16)
        text += turn(servers, text, 1, logit_bias=_SAME_REPLY)[1]
        while len(text) < _LONGEST_TEXT:
            seconds, tokens = turn(servers, text, _GENERATION, logit_bias=_SAME_REPLY)
            text += tokens
            yield seconds


def time(rivals: Rivals, seconds: float) -> Iterator[Figure]:
    """The times are summed. A median would hide the cost of checkpoints, which only some turns pay."""
    for what, workload, tokens in [("generation", _generation, _GENERATION), ("prefill", _prefill, _PREFILL)]:
        yield from timed(rivals, what, workload, tokens=tokens, seconds=seconds, summed=True)


def reply(rivals: Rivals, what: str, task: str, seconds: float) -> Iterator[Figure]:
    """Each turn generates the greedy reply to one of `PROMPTS`. Going back to the end of the prompt is not timed."""

    def replies(servers: Sequence[Server]) -> Iterator[list[float]]:
        tokens = servers[0].post("/tokenize", content=PROMPTS[task], add_special=True)["tokens"]
        turn(servers, tokens, REPLY_TOKENS)  # This only warms up.
        while True:
            yield turn(servers, tokens + turn(servers, tokens, 1)[1], REPLY_TOKENS)[0]

    return timed(rivals, what, replies, tokens=REPLY_TOKENS, seconds=seconds, summed=False)

"""Judges a server's reply by a plain server's, which has one slot, and no cache, checkpoints or drafts."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from llamaroll.checks.server.fuzz import images, shifts
from llamaroll.checks.server.fuzz.episode import Settings
from llamaroll.checks.server.probabilities import TOLERANCE, distance, likeliest
from llamaroll.checks.server.sampling import SAMPLERS
from llamaroll.harness.server_models import WORDS
from llamaroll.models.architectures import VOCABULARY

_SIMPLE = {"temperature", "samplers", "top_k", "seed", "logit_bias", "ignore_eos", "n_probs", "post_sampling_probs"}
_SAMPLING = _SIMPLE.union(*SAMPLERS.values(), ["backend_sampling"])
_END = WORDS.index("</s>")
_PIECES = ["", "", "", "\n", " ", *WORDS[5:], *(f"w{token}" for token in range(len(WORDS), VOCABULARY))]
"""What each token adds to a reply's text."""


class Failure(Exception):
    """The server did something wrong. Two failures of one `kind` count as the same while an episode is shrunk."""

    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(f"{kind}: {detail}")
        self.kind, self.detail = kind, detail


@dataclass
class Reply:
    tokens: list[int] = field(default_factory=list)
    probabilities: list[Any] = field(default_factory=list)
    """As the server reports them for each token."""
    timings: dict[str, Any] = field(default_factory=dict)
    """Empty if the client hung up."""
    slot: int | None = None
    """The slot that served it. Only a complete reply says so."""

    def add(self, part: Mapping[str, Any]) -> None:
        """Takes in a whole response, or one event of a stream."""
        self.tokens += part.get("tokens", [])
        self.probabilities += part.get("completion_probabilities", [])
        if part.get("stop"):
            self.timings, self.slot = part["timings"], part["id_slot"]


def room(body: Mapping[str, Any], settings: Settings) -> float:
    """The tokens that the slot has left for the reply."""
    return settings.context - len(body["prompt"]) if settings.context and not settings.shifts_at else math.inf


def _resumable(body: Mapping[str, Any]) -> bool:
    """Whether the plain server can go on from the middle of the reply, and we know which tokens it may choose."""
    top_k = body.get("samplers") == ["top_k", "temperature"] if body["temperature"] else "samplers" not in body
    return top_k and body.keys() & _SAMPLING <= _SIMPLE and not images.places(body["prompt"])


def _check_length(body: Mapping[str, Any], reply: Reply, settings: Settings) -> None:
    """A reply ends at its first stop string or end token, or else at its limit or at the context's end."""
    stops, text, expected = body.get("stop", []), "", min(body["n_predict"], room(body, settings))
    may_end = not body.get("ignore_eos") or "infill" in body.get("samplers", [])  # That sampler makes up an end token.
    for count, token in enumerate(reply.tokens, 1):
        text += _PIECES[token]
        if any(stop in text for stop in stops) or (token == _END and may_end):
            expected = min(count, expected)
            break
    if len(reply.tokens) > expected or (reply.timings and len(reply.tokens) < expected):
        raise Failure("wrong length", f"the reply has {len(reply.tokens)} tokens, not {expected}")
    # A whole response leaves out the stop string's probabilities, and the tokenizer puts a space before that string.
    left_out = 0 if body.get("stream") else max((len(stop) + 1 for stop in stops), default=0)
    reported = [entry["id"] for entry in reply.probabilities]
    if len(reported) < len(reply.tokens) - left_out or reported != reply.tokens[: len(reported)]:
        raise Failure("missing probabilities", f"they cover {len(reported)} of the reply's {len(reply.tokens)} tokens")


def comparable(body: Mapping[str, Any], reply: Reply, settings: Settings) -> list[list[int]]:
    """For each token that the plain server can judge, the prompt from which it should follow.

    After a context shift, a deeper model's cells and a recurrent state still show the tokens that were dropped.
    """
    contexts = shifts.contexts(body, reply.tokens[: len(reply.probabilities)], settings.shifts_at)
    return contexts if settings.one_layer else contexts[: min(shifts.places(contexts), default=None)]


def judge(
    body: Mapping[str, Any],
    reply: Reply,
    settings: Settings,
    plain: Callable[[dict[str, Any]], Reply],
    *,
    same_bits: bool = False,
) -> float:
    """Raises a Failure if the reply is wrong, and otherwise returns its largest distance from the plain server's.

    Where the two choose different tokens, and after a shift, the plain server is asked again, to go on from there.
    With `same_bits`, the two must choose the same tokens, with the same probabilities. Without, a reply that the plain
    server cannot go on from is compared until the two part.
    """
    _check_length(body, reply, settings)
    resumable = _resumable(body)
    if not same_bits and not resumable and body.get("post_sampling_probs"):
        return 0.0  # Rounding can take a token across a sampler's threshold, which changes every probability.
    sampling = {name: body[name] for name in _SAMPLING if name in body}
    contexts = comparable(body, reply, settings)
    ends = [*shifts.places(contexts), len(contexts)]
    expected: list[Any] = []
    largest = 0.0
    for place, (context, found) in enumerate(zip(contexts, reply.probabilities, strict=False)):
        question = sampling | {"prompt": context}
        if not expected:
            count = min(end for end in ends if end > place) - place
            # A sampler that starts in the middle of a reply draws other numbers, so the two soon part again.
            count = min(count, 2) if place and body["temperature"] else count
            expected = plain(question | {"n_predict": count}).probabilities
        wanted, expected = expected[0], expected[1:]
        ours, theirs = likeliest(found), likeliest(wanted)
        where = f"token {place} of the reply to a prompt of {len(body['prompt'])} tokens"
        if len(ours) != len(theirs):
            raise Failure("missing probabilities", f"{where} lists {len(ours)} alternatives, not {len(theirs)}")
        if not (gap := distance(found, wanted)) <= (0 if same_bits else TOLERANCE):
            raise Failure("wrong answer", f"{where} has a log-probability that is off by {gap:.3g}")
        largest = max(largest, gap)
        if found["id"] != wanted["id"]:
            if not same_bits and not resumable:
                break
            expected = []
            if same_bits or not _could_choose(found["id"], question, plain):
                raise Failure("wrong answer", f"{where} is {found['id']}, where the plain server has {wanted['id']}")
    return largest


def _could_choose(token: int, question: dict[str, Any], plain: Callable[[dict[str, Any]], Reply]) -> bool:
    """Whether the token is among those that the sampler may choose, or nearly ties with the last of them."""
    everything = question | {"n_predict": 1, "n_probs": VOCABULARY, "post_sampling_probs": False}
    bias = dict(question.get("logit_bias", []))
    scores = {each: value + bias.get(each, 0) for each, value in likeliest(plain(everything).probabilities[0]).items()}
    del scores[_END]  # such a request has ignore_eos
    candidates = sorted(scores.values(), reverse=True)[: question["top_k"] if question["temperature"] else 1]
    return bool(scores.get(token, -math.inf) >= candidates[-1] - 2 * TOLERANCE)

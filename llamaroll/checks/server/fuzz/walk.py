"""Chooses an episode's settings, and what its clients ask next."""

import random
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from llamaroll.checks.server.fuzz.episode import ADAPTERS, COMPLETION, Request, Settings, Wave
from llamaroll.checks.server.models import WORDS
from llamaroll.models.architectures import CONTROLS, VOCABULARY

FEATURES = {
    "busy-save": 0.5,
    "cache-reuse": 0.4,
    "cancel": 0.7,
    "drafts": 0.6,
    "lora": 0.35,
    "n-cmpl": 0.4,
    "pace": 0.3,
    "post-sampling": 0.5,
    "save": 0.6,
    "small-batch": 0.5,
    "stop": 0.7,
    "tight-cache": 0.2,
}
"""The chance that an episode uses each feature. A bug that one feature would hide shows in the episodes without it."""

_SLOT_TOKENS = 512
_LONGEST_PROMPT = 320
_TOKENS = range(5, VOCABULARY)
_LETTERS = range(5, len(WORDS))
"""The tokens that are one character each."""
_SCALES = (0.0, 0.5, 1.0)
_SHARED_BODY = {"ignore_eos": True, "return_tokens": True, "n_probs": 4}


def draw_features(generator: random.Random, architecture: str, chances: Mapping[str, float]) -> set[str]:
    drawn = {name for name, chance in chances.items() if generator.random() < chance}
    # Shifting the cells of an attention model is inexact by design.
    return drawn - {"cache-reuse"} if architecture in CONTROLS else drawn


def draw_settings(
    generator: random.Random, architecture: str, features: set[str], offered: Collection[str]
) -> Settings:
    """`offered` holds the options that the server knows."""
    pick, tight = generator.choice, "tight-cache" in features
    slots = pick([2, 3, 4, 8] if tight else [1, 1, 2, 3, 4, 8])
    flags: dict[str, Any] = {"-np": slots, "-c": _SLOT_TOKENS * (1 if tight else slots)}
    flags["--kv-unified" if tight or generator.random() < 0.5 else "--no-kv-unified"] = True
    if "small-batch" in features:
        flags["-b"] = pick([32, 32, 64, 64, 256])
    if "cache-reuse" in features:
        flags["--cache-reuse"] = pick([1, 4, 32])
    optional: dict[str, Sequence[object]] = {
        "-ub": [8, 16, 32, 100],
        "--gdn-replay": [True],
        "--rs-window": [0, 1, 4, 16],
        "--cache-ram": [0, 1, 1, 2],
        "--no-cache-idle-slots": [True],
        "--ctx-checkpoints": [0, 1, 2, 4, 8],
        "--checkpoint-min-step": [0, 16, 64],
        "--checkpoint-ram": [0.005, 0.05, 0.2, 1],
        "--checkpoint-interval": [8, 16, 33, 64],
        "--slot-prompt-similarity": [0, 0.5],
    }
    for flag, values in optional.items():
        value, used = pick(values), generator.random() < (0.8 if flag == "--checkpoint-interval" else 0.5)
        if used and flag in offered:
            flags[flag] = value
    drafter, mtp = None, False
    if "pace" in features and "--spec-pace" in offered:
        flags["--spec-pace"] = True  # This overrides the variable with which `serving` turns pacing off.
    if "drafts" in features:
        kinds = ["ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-mod", "ngram-mod", *["draft-simple"] * 3]
        kind = flags["--spec-type"] = pick(kinds + ["draft-mtp"] * (architecture == "qwen35"))
        if kind == "ngram-mod":
            flags |= {"--spec-ngram-mod-n-match": pick([2, 4, 24]), "--spec-ngram-mod-n-min": 1}
        elif kind.startswith("ngram"):
            flags |= {f"--spec-{kind}-size-n": pick([1, 2, 3]), f"--spec-{kind}-size-m": pick([3, 8, 48, 48])}
        else:
            flags |= {"--spec-draft-n-max": pick([1, 3, 8]), "--spec-draft-p-min": 0}
            mtp = kind == "draft-mtp"
            drafter = None if mtp else pick([architecture, architecture, "llama", "mamba2", "rwkv7"])
    return Settings(architecture, flags, "lora" in features and not mtp, mtp, drafter, tight)


@dataclass
class _Client:
    text: list[int]
    """The last prompt and its reply."""
    prompt_length: int = 0
    junction: int = 0
    """Where the client last changed its text. It tends to change it there again."""
    scale: float | None = None
    slot: int | None = None


class Walk:
    """Clients whose next prompts grow out of the replies that they got."""

    def __init__(self, generator: random.Random, settings: Settings, features: set[str]) -> None:
        self._random, self._settings, self._features = generator, settings, features
        self._slots: int = settings.flags["-np"]
        # Prompts and replies often keep to these few tokens, so that lookups find drafts and some are accepted.
        self._alphabet = generator.sample(_LETTERS, 3)
        start = self._fresh(generator.randint(1, 120))
        self._clients = [_Client(list(start)) for _ in range(generator.randint(1, self._slots + 2))]
        self._earlier = [start]
        self._saved: dict[str, list[list[int]]] = {}
        """For each file, the clients' texts when it was saved."""
        self._asking: list[_Client] = []

    def wave(self) -> Wave:
        self._asking = []
        if self._settings.lora and self._chance(0.05):
            return [Request(ADAPTERS, [{"id": 0, "scale": self._random.choice(_SCALES)}])]
        if self._uses("save", 0.15):
            return [self._slot_action()]
        count = self._random.choice([1, self._random.randint(1, len(self._clients)), len(self._clients)])
        if self._uses("stop", 0.3 if self._settings.tight else 0.1 if "drafts" in self._features else 0.02):
            return self._runs(count)
        wave, room = [], self._settings.flags["-c"] - 1
        for client in self._random.sample(self._clients, count):
            request = self._completion(client)
            room -= (len(request.body["prompt"]) + request.body["n_predict"]) * request.body.get("n_cmpl", 1)
            if room >= 0 or not self._settings.tight:
                wave.append(request)
                self._asking.append(client)
        return [*wave, self._slot_action()] if "save" in self._features and self._uses("busy-save", 0.15) else wave

    def heard(self, wave: Wave, replies: Sequence[list[int]]) -> None:
        """Gives the clients the replies to the last wave."""
        for client, request, reply in zip(self._asking, wave, replies, strict=False):
            client.text, client.prompt_length = request.body["prompt"] + reply, len(request.body["prompt"])
            self._earlier = [*self._earlier[-20:], client.text]

    def _chance(self, chance: float) -> bool:
        return self._random.random() < chance

    def _uses(self, feature: str, chance: float) -> bool:
        return feature in self._features and self._chance(chance)

    def _size(self, most: int) -> int:
        """A number from 1 to `most`, more often a small one."""
        return self._random.randint(1, self._random.choice([min(4, most), min(20, most), most]))

    def _fresh(self, count: int) -> list[int]:
        return self._random.choices(self._alphabet if self._chance(0.4) else _TOKENS, k=count)

    def _prompt(self, client: _Client) -> list[int]:
        text, anywhere = client.text, self._random.randint(0, len(client.text))
        weights = {"extend": 5, "cut": 4, "again": 2, "part": 2, "junction": 2, "splice": 4, "borrow": 3, "new": 0.5}
        match self._random.choices(list(weights), list(weights.values()))[0]:
            case "extend":
                text = text + self._fresh(self._size(60) - 1)
            case "cut":
                text = text[: -self._size(40)] + self._fresh(self._size(8) - 1)
            case "again":
                text = text[: client.prompt_length]
            case "part":
                client.junction = anywhere
                text = text[:anywhere] + self._fresh(self._size(60) - 1)
            case "junction":
                text = text[: client.junction] + self._fresh(self._size(60))
            case "splice":  # delete, insert or replace a few tokens, and keep what follows them
                gone, added = self._random.choice([(1, 0), (1, 0), (0, 1), (1, 1)])
                middle, rest = self._fresh(added * self._size(4)), text[anywhere + gone * self._size(6) :]
                text = text[:anywhere] + middle + rest + self._fresh(self._size(4) - 1)
            case "borrow":
                other = self._random.choice(self._earlier)
                kept = self._random.choice([len(other), self._random.randint(0, len(other))])
                text = other[:kept] + self._fresh(self._size(30) - 1)
            case "new":
                text = self._fresh(self._size(200))
        if len(text) > _LONGEST_PROMPT:
            text = text[: self._random.randint(0, _LONGEST_PROMPT // 2)]
        return text or self._fresh(self._size(60))

    def _completion(self, client: _Client) -> Request:
        pick = self._random.choice
        body: dict[str, Any] = {"prompt": self._prompt(client), "n_predict": self._size(40), "temperature": 0}
        if self._chance(0.5):
            letters = self._alphabet[: pick([1, 2, 2, 3])]
            body["logit_bias"] = [[token, 50] for token in letters]
            if self._uses("stop", 0.4):
                body["stop"] = ["".join(WORDS[pick(letters)] for _ in range(self._random.randint(1, 4)))]
        if self._chance(0.25):
            body |= {"temperature": 1, "samplers": ["top_k", "temperature"], "top_k": 3, "seed": pick(range(1000))}
            if self._uses("post-sampling", 0.7):
                body["post_sampling_probs"] = True
        if self._chance(0.1):
            client.slot = pick([None, None, pick(range(self._slots))])
        if self._settings.lora and self._chance(0.2):
            client.scale = pick([None, *_SCALES])
        if client.slot is not None:
            body["id_slot"] = client.slot
        if client.scale is not None:
            body["lora"] = [{"id": 0, "scale": client.scale}]
        if self._chance(0.02):
            body["cache_prompt"] = False
        hang_up = None
        if self._uses("cancel", 0.15):
            hang_up = self._size(20) - 1
            body |= {"stream": True, "n_predict": hang_up + 60}
        elif self._chance(0.1):
            body["stream"] = True
        if self._slots > 1 and self._uses("n-cmpl", 0.1):
            body["n_cmpl"] = self._random.randint(2, min(3, self._slots))
        return Request(COMPLETION, body | _SHARED_BODY, pick([0, 0, 0, 2, 8]), hang_up)

    def _runs(self, count: int) -> Wave:
        """Requests that repeat one token until a stop string, so that every drafter offers its longest drafts.

        In a tight cache their texts just fit together, and a draft that goes past the stop string does not.
        """
        token, count = self._alphabet[0], min(max(count, 2), self._slots)
        share = (_SLOT_TOKENS - 1) // count if self._settings.tight else self._random.randint(100, 250)
        wave = []
        for client in self._random.choices(self._clients, k=count):
            length = self._random.randint(8, share // 4)
            prompt = client.text[: share // 4] + self._fresh(1)
            prompt += [token] * (share - length - len(prompt))
            body = {"prompt": prompt, "n_predict": 200, "temperature": 0, "logit_bias": [[token, 50]], "stream": True}
            wave.append(Request(COMPLETION, body | {"stop": [WORDS[token] * length]} | _SHARED_BODY))
            self._asking.append(client)
        return wave

    def _slot_action(self) -> Request:
        slot = self._random.choice([client.slot for client in self._clients if client.slot is not None] or [0])
        slot = slot if self._chance(0.6) else self._random.randrange(self._slots)
        if self._chance(0.1):
            return Request(f"/slots/{slot}?action=erase", {})
        name = self._random.choice("abc")
        if name not in self._saved or self._chance(0.3):
            self._saved[name] = [client.text for client in self._clients]
            return Request(f"/slots/{slot}?action=save", {"filename": name})
        for client, text in zip(self._clients, self._saved[name], strict=True):
            client.text = text  # the file is of use only to a client that goes back to what it had then
        return Request(f"/slots/{slot}?action=restore", {"filename": name})

"""Chooses what an episode's clients ask next."""

import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from llamaroll.checks.server.fuzz import damage, disk, draw, images, shifts
from llamaroll.checks.server.fuzz.episode import ADAPTERS, COMPLETION, Request, Settings, Wave
from llamaroll.checks.server.fuzz.oracle import Reply
from llamaroll.checks.server.sampling import SAMPLERS
from llamaroll.harness.server_models import WORDS
from llamaroll.models.architectures import VOCABULARY

_LONGEST_PROMPT = 320
_MOST_IMAGES = 2
"""So many fit into a slot beside the longest prompt and its reply."""
_MOST_SLEEPS = 2
"""For one episode, since the server takes a second or two to fall asleep."""
_TOKENS = range(5, VOCABULARY)
_SCALES = (0.0, 0.5, 1.0)
_SAMPLED = {"temperature": 1, "samplers": ["top_k", "temperature"], "top_k": 3}
_SHARED_BODY = {"ignore_eos": True, "return_tokens": True, "n_probs": 4}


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

    def __init__(
        self, generator: random.Random, settings: Settings, features: set[str], offered: Collection[str]
    ) -> None:
        self._random, self._settings, self._features, self._offered = generator, settings, features, offered
        self._fills = bool(features & draw.FILLING)
        self._overflows = settings.tight and "overflow" in features
        self._longest = settings.context - 1 if self._fills and settings.context else _LONGEST_PROMPT
        self._tokens = images.LETTERS if settings.images else _TOKENS
        self._sleeps = 0
        self._slots: int = settings.flags["-np"]
        # Prompts and replies often keep to these few tokens, so that lookups find drafts and some are accepted.
        self._alphabet = generator.sample(images.LETTERS, 3)
        start = self._fresh(generator.randint(1, 120))
        self._clients = [_Client(list(start)) for _ in range(generator.randint(1, self._slots + 2))]
        self._earlier = [start]
        self._latest = self._clients[0], 0
        """The last client that got a whole reply, and the slot that served it."""
        self._saved: dict[str, tuple[_Client, list[list[int]]]] = {}
        """For each file, the client that saved it, and all clients' texts at that time."""
        self._restored: _Client | None = None
        """The client whose file has just been restored."""
        self._asking: list[_Client] = []

    def wave(self) -> Wave:
        self._asking = []
        first, *others = self._requests()
        if self._sleeps < _MOST_SLEEPS and self._uses("sleep", 0.3 if first.path.endswith("restore") else 0.05):
            self._sleeps += 1
            first = replace(first, asleep=True)
        if "--cache-disk-size" in self._settings.flags and self._chance(0.6):
            first = replace(first, disk=self._random.choices(list(disk.EVENTS), list(disk.EVENTS.values()))[0])
        return [first, *others]

    def heard(self, wave: Wave, replies: Sequence[Reply]) -> None:
        """Gives the clients the replies to the last wave."""
        for client, request, reply in zip(self._asking, wave, replies, strict=False):
            client.text, client.prompt_length = request.body["prompt"] + reply.tokens, len(request.body["prompt"])
            if reply.tokens and len(client.text) > self._longest and self._uses("context-shift", 0.6):
                *_, held = shifts.contexts(request.body, reply.tokens, self._settings.shifts_at)
                client.text = held + reply.tokens[-1:]
            if reply.slot is not None:
                self._latest = client, reply.slot
            self._earlier = [*self._earlier[-20:], client.text]

    def _requests(self) -> Wave:
        restored, self._restored = self._restored, None
        if restored and self._chance(0.8):
            return self._wave_of([restored])
        if self._settings.lora and self._chance(0.05):
            return [Request(ADAPTERS, [{"id": 0, "scale": self._random.choice(_SCALES)}])]
        if self._uses("save", 0.25 if "damage" in self._features else 0.15):
            return [self._slot_action()]
        if self._uses("disk", 0.05):
            return [Request(f"/slots/{self._latest[1]}?action=erase", {})]
        count = self._random.choice([1, self._random.randint(1, len(self._clients)), len(self._clients)])
        if self._uses("stop", 0.3 if self._settings.tight else 0.1 if "drafts" in self._features else 0.02):
            return self._runs(count)
        clients = self._random.sample(self._clients, count)
        if count > 1 and self._uses("shared-start", 0.2):
            start = self._fresh(self._random.randint(1, self._longest))
            for client in clients:
                client.text, client.prompt_length = start, len(start)
        return self._wave_of(clients)

    def _wave_of(self, clients: list[_Client]) -> Wave:
        wave, room = [], self._settings.flags["-c"] - 1
        for client in clients:
            for request in self._completions(client):
                cells = (len(request.body["prompt"]) + request.body["n_predict"]) * request.body.get("n_cmpl", 1)
                if cells <= room or self._overflows or not self._settings.tight:
                    room -= cells
                    wave.append(request)
                    self._asking.append(client)
        if "save" in self._features and self._uses("busy-save", 0.15):
            wave.append(self._slot_action())
        return wave or self._requests()

    def _chance(self, chance: float) -> bool:
        return self._random.random() < chance

    def _uses(self, feature: str, chance: float) -> bool:
        return feature in self._features and self._chance(chance)

    def _size(self, most: int) -> int:
        """A number from 1 to `most`, more often a small one."""
        return self._random.randint(1, self._random.choice([min(4, most), min(20, most), most]))

    def _fresh(self, count: int) -> list[int]:
        return self._random.choices(self._alphabet if self._chance(0.4) else self._tokens, k=count)

    def _prompt(self, client: _Client, shift_weight: int) -> list[int]:
        text, anywhere = client.text, self._random.randint(0, len(client.text))
        weights = {"extend": 5, "cut": 4, "again": 2, "part": 2, "junction": 2, "splice": 4, "borrow": 3, "new": 0.5}
        # A shift needs a prompt that has lost tokens in the middle, or one that nearly fills its slot.
        weights["splice"] += shift_weight * (self._settings.one_layer and "cache-reuse" in self._features)
        weights["fill"] = shift_weight * (self._fills or self._overflows)
        weights["image"] = 3 * self._settings.images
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
            case "fill":
                text = (text + self._fresh(self._longest))[: self._longest + 1 - self._size(30)]
            case "image":
                kept = self._random.choice([len(text), anywhere])
                text = [*text[:kept], self._random.choice(images.TOKENS), *self._fresh(self._size(20) - 1)]
        if self._settings.images:
            text = text if text[: len(images.OPENING)] == images.OPENING else images.OPENING + text
            text = text[: min(images.places(text)[_MOST_IMAGES:], default=None)]
        if len(text) > self._longest:
            text = text[: self._random.randint(0, self._longest // 2)]
        return text or self._fresh(self._size(60))

    def _completions(self, client: _Client) -> list[Request]:
        """A client may change its prompt and ask again while its first request still runs, often in the same slot."""
        first = self._completion(client)
        if not self._uses("overlap", 0.8 if "n_cmpl" in first.body else 0.1):
            return [first]
        client.text, client.prompt_length = first.body["prompt"], len(first.body["prompt"])
        second = self._completion(client, shift_weight=50)
        if self._chance(0.7):
            second.body["id_slot"] = first.body.setdefault("id_slot", self._random.randrange(self._slots))
        return [first, replace(second, delay_ms=first.delay_ms + self._random.choice([1, 2, 4]))]

    def _completion(self, client: _Client, shift_weight: int = 10) -> Request:
        pick = self._random.choice
        body: dict[str, Any] = {
            "prompt": self._prompt(client, shift_weight),
            "n_predict": self._size(40),
            "temperature": 0,
        }
        if self._chance(0.5):
            letters = self._alphabet[: pick([1, 2, 2, 3])]
            body["logit_bias"] = [[token, 50] for token in letters]
            if self._uses("stop", 0.4):
                body["stop"] = ["".join(WORDS[pick(letters)] for _ in range(self._random.randint(1, 4)))]
        body |= self._sampling(body.get("logit_bias", []))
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
        if self._uses("context-shift", 0.7):
            body["n_keep"] = pick([-1, 0, self._size(self._longest), self._size(40)])
            body["n_discard"] = pick([0, self._size(self._longest)])
        if self._slots > 1 and self._uses("n-cmpl", 0.2):
            body["n_cmpl"] = self._random.randint(2, min(3, self._slots))
            if self._chance(0.8):  # a stop string ends the completions at different times
                body |= _SAMPLED | {"temperature": 5, "seed": pick(range(1000)), "n_predict": 60}
                body["logit_bias"] = [[token, 50] for token in self._alphabet]
                body["stop"] = ["".join(WORDS[token] for token in self._random.choices(self._alphabet, k=3))]
        hang_up = None
        if self._uses("cancel", 0.15):
            hang_up = self._size(20) - 1
            body |= {"stream": True, "n_predict": hang_up + 60}
        elif self._chance(0.1):
            body["stream"] = True
        if "n_cmpl" in body and "n-cmpl-shift" not in self._features and self._settings.shifts_at:
            body["prompt"] = body["prompt"][: self._longest - body["n_predict"]]
        return Request(COMPLETION, _SHARED_BODY | body, pick([0, 0, 0, 2, 8]), hang_up)

    def _sampling(self, bias: list[Any]) -> dict[str, Any]:
        """The fields for seeded sampling, or none for a greedy reply."""
        fields: dict[str, Any]
        # After a shift the plain server starts anew, which only the simplest sampling can be compared across.
        if not self._settings.one_layer and self._uses("samplers", 0.5):
            fields = {"temperature": self._random.choice([0, 0.7, 1, 1, 2])}
            for sampler in self._random.sample([*SAMPLERS.values()], self._random.choice([1, 1, 2, 3])):
                fields |= sampler
            if "grammar" in fields and "infill" in fields.get("samplers", []):
                del fields["samplers"]  # It can make up an end that the grammar forbids, so a server may refuse both.
            fields["logit_bias"] = bias + fields.get("logit_bias", [])
        elif self._chance(0.25):
            fields = dict(_SAMPLED)
        else:
            return {}
        # The server samples on the host if it has to report the probabilities before sampling.
        if not self._settings.one_layer and self._uses("backend-sampling", 0.7):
            fields |= {"backend_sampling": True, "post_sampling_probs": True}
        elif self._uses("post-sampling", 0.7):
            fields["post_sampling_probs"] = True
        return fields | {"seed": self._random.randrange(1000)}

    def _runs(self, count: int) -> Wave:
        """Requests that repeat one token until a stop string, so that every drafter offers its longest drafts.

        In a tight cache their texts just fit together, and a draft that goes past the stop string does not.
        """
        token, count = self._alphabet[0], min(max(count, 2), self._slots)
        share = (self._settings.flags["-c"] - 1) // count if self._settings.tight else self._random.randint(100, 250)
        share = min(share, self._longest + 8)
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
        owner, slot = self._latest
        slot = slot if self._chance(0.8) else self._random.randrange(self._slots)
        if self._chance(0.1):
            return Request(f"/slots/{slot}?action=erase", {})
        name = self._random.choice("ab")
        if name not in self._saved or self._chance(0.3):
            self._saved[name] = owner, [client.text for client in self._clients]
            return Request(f"/slots/{slot}?action=save", {"filename": name})
        self._restored, texts = self._saved[name]
        self._restored.slot = slot if self._chance(0.7) else None
        for client, text in zip(self._clients, texts, strict=True):
            client.text = text  # the file is of use only to a client that goes back to what it had then
        return Request(
            f"/slots/{slot}?action=restore",
            {"filename": name},
            damage=damage.draw(self._random) if self._uses("damage", 0.6) else None,
            restart=draw.rollback(self._random, self._offered) if self._uses("restart", 0.3) else None,
        )

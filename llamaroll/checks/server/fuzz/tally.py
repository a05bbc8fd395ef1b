"""Counts what an episode has reached, since a run proves nothing about what it never did."""

from collections import Counter
from dataclasses import dataclass, field

from llamaroll.checks.server.fuzz import images, oracle, shifts
from llamaroll.checks.server.fuzz.episode import ADAPTERS, COMPLETION, Request, Settings, Wave
from llamaroll.checks.server.fuzz.oracle import Reply
from llamaroll.checks.server.status import counters
from llamaroll.checks.server.together import SET_ASIDE
from llamaroll.harness.llama_server import Server


@dataclass(frozen=True)
class Outcome:
    replies: list[Reply] = field(default_factory=list)
    """One for each completion."""
    damaged: bool = False
    """Whether the request's file had been changed."""
    refused: bool = False
    """Whether the server refused, as it was entitled to."""


class Tally:
    def __init__(self, settings: Settings) -> None:
        self.reached: Counter[str] = Counter()
        self._settings = settings
        self._held: dict[int, list[list[int]]] = {}
        """For each request, by its number, the texts that it may have left in the server."""

    def wave(self, wave: Wave, outcomes: list[Outcome]) -> None:
        numbered = list(enumerate(zip(wave, outcomes, strict=True), self.reached["requests"]))
        self.reached["requests"] += len(wave)
        self.reached["waves of several requests"] += len(wave) > 1
        for number, (request, outcome) in numbered:
            self._held[number] = [text for reply in outcome.replies for text in self._texts(request, reply)]
        for number, (request, outcome) in numbered:
            if request.path == ADAPTERS:
                self.reached["changes of the adapter's scale"] += 1
            elif request.path == COMPLETION:
                self._completion(number, request, outcome.replies)
            else:
                name = f"slot {request.path.partition('=')[2]}s"
                name += " with the disk cache on" * (
                    name == "slot erases" and "--cache-disk-size" in self._settings.flags
                )
                self.reached[name + " of damaged files" * outcome.damaged + " refused" * outcome.refused] += 1

    def server(self, server: Server) -> None:
        """Adds a server's own counts, before it is stopped."""
        for name, value in counters(server).items():
            if name.startswith(("rewinds_total", "tokens_decoded_again_total", "cache_disk_")) and "_total" in name:
                self.reached[name] += int(value)
        self.reached["evictions from the prompt cache"] += server.log.count("removing oldest entry")
        self.reached["requests set aside"] += server.log.count(SET_ASIDE)

    def _texts(self, request: Request, reply: Reply) -> list[list[int]]:
        contexts = shifts.contexts(request.body, reply.tokens, self._settings.shifts_at)
        return [request.body["prompt"] + reply.tokens, *contexts[-1:]]

    def _completion(self, number: int, request: Request, replies: list[Reply]) -> None:
        reached, body, timings = self.reached, request.body, replies[0].timings
        reused = timings.get("cache_n", 0)
        reached["requests that reused a prefix"] += reused > 0
        reached["prompt tokens reused"] += reused
        reached["requests that started from another slot"] += "cache_from_other_slot_n" in timings
        # Only a shift can have served tokens with which no other text begins.
        others = (text[:reused] for other, texts in self._held.items() if other != number for text in texts)
        may_shift = reused > 0 and self._settings.one_layer and "--cache-reuse" in self._settings.flags
        reached["prompts shifted by --cache-reuse"] += may_shift and body["prompt"][:reused] not in others
        reached["cancellations"] += not timings
        reached["requests with several completions"] += len(replies) > 1
        reached["completions that outlived the first"] += sum(len(r.tokens) > len(replies[0].tokens) for r in replies)
        room = oracle.room(body, self._settings)
        reached["stop strings met"] += bool(timings) and len(replies[0].tokens) < min(body["n_predict"], room)
        reached["requests with images"] += bool(shown := images.places(body["prompt"]))
        reached["requests with images that reused a prefix"] += bool(shown) and reused > len(images.OPENING)
        reached["requests sampled on the backend"] += "backend_sampling" in body
        for reply in replies:
            places = shifts.places(shifts.contexts(body, reply.tokens, self._settings.shifts_at))
            compared = oracle.comparable(body, reply, self._settings)
            accepted = reply.timings.get("draft_n_accepted", 0)
            reached["context shifts"] += len(places)
            reached["context shifts in one of several completions"] += len(places) * (len(replies) > 1)
            reached["replies that reached the context's end"] += len(reply.tokens) == room
            reached["draft tokens accepted"] += accepted
            reached["draft tokens rejected"] += reply.timings.get("draft_n", 0) - accepted
            reached["tokens compared"] += len(compared)
            reached["tokens compared after a context shift"] += len(compared[places[0] :]) if places else 0
            reached["tokens compared after sampling"] += len(compared) * ("post_sampling_probs" in body)

"""Keeps a libllama context in step with lists of tokens.

A track pairs a list of tokens with libllama's memory of them, and the list is what counts. The memory may lag behind
the list, or still hold tokens that have been taken back. The next decode corrects it, so an interruption at any point
loses only time.
"""

import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from llamaroll._errors import ConcurrentUseError, ContextFullError, NoFreeSequenceError
from llamaroll.native.context import Context, Logits
from llamaroll.native.library import NativeError, RefusedError
from llamaroll.runtime import checkpoints
from llamaroll.runtime.checkpoints import Checkpoint, Checkpoints, How

_LONG_BATCH = 32
"""A batch of at least this many tokens can be interrupted. In a shorter one, the callbacks would slow it down."""


@dataclass(frozen=True)
class Slot:
    """One sequence id in a libllama context. It reports a refusal by returning False."""

    native: Context
    id: int

    def length(self) -> int:
        return self.native.length(self.id)

    def truncate(self, length: int) -> bool:
        try:
            self.native.truncate(self.id, length=length)
        except RefusedError:
            return False
        return True

    def save(self) -> bytes:
        return self.native.save(self.id, partial=True)

    def restore(self, state: bytes, *, partial: bool = True) -> bool:
        try:
            self.native.restore(self.id, state, partial=partial)
        except NativeError:
            return False
        return True


@dataclass(eq=False)
class Track:
    slot: Slot
    tokens: list[int] = field(default_factory=list)
    agreed: int = 0
    """Before this position, whatever the memory holds agrees with `tokens`."""
    logits: Logits | None = None
    """The logits after the last token, if they are known."""
    checkpoints: Checkpoints = field(default_factory=Checkpoints)
    rewinds: Counter[How] = field(default_factory=Counter)
    decoded: int = 0
    decoded_again: int = 0

    def cut(self, length: int) -> None:
        if length < len(self.tokens):
            self.agreed, self.logits = min(self.agreed, length), None
            del self.tokens[length:]
            if length == self.agreed and (found := self.checkpoints.at(length)):
                self.logits = found.logits

    def common_prefix(self, tokens: list[int]) -> int:
        if tokens[: len(self.tokens)] == self.tokens:
            return len(self.tokens)
        return next((i for i, (a, b) in enumerate(zip(self.tokens, tokens, strict=False)) if a != b), len(tokens))


class Engine:
    def __init__(self, native: Context, *, length: int, sequences: int, budget: int, ends: frozenset[int]) -> None:
        self.native, self.length = native, length
        self._sequences, self._budget, self._ends = sequences, budget, ends
        self._tracks: WeakValueDictionary[int, Track] = WeakValueDictionary()
        self._lock = threading.RLock()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        if not self._lock.acquire(blocking=False):
            raise ConcurrentUseError("another thread is using this context. Give each thread a context of its own.")
        try:
            yield
        finally:
            self._lock.release()
            self.native.model.library.raise_deferred()

    def open(self) -> Track:
        free = next((i for i in range(self._sequences) if i not in self._tracks), None)
        if free is None:
            raise NoFreeSequenceError(f"all {self._sequences} sequences are in use. Close one, or raise `sequences`.")
        self.native.truncate(free, length=0)
        track = self._tracks[free] = Track(Slot(self.native, free))
        return track

    def release(self, track: Track) -> None:
        del self._tracks[track.slot.id]

    def fork(self, source: Track) -> Track:
        track = self.open()
        self.native.fork(source=source.slot.id, destination=track.slot.id)
        track.tokens, track.agreed, track.logits = list(source.tokens), source.agreed, source.logits
        track.checkpoints = Checkpoints(source.checkpoints.kept)
        return track

    def require_room(self, length: int) -> None:
        if length > self.length:
            raise ContextFullError(f"{length} tokens do not fit: a sequence holds {self.length}. Raise `length`.")

    def settle(self, track: Track, limit: int) -> How:
        """Shorten the memory to a prefix of the track's tokens that is at most `limit` long."""
        limit, held = min(limit, track.agreed), track.slot.length()
        replay_window = self.native.window if self.native.replay else 0
        how = track.checkpoints.go_back(track.slot, limit, replay_window=replay_window)
        track.checkpoints.forget_after(track.agreed)
        if held > limit:
            track.rewinds[how] += 1
        track.decoded_again += limit - track.slot.length() if held > limit else 0
        return how

    def catch_up(self, tracks: Sequence[Track], *, prompts: bool = False) -> None:
        """Decode the tokens that the memories lack, in shared batches. With `prompts`, end with a checkpoint."""
        stops: dict[Track, set[int]] = {}
        for track in tracks:
            self.settle(track, len(track.tokens))
            held, track.agreed = track.slot.length(), len(track.tokens)
            stops[track] = checkpoints.positions(track.tokens, held, self._ends) if self._checkpointing else set()
            if self._checkpointing and prompts and len(track.tokens) - held > 1:
                stops[track].add(len(track.tokens))
        while batch := self._next_batch(stops):
            rows = self._submit(batch, outputs=1)
            for track in batch:
                logits, length = rows[track.slot.id][0].copy(), track.slot.length()
                if length == len(track.tokens):
                    track.logits = logits
                if length in stops[track]:
                    self._checkpoint(track, logits)

    @property
    def _checkpointing(self) -> bool:
        return self.native.model.recurrent and self._budget > 0

    def _next_batch(self, stops: Mapping[Track, set[int]]) -> dict[Track, list[int]]:
        batch, room = {}, self.native.batch
        for track, places in stops.items():
            start = track.slot.length()
            end = min(len(track.tokens), start + room, *(place for place in places if place > start))
            if end > start:
                batch[track], room = track.tokens[start:end], room - (end - start)
        return batch

    def _submit(self, batch: Mapping[Track, list[int]], *, outputs: int) -> dict[int, Logits]:
        with self.native.interruptible() if sum(map(len, batch.values())) >= _LONG_BATCH else nullcontext():
            rows = self.native.submit({track.slot.id: tokens for track, tokens in batch.items()}, outputs=outputs)
        for track, tokens in batch.items():
            track.decoded += len(tokens)
        return rows

    def _checkpoint(self, track: Track, logits: Logits | None, *, temporary: bool = False) -> None:
        track.checkpoints.add(Checkpoint(track.slot.length(), track.slot.save(), logits), temporary=temporary)
        checkpoints.evict_to_budget([each.checkpoints for each in self._tracks.values()], self._budget)

    def extend(self, additions: Mapping[Track, list[int]], *, prompts: bool = True) -> None:
        """Append tokens to tracks and decode them. If anything raises, every track keeps its old tokens."""
        for track, tokens in additions.items():
            self.require_room(len(track.tokens) + len(tokens))
        before = {track: (len(track.tokens), track.logits) for track in additions}
        try:
            for track, tokens in additions.items():
                if tokens:
                    track.logits = None
                    track.tokens += tokens
            self.catch_up(list(additions), prompts=prompts)
        except BaseException:
            for track, (length, logits) in before.items():
                track.cut(length)
                track.logits = logits
            raise

    def move_to(self, track: Track, tokens: list[int], *, prompts: bool = True) -> None:
        self.require_room(len(tokens))
        before, shared = (list(track.tokens), track.logits), track.common_prefix(tokens)
        try:
            track.cut(shared)
            self.extend({track: tokens[shared:]}, prompts=prompts)
        except BaseException:
            track.cut(shared)
            track.tokens, track.logits = before
            raise

    def logits(self, track: Track) -> Logits:
        """Return the logits after the track's last token. The track must not be empty."""
        if track.logits is None:
            self.settle(track, len(track.tokens) - 1)
            self.catch_up([track])
        assert track.logits is not None
        return track.logits

    def checkpoint_for_draft(self, track: Track, count: int, *, stepwise: bool) -> None:
        """Take a temporary checkpoint if the window could not take back the next `count` tokens."""
        native = self.native
        if self._checkpointing and (count > native.window or (stepwise and not native.replay)):
            self._checkpoint(track, None, temporary=True)

    def verify(self, track: Track, draft: list[int]) -> Logits:
        """Decode the track's last token and a draft, and return the logits after each. Call `keep` next.

        The next decode overwrites the logits.
        """
        self.settle(track, len(track.tokens) - 1)
        if track.slot.length() < len(track.tokens) - 1:
            last, track.logits = track.tokens.pop(), None
            try:
                self.catch_up([track])
            finally:
                track.tokens.append(last)
                track.logits = None
        if draft:
            self.checkpoint_for_draft(track, len(draft), stepwise=False)
        track.agreed = len(track.tokens)
        return self._submit({track: [track.tokens[-1], *draft]}, outputs=len(draft) + 1)[track.slot.id]

    def keep(self, track: Track, tokens: list[int], *, decoded: int) -> None:
        """Append tokens to the track. `verify` has already put the first `decoded` of them in the memory."""
        if tokens:
            length, track.logits = len(track.tokens), None
            track.tokens += tokens
            if decoded:
                track.agreed = length + decoded

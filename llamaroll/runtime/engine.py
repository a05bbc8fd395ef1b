"""Keeps the memory of a libllama context in step with the tokens of its tracks."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext

from llamaroll._errors import ContextFullError, NoFreeSequenceError
from llamaroll.native.context import Context, Logits
from llamaroll.native.mtp import ContextWithHead
from llamaroll.runtime import checkpoints
from llamaroll.runtime.checkpoints import Checkpoint, Checkpoints
from llamaroll.runtime.guard import Guard
from llamaroll.runtime.track import Image, Slot, Track

_ROWS_AT_ONCE = 128
"""When every token needs its logits, a batch has at most this many. A row can take a megabyte."""
_LONG_BATCH = 32
"""A batch of at least this many tokens can be interrupted. In a shorter one, the callbacks would slow it down."""


def require_room(length: int, limit: int) -> None:
    if length > limit:
        raise ContextFullError(f"{length} tokens do not fit: a sequence holds {limit}. Raise `length`.")


class Engine:
    """Callers hold `guard` while they use it. The context is freed when nothing refers to its engine any more."""

    def __init__(
        self, native: Context, guard: Guard, *, length: int, sequences: int, budget: int, ends: frozenset[int]
    ) -> None:
        self.native, self.guard, self.length = native, guard, length
        self.replay_window = native.window if native.replay else 0
        self.round_seconds: dict[int, float] = {}
        """What a round of speculation has cost in this context, by its depth."""
        self._sequences, self._budget, self._ends = sequences, budget, ends
        self._checkpointing = native.model.recurrent and budget > 0
        self._tracks: weakref.WeakValueDictionary[int, Track] = weakref.WeakValueDictionary()
        weakref.finalize(self, native.close).atexit = False

    # Opening and copying tracks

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
        track.checkpoints = source.checkpoints.copy()
        return track

    def image(self, track: Track) -> Image:
        self._settle(track, len(track.tokens))
        head = self.native.save_head(track.slot.id) if isinstance(self.native, ContextWithHead) else b""
        return Image(list(track.tokens), track.slot.save(partial=False), track.checkpoints.copy(), head)

    def adopt(self, track: Track, image: Image) -> None:
        """Replace a track's contents. If this context cannot read the state, the tokens are decoded when needed."""
        require_room(len(image.tokens), self.length)
        track.cut(0)
        track.checkpoints = Checkpoints(pins=image.checkpoints.pins)
        track.slot.truncate(0)
        track.append(list(image.tokens))
        if isinstance(self.native, ContextWithHead):
            self.native.restore_head(track.slot.id, image.head)
        if track.slot.restore(image.state, partial=False) and track.slot.length() <= len(image.tokens):
            track.agreed, track.checkpoints = len(image.tokens), image.checkpoints.copy()
            track.logits = found.logits if (found := track.checkpoints.at(len(image.tokens))) else None
            self._evict()

    # Changing a track's tokens

    def assign(self, track: Track, kept: int, new: list[int], *, prompt: bool) -> None:
        """Replace the tokens after the first `kept`, and decode nothing yet. A `prompt` gets landmarks."""
        parted = kept < len(track.tokens)
        track.cut(kept)
        track.append(new)
        track.resumed_at = min(kept, track.slot.length())
        if prompt:
            track.checkpoints.note_prompt(new, kept, self._ends, parted=parted and bool(new))

    def replace(self, changes: Mapping[Track, tuple[int, list[int]]], *, prompts: bool = True) -> None:
        """Do `assign` for each track, and decode. If anything raises, every track keeps its old tokens."""
        for kept, new in changes.values():
            require_room(kept + len(new), self.length)
        with self._undoing_on_error({track: kept for track, (kept, _) in changes.items()}):
            for track, (kept, new) in changes.items():
                self.assign(track, kept, new, prompt=prompts and len(new) > 1)
            self.catch_up(*changes)

    @contextmanager
    def _undoing_on_error(self, kept: Mapping[Track, int]) -> Iterator[None]:
        before = {
            track: (track.tokens[length:], track.logits, track.checkpoints.pins) for track, length in kept.items()
        }
        try:
            yield
        except BaseException:
            for track, (tail, logits, pins) in before.items():
                track.cut(kept[track])
                track.append(tail)
                track.logits, track.checkpoints.pins = logits, pins
            raise

    # Decoding

    def catch_up(self, *tracks: Track) -> None:
        """Decode the tokens that the memories lack, in shared batches."""
        for _ in self._decode({track: len(track.tokens) for track in tracks}):
            pass

    def catch_up_a_batch(self, track: Track) -> bool:
        """Decode one batch of the tokens that the memory lacks. Return whether it now has them all."""
        next(self._decode({track: len(track.tokens)}), None)
        return track.slot.length() == len(track.tokens)

    def logits(self, track: Track) -> Logits:
        """Return the logits after the track's last token. The track must not be empty."""
        if track.logits is None:
            self._settle(track, len(track.tokens) - 1)
            self.catch_up(track)
        assert track.logits is not None
        return track.logits

    def verify(self, drafts: Mapping[Track, list[int]]) -> dict[Track, Logits]:
        """Decode each track's last token and its draft in one batch, and return the logits after each of them.

        The drafts stay in the memory until the next decode, which also overwrites the logits.
        """
        for _ in self._decode({track: len(track.tokens) - 1 for track in drafts}):
            pass
        for track, draft in drafts.items():
            self._checkpoint_if_due(track)
            if draft:
                self.checkpoint_for_draft(track, len(draft), stepwise=False)
        rows = self._submit({track: [track.tokens[-1], *draft] for track, draft in drafts.items()}, outputs=None)
        for track, draft in drafts.items():
            track.draft = draft
        return rows

    def look_ahead(self, track: Track, tokens: list[int], read: Callable[[Logits], None]) -> None:
        """Call `read` with the logits before each of `tokens`, as if they were appended to the track."""
        require_room(len(track.tokens) + len(tokens), self.length)
        logits = self.logits(track)
        self.catch_up(track)
        read(logits)
        if len(tokens) > 1:
            self.checkpoint_for_draft(track, len(tokens) - 1, stepwise=True)
        for start in range(0, len(tokens) - 1, _ROWS_AT_ONCE):
            for row in self._submit({track: tokens[start : min(start + _ROWS_AT_ONCE, len(tokens) - 1)]}, outputs=None)[
                track
            ]:
                read(row)

    def _settle(self, track: Track, limit: int) -> None:
        """Shorten the memory to a prefix of the track's tokens that is at most `limit` long."""
        limit, held = min(limit, track.agreed), track.slot.length()
        if held > limit:
            track.rewinds[track.checkpoints.go_back(track.slot, limit, replay_window=self.replay_window)] += 1
            track.decoded_again += limit - track.slot.length()
        track.checkpoints.forget_after(track.agreed)

    def _decode(self, ends: Mapping[Track, int]) -> Iterator[None]:
        """Make each memory hold its track's tokens up to the given end. This yields after each batch."""
        stops: dict[Track, set[int]] = {}
        for track, end in ends.items():
            self._settle(track, end)
            track.agreed = len(track.tokens)
            if (held := track.slot.length()) < end:
                self._checkpoint_if_due(track)
                start = min(held, track.resumed_at)
                stops[track] = track.checkpoints.stops(start, end) if self._checkpointing else set()
        while batch := self._next_batch(stops, ends):
            for track, rows in self._submit(batch, outputs=1).items():
                logits, length = rows[0].copy(), track.slot.length()
                if length == len(track.tokens):
                    track.logits = logits
                if length in stops[track]:
                    self.checkpoint(track, logits)
            yield

    def _next_batch(self, stops: Mapping[Track, set[int]], ends: Mapping[Track, int]) -> dict[Track, list[int]]:
        batch, room = {}, self.native.batch
        for track, positions in stops.items():
            start = track.slot.length()
            end = min(ends[track], start + room, *(position for position in positions if position > start))
            if end > start:
                batch[track], room = track.tokens[start:end], room - (end - start)
        return batch

    def _submit(self, batch: Mapping[Track, list[int]], *, outputs: int | None) -> dict[Track, Logits]:
        for track in batch:
            track.draft = []
        # llama.cpp puts sequences in one micro-batch only if their ids follow each other.
        by_id = dict(sorted((track.slot.id, tokens) for track, tokens in batch.items()))
        with self.native.interruptible() if sum(map(len, batch.values())) >= _LONG_BATCH else nullcontext():
            rows = self.native.submit(by_id, outputs=outputs)
        for track, tokens in batch.items():
            track.decoded += len(tokens)
        return {track: rows[track.slot.id] for track in batch}

    # Checkpoints

    def checkpoint(self, track: Track, logits: Logits | None, *, temporary: bool = False) -> None:
        if self._checkpointing:
            track.checkpoints.add(Checkpoint(track.slot.length(), track.slot.save(), logits), temporary=temporary)
            self._evict()

    def pin(self, track: Track) -> None:
        """Take a checkpoint after the track's last token, and keep it whatever the limits."""
        if track.tokens and self.native.model.recurrent and len(track.tokens) not in track.checkpoints.pins:
            logits = self.logits(track)
            self.catch_up(track)
            checkpoint = Checkpoint(len(track.tokens), track.slot.save(), logits)
            others = {each for other in self._tracks.values() for each in other.checkpoints.pinned()}
            if checkpoint.size + sum(each.size for each in others) > self._budget:
                raise ContextFullError("the pinned checkpoints would not fit. Unpin one, or raise `checkpoint_bytes`.")
            track.checkpoints.pins |= {checkpoint.length}
            track.checkpoints.add(checkpoint)
            self._evict()
        track.checkpoints.pins |= {len(track.tokens)}

    def checkpoint_for_draft(self, track: Track, count: int, *, stepwise: bool) -> None:
        """Take a temporary checkpoint if the window could not take back the next `count` tokens."""
        if count > self.native.window or (stepwise and not self.native.replay):
            self.checkpoint(track, None, temporary=True)

    def _checkpoint_if_due(self, track: Track) -> None:
        if self._checkpointing and track.checkpoints.due(track.slot.length()):
            self.checkpoint(track, None)

    def _evict(self) -> None:
        checkpoints.evict_to_budget([each.checkpoints for each in self._tracks.values()], self._budget)

"""Keeps the memory of a libllama context in step with the tokens of its sequences."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext

from llamaroll._errors import ContextFullError, NoFreeSequenceError
from llamaroll.native.context import ALL, Context, Logits
from llamaroll.native.library import NativeError
from llamaroll.native.mtp import ContextWithHead
from llamaroll.runtime.memory import checkpoints
from llamaroll.runtime.memory.checkpoints import Checkpoint, Checkpoints
from llamaroll.runtime.memory.guard import Guard as Guard
from llamaroll.runtime.memory.sequence_state import Current, SequenceState, Slot, StoredSequence, common_prefix

ROWS_AT_ONCE = 128
"""When every token needs its logits, a batch has at most this many. A row can take a megabyte."""
_LONG_BATCH = 32
"""A batch of at least this many tokens can be interrupted. In a shorter one, the callbacks would slow it down."""


def require_room(length: int, limit: int) -> None:
    if length > limit:
        raise ContextFullError(f"{length} tokens do not fit: a sequence holds {limit}. Raise `length`.")


def _doubled(size: int, wanted: int, most: int) -> int:
    return size if wanted <= size else min(1 << (wanted - 1).bit_length(), most)


class Engine:
    """Callers use it inside `exclusive`. The context is freed when nothing refers to its engine any more."""

    def __init__(
        self,
        make: Callable[[int, int], Context],
        guard: Guard,
        *,
        cells: int,
        length: int,
        sequences: range,
        budget: int,
        ends: frozenset[int],
    ) -> None:
        """`make` gives a context with so many cells for each of so many sequences.

        The cells grow from `cells` up to `length`, and the sequences from the first of their range to the last.
        """
        self._memory = Current(native := make(cells, sequences[0]))
        self.guard, self.length, self._make, self._cells = guard, length, make, cells
        self.replay_window = native.window if native.replay else 0
        self._sequences, self._most_sequences = sequences[0], sequences[-1]
        self.budget, self._ends = budget, ends
        self._checkpointing = native.model.recurrent and budget > 0
        self._open: weakref.WeakValueDictionary[int, SequenceState] = weakref.WeakValueDictionary()
        weakref.finalize(self, native.close).atexit = False

    @property
    def native(self) -> Context:
        return self._memory.native

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Keep other threads out of the context, and keep its model open."""
        with self.guard.exclusive(), (model := self.native.model).in_use():
            model.require_own_devices()
            yield

    def reserve(self, length: int, *, sequences: int = 0) -> None:
        """Make room for `length` tokens in each of that many sequences.

        libllama cannot resize a context, so a new one takes over.
        """
        cells, count = (
            _doubled(self._cells, length, self.length),
            _doubled(self._sequences, sequences, self._most_sequences),
        )
        if (cells, count) == (self._cells, self._sequences):
            return
        old, in_use = self.native, list(self._open.values())
        for sequence in in_use:
            if not sequence.draft:  # Snapshots are not saved, so what was taken back has to go first.
                self._settle(sequence, len(sequence.tokens))
        ids = [sequence.slot.id for sequence in in_use if sequence.slot.length()]
        # Moved together, the forks in a unified cache go on sharing their cells. But llama.cpp then fills the cache
        # from its start, over the cells behind a sliding window, which a model without checkpoints needs to go back.
        apart = not ids or (old.model.sliding_window and not old.model.recurrent)
        try:
            states = {seq: old.save(seq, masked=True) for seq in (ids if apart else [ALL])}
            new = self._make(cells, count)
        except (NativeError, MemoryError) as error:
            size = f"{count} sequences" if count > self._sequences else f"{min(length, cells)} tokens"
            raise ContextFullError(f"the context cannot grow to {size} ({error}). Free some memory.") from None
        if new.long_rope != old.long_rope:
            ids, states = [], {}  # Cells with other RoPE factors are of no use, so they are decoded again.
        try:
            weakref.finalize(self, new.close).atexit = False
            try:
                for seq, state in states.items():
                    new.restore(seq, state)
            except NativeError:
                if count == self._sequences:
                    raise
                # DeepSeek-V4 has a stream for each sequence even in a unified cache, so its tokens are decoded again.
                new.clear()
                ids = []
            if isinstance(old, ContextWithHead) and isinstance(new, ContextWithHead):
                for seq in ids:
                    new.restore_head(seq, old.save_head(seq))
            self._memory.native, self._cells, self._sequences = new, cells, count
        finally:
            (old if self.native is new else new).close()

    # Opening and copying sequences

    def open(self) -> SequenceState:
        free = next((i for i in range(self._most_sequences) if i not in self._open), None)
        if free is None:
            raise NoFreeSequenceError(f"all {self._sequences} sequences are in use. Close one, or raise `sequences`.")
        self.reserve(0, sequences=free + 1)
        self.native.truncate(free, length=0)
        sequence = self._open[free] = SequenceState(Slot(self._memory, free))
        return sequence

    def release(self, sequence: SequenceState) -> None:
        del self._open[sequence.slot.id]
        sequence.cut(0)  # A round that is under way then leaves the slot alone.

    def fork(self, source: SequenceState) -> SequenceState:
        sequence = self.open()
        self.native.fork(source=source.slot.id, destination=sequence.slot.id)
        sequence.tokens, sequence.agreed, sequence.logits = list(source.tokens), source.agreed, source.logits
        sequence.checkpoints = source.checkpoints.copy()
        return sequence

    def store(self, sequence: SequenceState) -> StoredSequence:
        self._settle(sequence, len(sequence.tokens))
        head = self.native.save_head(sequence.slot.id) if isinstance(self.native, ContextWithHead) else b""
        state = sequence.slot.save(partial=False)
        return StoredSequence(
            list(sequence.tokens), state, sequence.checkpoints.copy(), head, long_rope=self.native.long_rope
        )

    def adopt(self, sequence: SequenceState, stored: StoredSequence) -> None:
        """Replace a sequence's contents. If this context cannot read the state, the tokens are decoded when needed."""
        require_room(len(stored.tokens), self.length)
        sequence.cut(0)
        sequence.checkpoints = Checkpoints(pins=stored.checkpoints.pins)
        sequence.slot.truncate(0)
        self.reserve(len(stored.tokens))
        sequence.append(list(stored.tokens))
        if isinstance(self.native, ContextWithHead):
            self.native.restore_head(sequence.slot.id, stored.head)
        usable = stored.state and stored.long_rope in (None, self.native.long_rope)
        if (
            usable
            and sequence.slot.restore(stored.state, partial=False)
            and sequence.slot.length() <= len(stored.tokens)
        ):
            sequence.agreed, sequence.checkpoints = len(stored.tokens), stored.checkpoints.copy()
            sequence.logits = found.logits if (found := sequence.checkpoints.at(len(stored.tokens))) else None
            self._evict()

    def reusable(self, source: SequenceState | StoredSequence, tokens: list[int]) -> int:
        """Estimate how many of the tokens need no decoding. Only a prefix that can be restored counts."""
        common = common_prefix(source.tokens, tokens)
        if not self.native.model.recurrent or common >= len(source.tokens) - self.replay_window:
            return common
        return source.checkpoints.restorable(common, replay_window=self.replay_window)

    # Changing a sequence's tokens

    def assign(self, sequence: SequenceState, kept: int, new: list[int], *, prompt: bool) -> None:
        """Replace the tokens after the first `kept`, and decode nothing yet. A `prompt` gets landmarks."""
        parted = kept < len(sequence.tokens)
        sequence.cut(kept)
        sequence.append(new)
        if prompt:
            sequence.checkpoints.note_prompt(new, kept, self._ends, parted=parted and bool(new))

    def replace(self, changes: Mapping[SequenceState, tuple[int, list[int]]], *, prompts: bool = True) -> None:
        """Do `assign` for each sequence, and decode. If anything raises, every sequence keeps its old tokens."""
        for kept, new in changes.values():
            require_room(kept + len(new), self.length)
        with self._undoing_on_error({sequence: kept for sequence, (kept, _) in changes.items()}):
            for sequence, (kept, new) in changes.items():
                self.assign(sequence, kept, new, prompt=prompts and len(new) > 1)
            self.catch_up(*changes)

    @contextmanager
    def _undoing_on_error(self, kept: Mapping[SequenceState, int]) -> Iterator[None]:
        before = {
            sequence: (sequence.tokens[length:], sequence.logits, sequence.checkpoints.pins)
            for sequence, length in kept.items()
        }
        try:
            yield
        except BaseException:
            for sequence, (tail, logits, pins) in before.items():
                sequence.cut(kept[sequence])
                sequence.append(tail)
                sequence.logits, sequence.checkpoints.pins = logits, pins
            raise

    # Decoding

    def catch_up(self, *sequences: SequenceState) -> None:
        """Decode the tokens that the memories lack, in shared batches."""
        for _ in self._decode({sequence: len(sequence.tokens) for sequence in sequences}):
            pass

    def catch_up_a_batch(self, sequence: SequenceState) -> bool:
        """Decode one batch of the tokens that the memory lacks. Return whether it now has them all."""
        next(self._decode({sequence: len(sequence.tokens)}), None)
        return sequence.slot.length() == len(sequence.tokens)

    def logits(self, sequence: SequenceState) -> Logits:
        """Return the logits after the sequence's last token. The sequence must not be empty."""
        if sequence.logits is None:
            self._settle(sequence, len(sequence.tokens) - 1)
            self.catch_up(sequence)
        assert sequence.logits is not None
        return sequence.logits

    def verify(self, drafts: Mapping[SequenceState, list[int]]) -> dict[SequenceState, Logits]:
        """Decode each sequence's last token and its draft in one batch, and return the logits after each of them.

        The drafts stay in the memory until the next decode, which also overwrites the logits.
        """
        room = max(len(sequence.tokens) + len(draft) for sequence, draft in drafts.items())
        for _ in self._decode({sequence: len(sequence.tokens) - 1 for sequence in drafts}, room):
            pass
        for sequence, draft in drafts.items():
            self._checkpoint_if_due(sequence)
            if draft:
                self.checkpoint_for_draft(sequence, len(draft), stepwise=False)
        rows = self._submit(
            {sequence: [sequence.tokens[-1], *draft] for sequence, draft in drafts.items()}, outputs=None
        )
        for sequence, draft in drafts.items():
            sequence.draft = draft
        return rows

    def extend(self, additions: Mapping[SequenceState, list[int]]) -> dict[SequenceState, Logits]:
        """Append tokens in one batch, and return the logits after each of them. The next decode overwrites those."""
        self.catch_up(*additions)
        rows = self._submit(additions, outputs=None)
        for sequence, tokens in additions.items():
            sequence.append(tokens)
            sequence.agreed = len(sequence.tokens)
        return rows

    def look_ahead(self, sequence: SequenceState, tokens: list[int], read: Callable[[Logits], None]) -> None:
        """Call `read` with the logits before each of `tokens`, as if they were appended to the sequence."""
        require_room(len(sequence.tokens) + len(tokens), self.length)
        logits = self.logits(sequence)
        for _ in self._decode({sequence: len(sequence.tokens)}, len(sequence.tokens) + len(tokens)):
            pass
        read(logits)
        if len(tokens) > 1:
            self.checkpoint_for_draft(sequence, len(tokens) - 1, stepwise=True)
        for start in range(0, len(tokens) - 1, ROWS_AT_ONCE):
            for row in self._submit(
                {sequence: tokens[start : min(start + ROWS_AT_ONCE, len(tokens) - 1)]}, outputs=None
            )[sequence]:
                read(row)

    def _settle(self, sequence: SequenceState, limit: int) -> None:
        """Shorten the memory to a prefix of the sequence's tokens that is at most `limit` long."""
        limit, held = min(limit, sequence.agreed), sequence.slot.length()
        if held > limit:
            sequence.rewinds[sequence.checkpoints.go_back(sequence.slot, limit, replay_window=self.replay_window)] += 1
            sequence.decoded_again += limit - sequence.slot.length()
        sequence.checkpoints.forget_after(sequence.agreed)

    def _decode(self, ends: Mapping[SequenceState, int], room: int = 0) -> Iterator[None]:
        """Make each memory hold its sequence's tokens up to the given end. This yields after each batch.

        The context then has `room` for sequences of that length too.
        """
        stops: dict[SequenceState, set[int]] = {}
        for sequence, end in ends.items():
            self._settle(sequence, end)
        self.reserve(max([room, *ends.values()]))
        for sequence, end in ends.items():
            sequence.agreed = len(sequence.tokens)
            if (held := sequence.slot.length()) < end:
                self._checkpoint_if_due(sequence)
                stops[sequence] = sequence.checkpoints.stops(held, end) if self._checkpointing else set()
        while batch := self._next_batch(stops, ends):
            for sequence, rows in self._submit(batch, outputs=1).items():
                logits, length = rows[0].copy(), sequence.slot.length()
                if length == len(sequence.tokens):
                    sequence.logits = logits
                if length in stops[sequence]:
                    self.checkpoint(sequence, logits)
            yield

    def _next_batch(
        self, stops: Mapping[SequenceState, set[int]], ends: Mapping[SequenceState, int]
    ) -> dict[SequenceState, list[int]]:
        batch, room = {}, self.native.batch
        for sequence, positions in stops.items():
            start = sequence.slot.length()
            end = min(ends[sequence], start + room, *(position for position in positions if position > start))
            if end > start:
                batch[sequence], room = sequence.tokens[start:end], room - (end - start)
        return batch

    def _submit(self, batch: Mapping[SequenceState, list[int]], *, outputs: int | None) -> dict[SequenceState, Logits]:
        for sequence in batch:
            sequence.draft = []
        # llama.cpp puts sequences in one micro-batch only if their ids follow each other.
        by_id = dict(sorted((sequence.slot.id, tokens) for sequence, tokens in batch.items()))
        with self.native.interruptible() if sum(map(len, batch.values())) >= _LONG_BATCH else nullcontext():
            rows = self.native.submit(by_id, outputs=outputs)
        for sequence, tokens in batch.items():
            sequence.decoded += len(tokens)
        return {sequence: rows[sequence.slot.id] for sequence in batch}

    # Checkpoints

    def checkpoint(self, sequence: SequenceState, logits: Logits | None, *, temporary: bool = False) -> None:
        if self._checkpointing:
            sequence.checkpoints.add(
                Checkpoint(sequence.slot.length(), sequence.slot.save(), logits), temporary=temporary
            )
            self._evict()

    def pin(self, sequence: SequenceState) -> None:
        """Take a checkpoint after the sequence's last token, and keep it whatever the limits."""
        if sequence.tokens and self.native.model.recurrent and len(sequence.tokens) not in sequence.checkpoints.pins:
            logits = self.logits(sequence)
            self.catch_up(sequence)
            checkpoint = Checkpoint(len(sequence.tokens), sequence.slot.save(), logits)
            others = {each for other in self._open.values() for each in other.checkpoints.pinned()}
            if checkpoint.size + sum(each.size for each in others) > self.budget:
                raise ContextFullError("the pinned checkpoints would not fit. Unpin one, or raise `checkpoint_bytes`.")
            sequence.checkpoints.pins |= {checkpoint.length}
            sequence.checkpoints.add(checkpoint)
            self._evict()
        sequence.checkpoints.pins |= {len(sequence.tokens)}

    def checkpoint_for_draft(self, sequence: SequenceState, count: int, *, stepwise: bool) -> None:
        """Take a temporary checkpoint if the window could not take back the next `count` tokens."""
        if count > self.native.window or (stepwise and not self.native.replay):
            self.checkpoint(sequence, None, temporary=True)

    def keep_within_reach(self, sequence: SequenceState) -> None:
        """Take checkpoints so close together that their own windows reach each token. Call it before each `verify`."""
        if self._checkpointing and self.replay_window:
            self._settle(sequence, end := len(sequence.tokens) - 1)
            first = end - checkpoints.MAX_PER_SEQUENCE * self.replay_window
            while (due := sequence.checkpoints.last(sequence.slot.length()) + self.replay_window) <= end:
                for _ in self._decode({sequence: (stop := max(due, first, sequence.slot.length()))}):
                    pass
                self.checkpoint(sequence, None)
                if sequence.checkpoints.last(stop) < stop:  # The budget has no room for it.
                    return

    def _checkpoint_if_due(self, sequence: SequenceState) -> None:
        if self._checkpointing and sequence.checkpoints.due(sequence.slot.length()):
            self.checkpoint(sequence, None)

    def _evict(self) -> None:
        checkpoints.evict_to_budget([each.checkpoints for each in self._open.values()], self.budget)

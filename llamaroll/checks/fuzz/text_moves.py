"""The moves of a walk that decode plain text, and rewind, fork, save and restore it."""

import random
from collections.abc import Callable, Sequence

from llamaroll.checks.scenario import steps
from llamaroll.checks.scenario.format import DIRTY, NAN
from llamaroll.checks.scenario.steps import ALL, Chunk, Step
from llamaroll.native.context import Settings


class TextWalker:
    """Draws settings, and then one step at a time. A move returns its step, or None if it has none to offer now."""

    def __init__(self, rng: random.Random, long_range: bool, modes: Sequence[bool]) -> None:
        self._rng, self._modes = rng, modes
        self._replay = rng.choice(modes)
        self._long = long_range and rng.random() < 0.15
        self.settings = Settings(
            window=rng.choice([21 if self._replay else 0, 1, 2, 3, 4, 4, 4, 7, 16]),
            replay=self._replay,
            portable=any(modes) and rng.random() < 0.4,
            sequences=rng.choice([1, 2, 3, 3, 4, 4, 6]),
            length=512 if self._long else 256,
            ubatch=rng.choice([32, 64, 200] if self._long else [2, 4, 5, 8, 16, 32, 32, 64]),
            unified=rng.random() < 0.5,
            swa_full=rng.random() < (0.2 if self._long else 0.5),
            threads=2 if rng.random() < 0.03 else 1,
            dirty=rng.choice([None, DIRTY, NAN]),
        )
        self._longest = 100
        """A sequence is dropped before it gets this long, unless the walk is a long one."""
        self._sequences = range(self.settings.sequences)
        self._lengths = [0] * self.settings.sequences
        self._reach = [0] * self.settings.sequences
        self._saves: dict[str, tuple[steps.Save, list[int], list[int]]] = {}
        weights: dict[Callable[[], Step | None], float] = {
            self._rewind: 8,
            self._fork: 3,
            self._ranged_fork: 0.7,
            self._keep: 0.5,
            self._drop: 1.5,
            self._clear: 0.4,
            self._save: 2,
            self._restore: 3,
            self._abort: 1,
            self._same: 0.3,
        }
        # Each walk does without some operations. The rest then build up states that the others would wipe out.
        self._moves = {self._decode: 10.0} | {move: weight for move, weight in weights.items() if rng.random() < 0.7}

    def step(self) -> Step:
        while (step := self._rng.choices(list(self._moves), list(self._moves.values()))[0]()) is None:
            pass
        return step

    def _prefer(self, wanted: Callable[[int], object]) -> int:
        """Draw a sequence: mostly one that is `wanted`, and now and then any."""
        good = [seq for seq in self._sequences if wanted(seq)]
        return self._rng.choice(good if good and self._rng.random() < 0.9 else self._sequences)

    def _used(self) -> int:
        return self._prefer(lambda seq: self._lengths[seq])

    def _set(self, seq: int, length: int, *, reach: int = 0) -> None:
        """Update the guess at a sequence, or at ALL. `reach` counts in replay mode only."""
        for each in self._sequences if seq == ALL else [seq]:
            self._lengths[each], self._reach[each] = length, max(0, reach) if self._replay else 0

    def _count(self) -> int:
        rng, window = self._rng, self.settings.window
        if self._long and rng.random() < 0.25:
            return rng.choice([rng.randint(20, 127), rng.randint(118, 127)])  # DeepSeek-V4 compresses every 128
        return rng.choice([1, rng.randint(1, window + 1), rng.randint(1, window + 1), window + 1, window + 2, 9])

    def _decode(self) -> Step | None:
        rng = self._rng
        seqs = rng.sample(self._sequences, min(rng.choice([1, 1, 2, 2, 3, 4]), len(self._sequences)))
        equal = self._count() if rng.random() < 0.4 else None
        chunks = tuple(Chunk(seq, equal or self._count()) for seq in (sorted(seqs) if rng.random() < 0.7 else seqs))
        for chunk in chunks:
            if self._lengths[chunk.seq] + chunk.count >= (self.settings.length if self._long else self._longest):
                self._set(chunk.seq, 0)
                return steps.Drop(chunk.seq)
        for chunk in chunks:
            reach = min(self.settings.window, self._reach[chunk.seq] + chunk.count)
            self._set(chunk.seq, self._lengths[chunk.seq] + chunk.count, reach=reach)
            if not self._replay and chunk.count <= self.settings.window + 1:
                self._reach[chunk.seq] = chunk.count - 1
        return steps.Decode(chunks)

    def _abort(self) -> Step | None:
        step = self._decode()
        if not isinstance(step, steps.Decode):
            return step
        for chunk in step.chunks:
            self._set(chunk.seq, 0)
        return steps.Decode(step.chunks, self._rng.randrange(self._rng.choice([20, 100, 400])))

    def _depth(self, reach: int) -> int:
        rng, window = self._rng, self.settings.window
        inside = [reach, rng.randint(1, reach), rng.randint(1, reach)] * 2 if reach else []
        return rng.choice([*inside, reach + 1, rng.randint(1, window + 1), rng.randint(1, 40)])

    def _rewind(self) -> Step | None:
        seq = self._prefer(lambda seq: self._reach[seq])
        count = self._depth(reach := self._reach[seq])
        if count > self._lengths[seq]:
            return None
        if count <= reach or count == self._lengths[seq]:
            self._set(seq, self._lengths[seq] - count, reach=reach - count)
        return steps.Rewind(seq, count)

    def _fork(self) -> Step | None:
        source = self._used()
        destination = self._prefer(lambda seq: seq != source and not (self.settings.unified and self._lengths[seq]))
        if source == destination:
            return None
        if self.settings.unified and self._lengths[destination]:
            self._set(destination, 0)
            return steps.Drop(destination)
        for seq in (source, destination):
            self._set(seq, self._lengths[source], reach=self._reach[source])
        return steps.Fork(source, destination)

    def _ranged_fork(self) -> Step | None:
        step = self._fork()
        if not isinstance(step, steps.Fork):
            return step
        length = self._lengths[step.source]
        first = max(1, self._rng.choice([length - 1, length, length + 1, self._rng.randint(0, length)]))
        reach = self._reach[step.source] - max(0, length - first)
        self._set(step.destination, min(first, length) if reach >= 0 else 0, reach=reach)
        return steps.Fork(step.source, step.destination, first)

    def _keep(self) -> Step | None:
        kept = self._used()
        for seq in self._sequences:
            if seq != kept:
                self._set(seq, 0)
        return steps.Keep(kept)

    def _drop(self) -> Step | None:
        seq = ALL if self._rng.random() < 0.1 else self._used()
        self._set(seq, 0)
        return steps.Drop(seq)

    def _clear(self) -> Step | None:
        self._set(ALL, 0)
        if self._rng.random() < 0.6:
            return steps.Clear(data=self._rng.random() < 0.5)
        before, self._replay = self._replay, self._rng.choice(self._modes)
        return steps.Reopen(None if before == self._replay else self._replay)

    def _save(self) -> Step | None:
        rng = self._rng
        seq = ALL if rng.random() < 0.25 else self._used()
        file = rng.random() < 0.2
        flags = not file and seq != ALL
        save = steps.Save(seq, rng.choice("abc"), flags and rng.random() < 0.35, flags and rng.random() < 0.15, file)
        self._saves[save.name] = save, list(self._lengths), list(self._reach)
        return save

    def _restore(self) -> Step | None:
        if not self._saves:
            return None
        save, lengths, reach = self._rng.choice(list(self._saves.values()))
        seq = save.seq if save.seq == ALL or save.partial else self._rng.choice(self._sequences)
        if self._rng.random() < 0.15:
            self._set(seq, 0)
            return steps.Restore(seq, save.name, self._rng.choice([0, 1, 99, self._rng.randrange(100)]))
        for each in self._sequences if seq == ALL else [seq]:
            source = each if seq == ALL else save.seq
            self._set(each, lengths[source], reach=reach[source])
        return steps.Restore(seq, save.name)

    def _same(self) -> Step | None:
        seq = self._used()
        twins = [other for other in self._sequences if other != seq and self._lengths[other] == self._lengths[seq] > 0]
        return steps.Same(seq, self._rng.choice(twins)) if twins else None

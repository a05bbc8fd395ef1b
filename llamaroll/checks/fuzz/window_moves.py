"""The moves of a walk that aim at the boundaries of a wide replay window."""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace

from llamaroll.checks.fuzz.mixed_moves import MixedWalker
from llamaroll.checks.oracle.phase import STRIDE, Phase, boundary_batches, boundary_depths
from llamaroll.checks.scenario import steps
from llamaroll.checks.scenario.steps import ALL, Chunk, Step

_CARRIED = "carried"
"""The name of a save that is restored at once."""


class WindowWalker(MixedWalker):
    """Most of its moves take several steps. They put those in the queue, and update the guesses as they do so."""

    def __init__(
        self,
        rng: random.Random,
        long_range: bool,
        modes: Sequence[bool],
        *,
        mrope: bool,
        mixed: bool,
        replay: bool,
        window: int,
        other_windows: Sequence[int],
    ) -> None:
        """With `mixed`, the walk also goes beyond plain text. It carries states into contexts of `other_windows`."""
        super().__init__(rng, long_range, modes, mrope=mrope, mixed=mixed)
        self._replay, self._first_window = replay, window
        widest = max(window, 64)  # The reference decodes each branch of a text from its start, so texts stay short.
        self._windows = [window, *(other for other in other_windows if other <= widest)]
        self._longest = 2 * window + 100
        # A batch holds 2048 tokens, which is only three times the largest size in the widest window.
        self._sequences = self._sequences[: 3 if window > 128 else None]
        self.settings = replace(
            self.settings,
            window=window,
            replay=replay,
            sequences=len(self._sequences),
            length=max(self.settings.length, 256 * (1 + (2 * widest + 100) // 256)),
            batch=2048,
            ubatch=rng.choice([8, window + STRIDE, 2 * window + 8, 512, 512, 1024]),
        )
        self._phases = [Phase()] * len(self._sequences)
        self._saved_phases: dict[str, list[Phase]] = {}
        weights: dict[Callable[[], Step | None], float] = {
            self._at_anchor_step: 5,
            self._deep_rewind: 4,
            self._staggered: 2,
            self._few_singles: 1.5,
        }
        self._moves |= {move: weight for move, weight in weights.items() if rng.random() < 0.8}
        self._moves[self._rewind] = 8
        if rng.random() < 0.4:
            self._moves[self._wrap_the_ring] = 1

    def script(self, count: int) -> tuple[Step, ...]:
        """Draw `count` moves, each with all of its steps."""
        drawn: list[Step] = []
        for _ in range(count):
            drawn += [self.step(), *self._queue]
            self._queue.clear()
        return tuple(drawn)

    def _set(self, seq: int, length: int, *, reach: int = 0) -> None:
        for each in self._sequences if seq == ALL else [seq]:
            phase, growth = self._phases[each], length - self._lengths[each]
            if growth:
                self._phases[each] = phase.decoded(growth, self.settings.window) if growth > 0 else phase.cut(-growth)
            if not length:
                self._phases[each] = Phase()
        super()._set(seq, length, reach=min(reach, self.settings.window))

    def _count(self) -> int:
        rng = self._rng
        if rng.random() < 0.25:
            return rng.choice(list(boundary_batches(self.settings.window).values()))
        return super()._count() if rng.random() < 0.15 else rng.choice([1, 1, 2, rng.randint(1, STRIDE)])

    def _depth(self, reach: int) -> int:
        rng, depths = self._rng, boundary_depths(self.settings.window)
        if rng.random() < 0.25:
            return super()._depth(reach)
        return max(1, depths[rng.choice(["K-1", "K", "K+1"] if rng.random() < 0.25 else list(depths))])

    def _fork(self) -> Step | None:
        if isinstance(step := super()._fork(), steps.Fork):
            self._phases[step.destination] = self._phases[step.source]
        return step

    def _save(self) -> Step | None:
        if isinstance(step := super()._save(), steps.Save):
            self._saved_phases[step.name] = list(self._phases)
        return step

    def _restore(self) -> Step | None:
        if isinstance(step := super()._restore(), steps.Restore) and step.cut is None:
            phases, source = self._saved_phases[step.name], self._saves[step.name][0].seq
            for seq in self._sequences if step.seq == ALL else [step.seq]:
                self._phases[seq] = phases[seq if source == ALL else source]
        return step

    def _queue_decode(self, counts: dict[int, int]) -> None:
        self._queue.append(steps.Decode(tuple(Chunk(seq, count) for seq, count in counts.items())))
        for seq, count in counts.items():
            self._set(seq, self._lengths[seq] + count, reach=self._reach[seq] + count)

    def _queue_rewind(self, seq: int, depth: int) -> None:
        self._queue.append(steps.Rewind(seq, depth))
        if depth <= self._reach[seq]:
            self._set(seq, self._lengths[seq] - depth, reach=self._reach[seq] - depth)

    def _make_room(self, seq: int, count: int) -> None:
        if self._lengths[seq] + count >= self._longest:
            self._queue.append(steps.Drop(seq))
            self._set(seq, 0)

    def _queue_singles(self, seqs: Sequence[int], count: int) -> None:
        for seq in seqs:
            self._make_room(seq, count)
        for _ in range(count):
            self._queue_decode(dict.fromkeys(seqs, 1))

    def _approach_anchor_step(self, seq: int, *, short_by: int = 0) -> None:
        """Decode until the next token makes the anchor step, or `short_by` tokens fewer."""
        window = self.settings.window
        self._make_room(seq, self._phases[seq].before_step(window) + 2)
        needed = max(0, self._phases[seq].before_step(window) - short_by)
        singles = min(needed, self._rng.choice([0, 1, 2]))
        whole, rest = divmod(needed - singles, window)  # A batch longer than the window would make the anchor step.
        for count in filter(None, [*[window] * whole, rest, *[1] * singles]):
            self._queue_decode({seq: count})

    def _rewind_deeply(self, seq: int) -> None:
        rng, window = self._rng, self.settings.window
        if self._reach[seq] <= STRIDE or rng.random() < 0.2:
            count = max(1, window - self._reach[seq]) + rng.randrange(STRIDE + 4)
            self._make_room(seq, count)
            self._queue_decode({seq: count})
        most = max(1, min(self._reach[seq], self._lengths[seq] - 1))
        depth = min(
            most, rng.choice([STRIDE + 1, STRIDE + 2, most - 1 or 1, most, rng.randint(min(most, STRIDE), most)])
        )
        first = rng.randint(1, depth) if rng.random() < 0.25 else depth
        for part in filter(None, [first, depth - first]):
            self._queue_rewind(seq, part)

    def _at_anchor_step(self) -> Step | None:
        # The library may step a token earlier or later than the estimate says, so aim to both sides of it.
        seq, past = self._used(), self._rng.choice([-1, 0, 0, 0, 1, 1, 1, 2])
        self._approach_anchor_step(seq, short_by=max(0, -past))
        self._queue_singles([seq], max(0, past))
        return self._then_use(seq)

    def _deep_rewind(self) -> Step | None:
        self._rewind_deeply(seq := self._used())
        return self._then_use(seq)

    def _then_use(self, seq: int) -> Step:
        """Fork the sequence, carry it through a save, or leave it. Then rewind or decode what came of that."""
        rng, others = self._rng, [other for other in self._sequences if other != seq]
        length, reach, phase = self._lengths[seq], self._reach[seq], self._phases[seq]
        how, copy = rng.choice(["fork", "fork", "save", "save", "reopen", "leave", "leave"]), seq
        if how == "fork" and others:
            copy = rng.choice(others)
            self._queue += [steps.Drop(copy)] * self.settings.unified + [steps.Fork(seq, copy)]
        elif how == "save":
            partial = rng.random() < 0.25
            copy = seq if partial else rng.choice(self._sequences)
            self._queue.append(steps.Save(seq, _CARRIED, partial, device=rng.random() < 0.15))
            self._queue_singles([seq], rng.choice([0, 0, 2]))
            self._queue.append(steps.Restore(copy, _CARRIED))
        elif how == "reopen":
            self._carry(seq, rng.choice(self._windows))
            return self._queue.popleft()
        self._set(copy, length, reach=reach)
        self._phases[copy] = phase
        self._go_on(sorted({seq, copy}))
        return self._queue.popleft()

    def _go_on(self, seqs: Sequence[int]) -> None:
        rng = self._rng
        for seq in seqs:
            if rng.random() < 0.5 and (depth := self._depth(self._reach[seq])) < self._lengths[seq]:
                self._queue_rewind(seq, depth)
        chosen = rng.sample(seqs, rng.randint(1, len(seqs)))
        self._queue_decode({seq: rng.choice([1, 1, 2, 5]) for seq in chosen})

    def _carry(self, seq: int, window: int) -> None:
        """Take a sequence into a new context with this window. The walk comes back from a narrow one at once."""
        length, reach, phase = self._lengths[seq], self._reach[seq], self._phases[seq]
        which = ALL if self._rng.random() < 0.2 else seq
        changed = window != self.settings.window
        self._queue += [
            steps.Save(which, _CARRIED, file=self._rng.random() < 0.2),
            steps.Reopen(window=window if changed else None),
            steps.Restore(which, _CARRIED),
        ]
        self.settings = replace(self.settings, window=window)
        self._set(ALL, 0)
        self._set(seq, length, reach=min(reach, window))
        if reach <= window:
            self._phases[seq] = phase
        self._go_on([seq])
        if window <= STRIDE < self._first_window:
            self._queue_decode({seq: self._rng.randint(1, STRIDE + 2)})
            self._carry(seq, self._first_window)

    def _staggered(self) -> Step | None:
        """Decode several sequences together: one is deeply rewound, and the others' anchors step at different times."""
        rng = self._rng
        if len(self._sequences) < 2:
            return None
        rewound, *others = seqs = rng.sample(self._sequences, rng.randint(2, min(3, len(self._sequences))))
        for seq in others:
            self._approach_anchor_step(seq, short_by=rng.randrange(4))
        self._rewind_deeply(rewound)
        count = rng.choice([1, 1, 2, 4])
        for _ in range(rng.choice([1, 3])):
            self._queue_decode(dict.fromkeys(sorted(seqs), count))
        return self._queue.popleft()

    def _few_singles(self) -> Step | None:
        self._queue_singles([self._used()], self._rng.randint(2, STRIDE + 2))
        return self._queue.popleft()

    def _wrap_the_ring(self) -> Step | None:
        """Decode more single tokens in a row than the replay log has rows. A walk does this once at most."""
        del self._moves[self._wrap_the_ring]
        seqs = sorted({self._used() for _ in range(self._rng.choice([1, 1, 2]))})
        self._queue_singles(seqs, self.settings.window + STRIDE + self._rng.randint(1, STRIDE + 2))
        self._go_on(seqs)
        return self._queue.popleft()

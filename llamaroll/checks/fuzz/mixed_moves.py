"""The moves of a walk that go beyond plain text in one sequence."""

import random
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

from llamaroll.checks.fuzz.text_moves import TextWalker
from llamaroll.checks.scenario import steps
from llamaroll.checks.scenario.steps import Chunk, Step


class MixedWalker(TextWalker):
    def __init__(
        self, rng: random.Random, long_range: bool, modes: Sequence[bool], *, mrope: bool, mixed: bool
    ) -> None:
        """`mrope` is for models that have M-RoPE, where images and gaps can do the most harm.

        Without `mixed`, the walk keeps to plain text.
        """
        super().__init__(rng, long_range, modes)
        self._queue: deque[Step] = deque()
        """The rest of a move that takes several steps."""
        if not mixed:
            return
        precision = rng.random()
        self.settings = replace(self.settings, flash=precision < 0.25, quantized=precision < 0.1)
        weights: dict[Callable[[], Step | None], float] = {
            self._image: 6 if mrope else 2,
            self._vectors: 2,
            self._gap: 6 if mrope else 2,
            self._share: 4 if self.settings.unified else 1,
            self._embeddings: 1,
            self._adapter: 0.7,
            self._remove: 2,
            self._shift: 1.2,
            self._misuse: 1.5,
        }
        self._moves |= {move: weight for move, weight in weights.items() if rng.random() < 0.35}
        if mrope and rng.random() < 0.5:
            self._moves[self._image] = weights[self._image]

    def step(self) -> Step:
        return self._queue.popleft() if self._queue else super().step()

    def _varied(self, change: Callable[[Chunk], Chunk]) -> Step | None:
        """A decode, sometimes an aborted one, whose chunks are all changed or, less often, only its first."""
        step = self._abort() if self._rng.random() < 0.12 else self._decode()
        if not isinstance(step, steps.Decode):
            return step
        changed = len(step.chunks) if self._rng.random() < 0.8 else 1
        return replace(step, chunks=(*map(change, step.chunks[:changed]), *step.chunks[changed:]))

    def _image(self) -> Step | None:
        def as_image(chunk: Chunk) -> Chunk:
            width = self._rng.choice([width for width in range(1, chunk.count + 1) if chunk.count % width == 0])
            return replace(chunk, vectors=True, width=width)

        step = self._varied(as_image)
        if not isinstance(step, steps.Decode):
            return step
        image = step.chunks[0]
        if self._rng.random() < 0.25:  # its second half comes in a later batch, perhaps into cells that were just freed
            if (other := self._used()) != image.seq:
                self._set(other, 0)
                self._queue.append(steps.Drop(other))
            self._set(image.seq, self._lengths[image.seq] + image.count)
            self._queue.append(steps.Decode((replace(image, more=True),)))
        if self._rng.random() < 0.4:  # on an M-RoPE model, a rewind of 1 takes the whole image back
            self._queue.append(steps.Rewind(image.seq, self._rng.choice([1, 1, 2])))
        return step

    def _vectors(self) -> Step | None:
        return self._varied(lambda chunk: replace(chunk, vectors=True))

    def _gap(self) -> Step | None:
        size = self._rng.choice([1, 2, 3, 7, 20, 1100])
        return self._varied(
            lambda c: replace(c, gap=steps.Gap(size, self._rng.choice([0, self._rng.randrange(c.count)])))
        )

    def _embeddings(self) -> Step | None:
        step = self._decode()
        return replace(step, embeddings=True) if isinstance(step, steps.Decode) else step

    def _share(self) -> Step | None:
        """Make some sequences equal, in one of the ways that there are, and then give them the same tokens."""
        rng, source = self._rng, self._used()
        others = [seq for seq in self._sequences if seq != source]
        if not others or self._lengths[source] > self._longest - 40:
            return None
        others = rng.sample(others, min(len(others), rng.choice([1, 1, 2])))
        way = rng.choice(["empty", "fork", "restore", "restore", "as they are"])
        if way in ("fork", "restore") and self.settings.window and rng.random() < 0.5:
            # A fork inherits a pending rewind and a restored sequence does not, so equal sequences can differ in that.
            count = rng.randint(2, min(self.settings.window, 8) + 1)
            depth = rng.randrange(1, count)
            self._queue += [steps.Decode((Chunk(source, count),)), steps.Rewind(source, depth)]
            self._set(source, self._lengths[source] + count - depth)
        if way == "empty":
            self._queue += map(steps.Drop, [source, *others])
            self._set(source, 0)
        elif way == "fork":
            self._queue += [step for seq in others for step in (steps.Drop(seq), steps.Fork(source, seq))]
        elif way == "restore":
            self._queue += [steps.Save(source, "twin"), *(steps.Restore(seq, "twin") for seq in others)]
        count = min(self._count(), 20)
        for again in range(rng.choice([1, 1, 2]), 0, -1):
            first, *rest = group = rng.sample([source, *others], len(others) + 1)
            # A second batch of the same size reuses the first one's graph.
            count = count if rng.random() < 0.5 else min(self._count(), 20)
            chunks = [Chunk(first, count, others=tuple(rest), vectors=rng.random() < 0.1)]
            length = self._lengths[source] + chunks[0].count
            for seq in group:
                self._set(seq, length, reach=min(self.settings.window, chunks[0].count))
            # Other sequences may ride along, and the last batch may go on with tokens for one sharer alone.
            for seq in self._sequences:
                if (again == 1 or seq not in group) and self._lengths[seq] < self._longest - 20 and rng.random() < 0.2:
                    chunks.append(Chunk(seq, rng.choice([1, 2, chunks[0].count])))
                    self._set(seq, self._lengths[seq] + chunks[-1].count)
            abort_after = rng.randrange(100) if rng.random() < 0.2 else None
            embeddings = self._embeddings in self._moves and rng.random() < 0.4
            self._queue.append(steps.Decode(tuple(chunks), abort_after, embeddings))
        return self._queue.popleft()

    def _adapter(self) -> Step | None:
        return steps.Adapter(self._rng.choice([0, 50, 100]))

    def _remove(self) -> Step | None:
        rng, seq = self._rng, self._used()
        length = self._lengths[seq]
        start = max(0, rng.choice([0, length - 1, length - self._reach[seq], rng.randint(0, length)]))
        if rng.random() < 0.25:  # a restore leaves out the cells that a sliding window has passed
            self._queue += [steps.Save(seq, "twin"), steps.Restore(seq, "twin")]
        stop = max(start + 1, rng.choice([length, length + 3, rng.randint(0, length)]))
        self._queue.append(steps.Remove(seq, start, stop))
        return self._queue.popleft()

    def _shift(self) -> Step | None:
        rng, seq = self._rng, self._used()
        length = self._lengths[seq]
        start = rng.randint(0, length)
        if rng.random() < 0.4 and start:  # a context shift, as the tools do it
            count = rng.randint(1, start)
            self._queue.append(steps.Shift(seq, start, -count))
            return steps.Remove(seq, start - count, start)
        if rng.random() < 0.3:  # whatever the shift leaves, the next sequence in its place must be exact
            self._set(seq, 1)
            self._queue += [steps.Drop(seq), steps.Decode((Chunk(seq, 1),))]
        if rng.random() < 0.25:
            return steps.Divide(seq, start, rng.choice([2, 3]))
        return steps.Shift(seq, rng.choice([0, start]), rng.choice([-length - 1, -100, -3, -1, 1, 5]))

    def _misuse(self) -> Step | None:
        seq = self._rng.choice([self.settings.sequences, self.settings.sequences, 255, 256, 10**6, -2])
        return steps.Misuse(self._rng.choice(steps.MISUSES), seq)

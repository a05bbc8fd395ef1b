"""Scores many continuations of one prompt, and decodes what they share only once.

The continuations form a tree. A walker is a fork of the prompt that decodes one branch after another, and all walkers
share their batches. Where the tree parts, new walkers take the branches while the context has room. The other
branches wait: their walker comes back to them by a checkpoint, or gives one to a walker that starts later.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

from llamaroll.native.context import Logits
from llamaroll.runtime.generate import logprobs
from llamaroll.runtime.generate.logprobs import Logprob
from llamaroll.runtime.memory.engine import ROWS_AT_ONCE, Engine, require_room
from llamaroll.runtime.memory.guard import Guard
from llamaroll.runtime.memory.sequence_state import SequenceState, common_prefix
from llamaroll.runtime.memory.weights import Weights

_MOST_WALKERS = 31
_STATE_BYTES = 512 << 20
"""The recurrent states of the walkers may take this much."""
_SPARE_CELLS = 2048
"""The walkers after the first have this many attention cells between them."""


@dataclass(eq=False, slots=True)
class _Node:
    token: int
    depth: int
    children: dict[int, "_Node"] = field(default_factory=dict)
    logprob: Logprob | None = None

    @property
    def branches(self) -> list["_Node"]:
        """The children that have to be decoded. A continuation's last token does not."""
        return [child for child in self.children.values() if child.children]

    def read(self, row: Logits, top: int) -> None:
        for child, logprob in zip(self.children.values(), logprobs.of(row, self.children, top), strict=True):
            child.logprob = logprob

    def run(self, most: int) -> list["_Node"]:
        """Return this node and those after it, up to where the tree parts."""
        found = [self]
        while len(found) < most and len(branches := found[-1].branches) == 1:
            found += branches
        return found


@dataclass(eq=False)
class _Walker:
    sequence: SequenceState
    waiting: list[_Node]
    """Nodes whose parents are on the sequence's path, the deepest last."""


class Scorer:
    """It keeps a context of its own, so that the next prompt reuses what it shares with the last."""

    def __init__(self, weights: Weights) -> None:
        self._weights, self._guard = weights, Guard(weights.native.library)
        self._guard.waits = True

    @functools.cached_property
    def _place(self) -> tuple[Engine, SequenceState, int]:
        """The engine, the prompt's sequence, and how many walkers there is memory for."""
        engine = self._weights.engine(self._guard, length=None, window=0, sequences=None, spare=_SPARE_CELLS)
        return engine, engine.open(), max(1, min(_MOST_WALKERS, _STATE_BYTES // (engine.native.recurrent_bytes or 1)))

    def score(self, prompt: list[int], continuations: Sequence[list[int]], top: int) -> list[list[Logprob]]:
        longest = max(map(len, continuations), default=0)
        require_room(len(prompt) + longest, self._weights.trained_length)
        root, paths = _Node(prompt[-1], len(prompt)), []
        for tokens in continuations:
            path = [root]
            for token in tokens:
                path.append(path[-1].children.setdefault(token, _Node(token, path[-1].depth + 1)))
            paths.append(path[1:])
        if longest:
            with self._guard.exclusive(), self._place[0].exclusive():
                engine, sequence, most = self._place
                most = min(most, len(continuations), 1 + _SPARE_CELLS // longest)
                engine.reserve(len(prompt) + longest, sequences=1 + most * (longest > 1))
                kept = common_prefix(sequence.tokens, prompt)
                engine.replace({sequence: (kept, prompt[kept:])})
                root.read(engine.logits(sequence), top)
                engine.catch_up(sequence)
                _walk(engine, _Walker(sequence, root.branches[::-1]), most, top)
        return [[node.logprob for node in path if node.logprob] for path in paths]


def _walk(engine: Engine, root: _Walker, most: int, top: int) -> None:
    walkers: list[_Walker] = []
    try:
        while walkers or root.waiting:
            # A walker keeps one node for itself. The deepest are given away first, since they need no rewind.
            for giver in [*walkers, root]:
                while len(walkers) < most and len(giver.waiting) > (giver is not root):
                    walkers.append(_Walker(engine.fork(giver.sequence), [giver.waiting.pop()]))
            runs = {each: each.waiting.pop().run(ROWS_AT_ONCE // len(walkers)) for each in walkers}
            for walker, run in runs.items():
                if walker.waiting and walker.waiting[-1].depth == run[0].depth == walker.sequence.slot.length() + 1:
                    _checkpoint_once(engine, walker.sequence)
                walker.sequence.cut(run[0].depth - 1)
            rows = engine.extend({each.sequence: [node.token for node in run] for each, run in runs.items()})
            for walker, run in runs.items():
                for node, row in zip(run, rows[walker.sequence], strict=True):
                    node.read(row, top)
                walker.waiting += run[-1].branches[::-1]
            for walker in [each for each in walkers if not each.waiting]:
                _dismiss(engine, walkers, walker)
    finally:
        for walker in list(walkers):
            _dismiss(engine, walkers, walker)


def _checkpoint_once(engine: Engine, sequence: SequenceState) -> None:
    if not sequence.checkpoints.at(length := sequence.slot.length()):
        sequence.checkpoints.landmarks[f"branch {length}"] = length
        engine.checkpoint(sequence, None)


def _dismiss(engine: Engine, walkers: list[_Walker], walker: _Walker) -> None:
    walkers.remove(walker)
    engine.release(walker.sequence)
    walker.sequence.slot.truncate(0)

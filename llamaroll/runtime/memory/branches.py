"""Keeps the memory of the texts that a generation has left, so that a later try can go on from any of them."""

from llamaroll.runtime.memory.engine import Engine
from llamaroll.runtime.memory.sequence_state import SequenceState, StoredSequence, common_prefix, stored_bytes

_MOST = 64
_COPY_COST = 16
"""Saving a byte takes as long as this many bytes of weights do in a decode."""


class Branches:
    """A saved state has all of a sequence's attention cells, so the oldest go once they exceed `checkpoint_bytes`."""

    def __init__(self) -> None:
        self._stored: list[StoredSequence] = []

    def turn_to(self, engine: Engine, sequence: SequenceState, tokens: list[int]) -> None:
        """Save what `tokens` leave of the sequence, and give it the contents from which they are reached soonest."""
        if (model := engine.native.model).sliding_window:  # A saved state lacks the cells that going back needs.
            return
        sources: list[SequenceState | StoredSequence] = [sequence, *self._stored]
        best = max(sources, key=lambda each: engine.reusable(each, tokens[:-1]))
        known = max(common_prefix(sequence.tokens, each) for each in (tokens, *(each.tokens for each in self._stored)))
        worth = (len(sequence.tokens) - known) * model.size / _COPY_COST
        if engine.native.state_size(sequence.slot.id) <= min(worth, engine.budget):
            self._stored.append(engine.store(sequence))
        if isinstance(best, StoredSequence):
            engine.adopt(sequence, best)
            self._stored.sort(key=lambda each: each is best)
        while len(self._stored) > _MOST or stored_bytes(self._stored) > engine.budget:
            del self._stored[0]

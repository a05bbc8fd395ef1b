"""Remembers what a generation has tried, so that going back rules out a text and nothing else.

The tries form a tree of tokens. Each node knows which share of the probability below it is `left`, and a token is drawn
by its probability times that share:

    {"n": ── 3 (0.5) ── } ── rejected      left: 0
          ├─ 1 (0.2) ── 2} ── rejected     left: what follows 1, but for 2}
          └─ untried (0.3)

So each try follows the model's distribution over the texts that remain. A try walks along the known nodes without the
model, and decodes only from where it turns to an untried token. All shares are logarithms.
"""

from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import numpy as np

from llamaroll.native.context import Logits
from llamaroll.runtime.generate.logprobs import Logprob, log_sum
from llamaroll.runtime.generate.random_draw import Odds, RandomDraw

_PATIENCE = 256
"""A generation gives up after going back this often without getting further than it had been."""
_ROW_BYTES = 32 << 20
"""The latest logits are kept within this size. Turning off at an older node decodes that node's token again."""


@dataclass(eq=False, slots=True)
class _Node:
    chance: float = 0
    """The probability of its token, after the tokens before it."""
    untried: float = 0
    left: float = 0
    children: dict[int, "_Node"] = field(default_factory=dict)
    logprob: Logprob | None = None
    row: Logits | None = None


class Tries:
    """Indices count the generated tokens.

    Without weights, as for `ban`, only a token can be ruled out, with all that follows it.
    """

    def __init__(self) -> None:
        self._path = [_Node()]
        self._with_rows: deque[_Node] = deque()
        self._furthest = self._setbacks = 0

    @property
    def tried(self) -> Collection[int]:
        """The tokens that a new draw at the end of the text leaves out."""
        return self._path[-1].children

    @property
    def row(self) -> Logits | None:
        """The logits at the end of the text, if they have been kept."""
        return self._path[-1].row

    def step(self, token: int, logprob: Logprob | None, row: Logits, weights: Odds | None) -> None:
        """Go on with an untried token. `weights` are the probabilities of all tokens there, and are overwritten."""
        node = self._path[-1]
        node.children[token] = child = _Node(logprob=logprob)
        self._path.append(child)
        if weights is not None:
            child.chance, weights[list(node.children)] = float(weights[token]), -np.inf
            node.untried = log_sum(weights)
            if node.row is None:
                node.row = row.copy()
                self._with_rows.append(node)
            if len(self._with_rows) * row.nbytes > _ROW_BYTES:
                self._with_rows.popleft().row = None

    def rule_out_the_rest(self) -> None:
        """Rule out the untried tokens at the end of the text. After a new token, that is the text itself."""
        self._path[-1].untried = -np.inf

    def rule_out(self, index: int, tokens: Collection[int], weights: Odds | None = None) -> None:
        """Go back to an index, and rule out tokens there. `weights` are those that `step` has left for that index."""
        del self._path[index + 1 :]
        self._path[index].children |= dict.fromkeys(tokens, _Node(left=-np.inf))
        if weights is not None:
            weights[list(tokens)] = -np.inf
            self._path[index].untried = log_sum(weights)

    def forget(self, start: int, index: int) -> None:
        """Go back to an index, and count what branches off from `start` on as untried, unless it is ruled out."""
        del self._path[index + 1 :]
        for node, kept in zip(self._path[start:], [*self._path[start + 1 :], None], strict=True):
            for token, child in list(node.children.items()):
                if child is not kept and child.left > -np.inf:
                    node.untried = float(np.logaddexp(node.untried, node.children.pop(token).chance))

    def go_back(self, index: int, floor: int, reached: int) -> tuple[int, bool]:
        """Go back to an index, or as far as `floor` if nothing is left there. Return where, and whether to try again.

        `reached` is the length of the text that has failed.
        """
        for node in reversed(self._path[floor:]):
            node.left = log_sum(self._shares(node)) if node.children else node.untried
        while index > floor and self._path[index].left == -np.inf:
            index -= 1
        del self._path[index + 1 :]
        self._setbacks = 1 if reached > self._furthest else self._setbacks + 1
        self._furthest = max(self._furthest, reached)
        return index, self._path[index].left > -np.inf and self._setbacks < _PATIENCE

    def walk(self, draw: RandomDraw) -> Iterator[tuple[int, Logprob | None]]:
        """Yield the tokens that the next try shares with earlier ones."""
        while (shares := self._shares(node := self._path[-1]))[1:].max(initial=-np.inf) > -np.inf:
            if not (chosen := draw.among(shares)):
                return
            token = list(node.children)[chosen - 1]
            self._path.append(node.children[token])
            yield token, self._path[-1].logprob

    @staticmethod
    def _shares(node: _Node) -> Odds:
        return np.array([node.untried, *(child.chance + child.left for child in node.children.values())])

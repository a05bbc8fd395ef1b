"""A generation as its caller sees it."""

from collections.abc import Iterator

from llamaroll.runtime import rounds
from llamaroll.runtime.logprobs import Logprob
from llamaroll.runtime.run import Finish, Run


class Generation(Iterator[str]):
    """An iterator over pieces of text. Each piece is generated when it is asked for."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.text = ""
        """The text of all the pieces so far."""
        self.statistics = run.statistics
        self.finish: Finish | None = None
        """Why the text ended: the model's end token, a stop string, `max_tokens`, or a full context."""

    @property
    def tokens(self) -> list[int]:
        return self._run.tokens[self._run.start :]

    @property
    def logprobs(self) -> list[Logprob]:
        """One for each of `tokens`, if the option `logprobs` was given."""
        return list(self._run.logprobs)

    def read(self) -> str:
        """Run to the end, and return the whole text."""
        for _ in self:
            pass
        return self.text

    def __next__(self) -> str:
        while not self.finish:
            if not self._run.finish:
                rounds.advance(self._run)
            if piece := self._collect():
                return piece
        raise StopIteration

    def _collect(self) -> str:
        """Return the text that the last round made ready to be shown."""
        piece = self._run.text.show(final=bool(self._run.finish))
        self.text, self.finish = self.text + piece, self._run.finish
        return piece

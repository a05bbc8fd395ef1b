"""A generation as its caller sees it."""

from collections.abc import AsyncIterator, Iterator

from llamaroll.runtime import rounds, scheduling
from llamaroll.runtime.logprobs import Logprob
from llamaroll.runtime.run import Finish, Run


class Generation(Iterator[str], AsyncIterator[str]):
    """An iterator over pieces of text. Each piece is generated when `for` or `async for` asks for it."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.text = ""
        """The text of all the pieces so far."""
        self.statistics = run.statistics
        self.finish: Finish | None = None
        """Why the text ended, or None while it goes on. docs/python.md explains the values."""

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
            if not self._run.finish and (failures := rounds.advance([self._run])):
                raise failures.pop(self._run)
            if piece := self._collect():
                return piece
        raise StopIteration

    async def aread(self) -> str:
        """Do `read` without blocking the event loop."""
        async for _ in self:
            pass
        return self.text

    async def __anext__(self) -> str:
        while not self.finish:
            if not self._run.finish:
                await scheduling.advance(self._run)
            if not self.finish and (piece := self._collect()):  # another task may have cancelled it meanwhile
                return piece
        raise StopAsyncIteration

    def cancel(self) -> None:
        """End the text where it is."""
        if not self.finish:
            self._run.cancelled, self.finish = True, "cancelled"

    def _collect(self) -> str:
        """Return the text that the last round made ready to be shown."""
        piece = self._run.text.show(final=bool(self._run.finish))
        self.text, self.finish = self.text + piece, self._run.finish
        return piece

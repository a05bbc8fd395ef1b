"""A generation as its caller sees it."""

from collections.abc import AsyncIterator, Iterator

from llamaroll.runtime.generate import async_loop, loop
from llamaroll.runtime.generate.job import Finish, Job
from llamaroll.runtime.generate.logprobs import Logprob


class Generation(Iterator[str], AsyncIterator[str]):
    """An iterator over pieces of text. Each piece is generated when `for` or `async for` asks for it."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.text = ""
        """The text of all the pieces so far."""
        self.statistics = job.statistics
        self.finish: Finish | None = None
        """Why the text ended, or None while it goes on. docs/python.md explains the values."""

    @property
    def tokens(self) -> list[int]:
        return self._job.tokens[self._job.start :]

    @property
    def logprobs(self) -> list[Logprob]:
        """One for each of `tokens`, if the option `logprobs` was given."""
        return list(self._job.logprobs)

    def read(self) -> str:
        """Run to the end, and return the whole text."""
        for _ in self:
            pass
        return self.text

    def __next__(self) -> str:
        while not self.finish:
            if not self._job.finish and (failures := loop.do_round([self._job])):
                raise failures.pop(self._job)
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
            if not self._job.finish:
                await async_loop.advance(self._job)
            if not self.finish and (piece := self._collect()):  # another task may have cancelled it meanwhile
                return piece
        raise StopAsyncIteration

    def cancel(self) -> None:
        """End the text where it is."""
        if not self.finish:
            self._job.cancelled, self.finish = True, "cancelled"

    def _collect(self) -> str:
        """Return the text that the last round made ready to be shown."""
        piece = self._job.text.show(final=bool(self._job.finish))
        self.text, self.finish = self.text + piece, self._job.finish
        return piece

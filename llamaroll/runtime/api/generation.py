"""A generation as its caller sees it."""

import io
import threading
from collections.abc import AsyncIterator, Iterator
from typing import Any

from llamaroll._errors import ArgumentError, ConcurrentUseError
from llamaroll.runtime.generate import async_loop, loop
from llamaroll.runtime.generate.job import Job
from llamaroll.runtime.generate.logprobs import Logprob
from llamaroll.runtime.generate.schema import SchemaError
from llamaroll.runtime.generate.writing import Finish
from llamaroll.runtime.wrapper import Wrapper


class Reader:
    """Collects the text of a job as it becomes ready to be shown."""

    def __init__(self, job: Job) -> None:
        self.job, self._text = job, io.StringIO(newline="")
        self.finish: Finish | None = None

    @property
    def text(self) -> str:
        return self._text.getvalue()

    def collect(self) -> str:
        """Return the text that the last round made ready."""
        piece = self.job.text.show(final=bool(self.job.finish))
        self._text.write(piece)
        self.finish = self.job.finish
        return piece


class Generation(Wrapper[Reader], Iterator[str], AsyncIterator[str]):
    """An iterator over pieces of text. Each piece is generated when `for` or `async for` asks for it."""

    def __init__(self, reader: Reader) -> None:
        self._inner, self._job = reader, reader.job
        self.statistics, self._reading = reader.job.statistics, threading.RLock()

    @property
    def text(self) -> str:
        """The text of all the pieces so far."""
        return self._inner.text

    @property
    def finish(self) -> Finish | None:
        """Why the text ended, or None while it goes on. docs/python.md explains the values."""
        return self._inner.finish

    @property
    def tokens(self) -> list[int]:
        """After a text prompt, the first token may also spell the prompt's last characters."""
        return self._job.new_tokens

    @property
    def logprobs(self) -> list[Logprob]:
        """One for each of `tokens`, if the option `logprobs` was given."""
        return self._job.logprobs

    def read(self) -> str:
        """Run to the end, and return the whole text."""
        for _ in self:
            pass
        return self.text

    def read_value(self) -> Any:
        """Run to the end, and return the text as its schema's value. For a Pydantic class, that is an instance."""
        if not (schema := self._job.options.schema):
            raise ArgumentError("only a generation with a schema has a value. Pass `schema`, or use `read()`.")
        text = self.read()
        if not self._job.ended(self.finish):
            step = {"max_tokens": "Raise `max_tokens`", "full": "Shorten the prompt"}.get(str(self.finish), "Ask again")
            raise SchemaError(f"the text has no value, since it was cut short (its finish is {self.finish!r}). {step}.")
        return schema.value(text)

    def __next__(self) -> str:
        if not self._reading.acquire(blocking=False):
            raise ConcurrentUseError("another thread is reading this generation. Read it in one thread at a time.")
        try:
            async_loop.wait_for_worker(self._job)
            while not self.finish:
                if not self._job.finish:
                    loop.advance(self._job)
                if not self.finish and (piece := self._inner.collect()):  # it may have been cancelled meanwhile
                    return piece
        finally:
            self._reading.release()
        raise StopIteration

    async def aread(self) -> str:
        """Do `read` without blocking the event loop."""
        async for _ in self:
            pass
        return self.text

    async def __anext__(self) -> str:
        while not self.finish:
            await async_loop.advance(self._job)
            if not self.finish and (piece := self._inner.collect()):  # another task may have cancelled it meanwhile
                return piece
        raise StopAsyncIteration

    def cancel(self) -> None:
        """End the text where it is."""
        if not self.finish:
            self._job.cancelled, self._inner.finish = True, "cancelled"

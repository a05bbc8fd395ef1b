"""Many generations in shared batches."""

from collections import deque
from collections.abc import Iterable, Iterator

from llamaroll._errors import ArgumentError
from llamaroll.runtime.api.generation import Generation
from llamaroll.runtime.generate import async_loop, loop
from llamaroll.runtime.wrapper import unwrap


class Batch(Iterable[tuple[Generation, str]]):
    """Generations of one context that decode together. It yields each piece of text with its generation."""

    def __init__(self, generations: Iterable[Generation] = ()) -> None:
        self._open: list[Generation] = []
        self._unread: deque[Generation] = deque()
        """The generations that have had a round since their text was last collected."""
        self._errors: deque[Exception] = deque()
        """The errors of the last round that have not been raised yet."""
        for generation in generations:
            self.add(generation)

    def add(self, generation: Generation) -> None:
        """Let a generation join, which it may do at any time. It leaves when it finishes, is cancelled or fails."""
        if not isinstance(generation, Generation) or (access := unwrap(generation).job.access).owner is None:
            raise ArgumentError("a batch takes the generations of sequences, and the replies of conversations.")
        others = [unwrap(each).job.access for each in self._open if not each.finish]
        if any(each.guard is not access.guard for each in others):
            raise ArgumentError("the generations of a batch must be in one context. Open it with more `sequences`.")
        if any(each.owner is access.owner for each in others):
            raise ArgumentError("the batch already has a generation of this sequence. Fork the sequence for another.")
        async_loop.wait_for_worker(unwrap(generation).job)
        self._open.append(generation)

    def read(self) -> None:
        """Run every generation to its end."""
        for _ in self:
            pass

    def __iter__(self) -> Iterator[tuple[Generation, str]]:
        """A generation's last piece comes with its `finish` set, and may be empty. A cancelled one just ends."""
        while True:
            if self._errors:
                raise self._errors.popleft()
            while self._unread:
                generation = self._unread.popleft()
                if not generation.finish and ((piece := unwrap(generation).collect()) or generation.finish):
                    yield generation, piece
            self._open = [each for each in self._open if not each.finish]
            if not self._open:
                return
            failures = loop.do_round([unwrap(each).job for each in self._open])
            self._open = [each for each in self._open if unwrap(each).job not in failures]
            self._unread += self._open
            self._errors += [failures.pop(job) for job in list(failures)]

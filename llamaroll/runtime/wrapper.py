"""Lets the documented classes work together without showing their callers any more names.

Each of them wraps an internal object, and the rest of the package gets at that object through `unwrap` alone.
"""

from typing import Generic, Self, TypeVar

_Inner = TypeVar("_Inner")


class Wrapper(Generic[_Inner]):
    _inner: _Inner


def unwrap(wrapper: Wrapper[_Inner]) -> _Inner:
    return wrapper._inner  # noqa: SLF001


class Closing:
    """A base class for objects that a `with` block closes."""

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

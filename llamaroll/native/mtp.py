"""A context whose model's own MTP head follows every decode, and can draft the next tokens."""

from collections.abc import Sequence
from typing import Any

from llamaroll.native import common
from llamaroll.native.batch import Row
from llamaroll.native.context import Context, Logits, Settings
from llamaroll.native.model import Model


class ContextWithHead(Context):
    """What the head remembers affects only its drafts, and never the context's logits."""

    def __init__(self, model: Model, settings: Settings, depth: int) -> None:
        self._common, self._depth, self._head = common.load(model.library), depth, None
        super().__init__(model, settings)
        try:
            self._head = self._common.checked(self._common.c.llamaroll_head_init(self.pointer, depth))
        except BaseException:
            self.close()
            raise

    def _free(self, pointer: Any) -> None:
        if self._head:
            self._common.c.llamaroll_head_free(self._head)
        super()._free(pointer)

    def _call(self, name: str, *arguments: object) -> None:
        if self.pointer:
            self._common.checked(getattr(self._common.c, f"llamaroll_head_{name}")(self._head, *arguments))

    def _process(self, rows: Sequence[Row]) -> Logits:
        logits = super()._process(rows)
        self._call("follow", [n for (seq,), (position,), token, _ in rows for n in (seq, position, token)], len(rows))
        return logits

    def fork(self, *, source: int, destination: int, length: int | None = None) -> None:
        super().fork(source=source, destination=destination, length=length)
        self.restore_head(destination, self.save_head(source))

    def draft(self, seq: int, position: int, token: int) -> list[int]:
        """Return the tokens that may follow `token`, which comes at `position` and has not been decoded yet."""
        tokens, count = self._common.ffi.new("int32_t[]", self._depth), self._common.ffi.new("int32_t *")
        self._call("draft", seq, position, token, tokens, count)
        return list(tokens[0 : count[0]])

    def accept(self, seq: int, count: int) -> None:
        """Tell the head how many tokens of its draft were accepted, right after the decode that verified them."""
        self._call("accept", seq, count)

    def save_head(self, seq: int) -> bytes:
        data, size = self._common.ffi.new("char **"), self._common.ffi.new("size_t *")
        self._call("save", seq, data, size)
        return bytes(self._common.ffi.unpack(data[0], size[0]))

    def restore_head(self, seq: int, state: bytes) -> None:
        """If the state is empty or cannot be read, the head starts with no memory of the sequence."""
        self._call("restore", seq, state, len(state))

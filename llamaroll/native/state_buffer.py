"""A checkpoint that stays in C memory, so that saving and restoring it cost only what llama.cpp does."""

from llamaroll.native.context import Context


class StateBuffer:
    """Holds the recurrent part of one sequence's state. The memory is reused, and grows only if the state does."""

    def __init__(self, context: Context, seq: int) -> None:
        self._context, self._library = context, context.model.library
        self._which = seq, self._library.c.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
        self._data = self._library.ffi.new("uint8_t[]", 0)
        self.size = 0

    def save(self) -> None:
        c, context = self._library.c, self._context.pointer
        if (needed := c.llama_state_seq_get_size_ext(context, *self._which)) > len(self._data):
            self._data = self._library.ffi.new("uint8_t[]", needed)
        self.size = c.llama_state_seq_get_data_ext(context, self._data, needed, *self._which)
        if not self.size:
            raise self._library.failure("the save failed")

    def restore(self) -> None:
        if not self._library.c.llama_state_seq_set_data_ext(self._context.pointer, self._data, self.size, *self._which):
            raise self._library.failure("the restore failed")

"""The library's choice of how many tokens to draft, which llama-server uses too. See llama-pace.h."""

from llamaroll.native.model import Model


class Pace:
    """Stock and base 0.3.35 have no such choice. There every draft is as long as it may be."""

    def __init__(self, model: Model, *, drafting: float, window: int) -> None:
        """`drafting` is the cost of making one token. A draft that is longer than `window` needs a checkpoint."""
        self._c, self.record = model.library.c, None
        if model.library.has("llama_pace_init"):
            self.record = model.library.ffi.new(
                "struct llama_pace *", self._c.llama_pace_init(model.pointer, window, drafting)
            )

    def depth(self, most: int) -> int:
        return int(self._c.llama_pace_get_depth(self.record, most, 1)) if self.record else most

    def judged(self, accepted: int, offered: int) -> None:
        if self.record:
            self._c.llama_pace_update(self.record, accepted, accepted < offered)

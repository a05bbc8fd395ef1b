"""The recurrent cache's tensors, reached through the graph callback so that a stock library serves too."""

import re
from collections.abc import Callable
from typing import Any

from llamaroll.native.library import Library

# The last three are what some graphs rename the cache to.
MEMORY = re.compile(
    r"(cache_(r|s|ple_r|log)_l|dsv4_\w+_state_(kv|score)_l|conv_states_all-|mamba_conv1d_state-|mamba_ssm_states-)\d+"
)


class StateTensors:
    """The state tensors of one context, while it is open. Its parameters must have gone through `attach`."""

    def __init__(self, library: Library) -> None:
        self._library, self._c, self._ffi = library, library.c, library.ffi
        self._tensors: dict[str, Any] = {}
        self._slot = self._ffi.new("ggml_backend_sched_eval_callback[2]")

    def attach(self, params: Any) -> None:
        params.cb_eval, params.cb_eval_user_data = self._library.gates.llamaroll_eval_gate, self._slot

    def find(self, decode: Callable[[], object]) -> None:
        """Take the tensors from the graphs that `decode` runs. A graph writes to a cache through a view of it."""
        self.watch(decode, lambda node: self._note(node.view_src), only_views=True)

    def count_copies(self, decode: Callable[[], object]) -> int:
        """Count the nodes that copy to or from a state tensor, in the graphs that `decode` runs."""
        copying = {getattr(self._c, f"GGML_OP_{op}") for op in ("CPY", "GET_ROWS", "SET_ROWS", "CONT", "DUP")}
        copies = []

        def visit(node: Any) -> None:
            if node.op in copying and not self._c.ggml_is_empty(node):
                copies.append(any(self._note(source.view_src or source) for source in node.src if source))

        self.watch(decode, visit)
        return sum(copies)

    def watch(self, decode: Callable[[], object], visit: Callable[[Any], object], *, only_views: bool = False) -> None:
        """Call `visit` with each node of the graphs that `decode` runs, before the node is computed.

        With `only_views`, it gets only the nodes that view a stored tensor, and the others never reach Python.
        """

        def on_node(node: Any, ask: bool, _: Any) -> bool:
            if ask:
                visit(node)
            return not ask

        callback = self._ffi.callback("ggml_backend_sched_eval_callback", on_node)
        self._slot[0], self._slot[1] = self._ffi.NULL if only_views else callback, callback
        try:
            decode()
        finally:
            self._slot[0] = self._slot[1] = self._ffi.NULL

    def _note(self, tensor: Any) -> bool:
        name = self._ffi.string(tensor.name).decode()
        if found := MEMORY.fullmatch(name):
            self._tensors[name] = tensor
        return bool(found)

    @property
    def names(self) -> list[str]:
        return sorted(name for name, tensor in self._tensors.items() if self._c.ggml_nbytes(tensor))

    def read(self, name: str) -> bytes:
        data = bytearray(self._c.ggml_nbytes(self._tensors[name]))
        self._c.ggml_backend_tensor_get(self._tensors[name], self._ffi.from_buffer(data), 0, len(data))
        return bytes(data)

    def write(self, name: str, data: bytes) -> None:
        self._c.ggml_backend_tensor_set(self._tensors[name], self._ffi.from_buffer(data), 0, len(data))

    def fill(self, byte: int) -> None:
        """Set every byte of every plane."""
        for name in self.names:
            self.write(name, bytes([byte]) * self._c.ggml_nbytes(self._tensors[name]))

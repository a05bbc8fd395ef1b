"""The recurrent cache's tensors, reached through the graph callback so that a stock library serves too."""

import re
from typing import Any

from llamaroll.native.library import Library

# The last three are what some graphs rename the cache to.
_STATE = re.compile(
    r"(cache_(r|s|ple_r|log)_l|dsv4_\w+_state_(kv|score)_l|conv_states_all-|mamba_conv1d_state-|mamba_ssm_states-)\d+"
)


class StateTensors:
    """Finds the tensors in the graphs that run while `watching` is on. Valid as long as their context."""

    def __init__(self, library: Library) -> None:
        self._c, self._ffi = library.c, library.ffi
        self._tensors: dict[str, Any] = {}
        self.watching = False
        self.copies = 0
        """Of the nodes watched, those that copy something to or from a state tensor."""
        self._copying = {getattr(self._c, f"GGML_OP_{op}") for op in ("CPY", "GET_ROWS", "SET_ROWS", "CONT", "DUP")}
        self.callback = self._ffi.callback("ggml_backend_sched_eval_callback", self._on_node)

    def _on_node(self, node: Any, ask: bool, _: Any) -> bool:
        if self.watching and ask:
            found = [self._note(source) for source in node.src if source]
            self.copies += any(found) and node.op in self._copying and not self._c.ggml_is_empty(node)
        return not ask

    def _note(self, tensor: Any) -> bool:
        tensor = tensor.view_src or tensor
        name = self._ffi.string(tensor.name).decode()
        if found := _STATE.fullmatch(name):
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

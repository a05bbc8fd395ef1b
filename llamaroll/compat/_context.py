"""Gives llama-cpp-python's context a rollback window, and reaches its memory."""

import contextvars
import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import llama_cpp.llama_cpp

c: Any = llama_cpp.llama_cpp

_SNAPSHOTS, _REPLAY = 1, 2
"""The values of llama_rs_mode."""
_rollback = contextvars.ContextVar[tuple[int, int | None] | None]("rollback", default=None)
_plain_init = c.llama_init_from_model


def _replay_is_free(model: object, params: Any) -> bool:
    if not (cost := getattr(c._lib, "llama_model_get_replay_cost", None)):
        return False
    cost.argtypes = ctypes.c_void_p, ctypes.c_bool
    return not cost(model, params.offload_kqv)


def _init(model: object, params: Any) -> Any:
    """Make a context with what `_rollback` holds. llama-cpp-python's constructor has no way to pass that."""
    if not (windows := _rollback.get()):
        return _plain_init(model, params)
    use_replay = windows[1] is None or _replay_is_free(model, params)
    params.n_rs_seq = windows[0 if use_replay else 1]
    if not hasattr(c._lib, "llama_init_from_model_rs"):
        return _plain_init(model, params)
    function = c._lib.llama_init_from_model_rs
    function.argtypes, function.restype = [*_plain_init.argtypes, ctypes.c_int], _plain_init.restype
    return function(model, params, _REPLAY if use_replay else _SNAPSHOTS)


c.llama_init_from_model = _init


@contextmanager
def rollback(window: int, snapshots: int | None) -> Iterator[None]:
    """Give the contexts that are made in this block replay mode with this window.

    If `snapshots` is a number, they get that many snapshots instead wherever replay is not free.
    """
    token = _rollback.set((window, snapshots))
    try:
        yield
    finally:
        _rollback.reset(token)


def replays(context: Any) -> bool:
    return hasattr(c._lib, "llama_get_rs_mode") and c._lib.llama_get_rs_mode(ctypes.c_void_p(context.ctx)) >= _REPLAY


class Memory:
    """The memory of sequence 0, which is the only sequence that `Llama` generates in."""

    def __init__(self, context: Any) -> None:
        self._context = context

    def length(self) -> int:
        return int(c.llama_memory_seq_pos_max(self._context.memory, 0)) + 1

    def truncate(self, length: int) -> bool:
        return bool(c.llama_memory_seq_rm(self._context.memory, 0, length, -1))

    def save(self) -> bytes:
        which = 0, c.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
        data = (ctypes.c_uint8 * c.llama_state_seq_get_size_ext(self._context.ctx, *which))()
        c.llama_state_seq_get_data_ext(self._context.ctx, data, len(data), *which)
        return bytes(data)

    def restore(self, state: bytes) -> bool:
        data = (ctypes.c_uint8 * len(state)).from_buffer_copy(state)
        flags = c.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
        return bool(c.llama_state_seq_set_data_ext(self._context.ctx, data, len(data), 0, flags))

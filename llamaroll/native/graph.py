"""Counts the work that a graph does for the recurrent memory.

A launch is a node that computes something, so not a view and not an empty node. The launches of the recurrent memory
are those that lie between a layer's products with its weights, and are connected to one of the memory's tensors. A move
is one read or one write of a whole state.

The counts are for one sequence. A state is recognised by its origin and its size, so the outputs of a batch must be
smaller than a state.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from llamaroll.native.context import Context
from llamaroll.native.library import Library
from llamaroll.native.tensors import MEMORY

_VIEWS = {"NONE", "VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE"}
_COPIES = {"CPY", "CONT", "DUP", "GET_ROWS", "SET_ROWS", "CONCAT", "FILL", "PAD", "SET"}
_STATES = re.compile(r"(cache_s_l|mamba_ssm_states-)\d+")
"""Matches the tensors of the memory that hold states. The others hold convolution histories and replay logs."""
_SPLIT = re.compile(r"## SPLIT #(\d+)")


@dataclass(frozen=True)
class Work:
    layers: int
    """The number of layers that have recurrent memory."""
    launches: int
    memory_launches: int
    moves: int
    state_bytes: int
    """The size of one layer's state, or 0 if the model has only convolution histories."""


@dataclass(frozen=True)
class _Tensor:
    owner: int
    """The address of the tensor that owns the data, which is this one unless it is a view."""
    name: str
    """The owner's name, if the owner is a stored tensor and not a result."""
    row: int
    """The length of the owner's rows."""
    size: int


@dataclass(frozen=True)
class _Launch:
    op: str
    result: _Tensor
    sources: tuple[_Tensor, ...]

    @property
    def tensors(self) -> tuple[_Tensor, ...]:
        return (self.result, *self.sources)


def count(context: Context, decode: Callable[[], object]) -> Work:
    """Counts the work in the graph that `decode` runs. The context must have been made with `watch`."""
    launches = _launches(context, decode)
    memory = {tensor for launch in launches for tensor in launch.tensors if MEMORY.fullmatch(tensor.name)}
    layers = {re.findall(r"\d+", tensor.name)[-1] for tensor in memory}
    states = {tensor.owner: tensor.row for tensor in memory if _STATES.fullmatch(tensor.name)}
    state_bytes = 4 * max(states.values(), default=0)
    moves = sum(_moves(launch, states) for launch in launches)
    return Work(len(layers), len(launches), _connected(memory, launches), moves, state_bytes)


def _launches(context: Context, decode: Callable[[], object]) -> list[_Launch]:
    c, ffi = context.model.library.c, context.model.library.ffi
    found = []

    def describe(tensor: Any) -> _Tensor:
        owner = tensor.view_src or tensor
        name = ffi.string(owner.name).decode(errors="replace") if owner.op == c.GGML_OP_NONE else ""
        return _Tensor(int(ffi.cast("uintptr_t", owner)), name, owner.ne[0], c.ggml_nelements(tensor))

    def visit(node: Any) -> None:
        op = ffi.string(c.ggml_op_name(node.op)).decode()
        if op not in _VIEWS and not c.ggml_is_empty(node):
            found.append(_Launch(op, describe(node), tuple(describe(source) for source in node.src if source)))

    context.tensors.watch(decode, visit)
    return found


def _moves(launch: _Launch, states: dict[int, int]) -> int:
    """Returns how many states a launch reads and writes.

    `states` gives the size of a state for each tensor that holds any. The launch's result joins them if it does.
    """
    read = [source for source in launch.sources if source.size >= states.get(source.owner, source.size + 1)]
    if launch.op in _COPIES:
        if not (state := states.get(launch.result.owner) or next((states[each.owner] for each in read), 0)):
            return 0
        # The result of SET_ROWS is the whole tensor that it writes into.
        copied = (launch.sources[0] if launch.op == "SET_ROWS" else launch.result).size // state
        if copied:
            states[launch.result.owner] = state
        return 2 * copied
    if not read:
        return 0
    if launch.op == "CUSTOM":  # The replay op writes the state where it read it. Its result holds none.
        return 2
    state = states[read[0].owner]
    if written := launch.result.size // state:
        states[launch.result.owner] = state
    return len(read) + written


def _connected(memory: set[_Tensor], launches: list[_Launch]) -> int:
    """Counts the launches that can be reached from the memory without passing a product with weights."""
    users = defaultdict(list)
    for launch in launches:
        if not (launch.op.startswith("MUL_MAT") and launch.sources[0].name.endswith(".weight")):
            for tensor in launch.tensors:
                users[tensor.owner].append(launch)
    found, owners = set(), [tensor.owner for tensor in memory]
    while owners:
        for launch in users.pop(owners.pop(), []):
            found.add(id(launch))
            owners += [tensor.owner for tensor in launch.tensors if not tensor.name]
    return len(found)


@contextmanager
def reporting_splits(library: Library) -> Iterator[Callable[[], int]]:
    """Yields a function that returns the number of splits in the latest graph of a context that is made in the block.

    A split is a run of nodes on one device. The public API has no count of them, but ggml's scheduler can list them.
    """
    latest = 0

    def on_message(text: str) -> None:
        nonlocal latest
        if found := _SPLIT.search(text):
            latest = int(found[1]) + 1

    before = os.environ.get("GGML_SCHED_DEBUG", "0")
    os.environ["GGML_SCHED_DEBUG"] = "1"
    try:
        with library.overhearing(on_message):
            yield lambda: latest
    finally:
        os.environ["GGML_SCHED_DEBUG"] = before

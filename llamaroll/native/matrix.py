"""Multiplies a quantized matrix by columns on ggml's CPU backend, without a model."""

from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamaroll.native.library import Library, NativeError

_GRAPH_NODES = 8


def quantized(library: Library, kind: str, weights: NDArray[np.float32]) -> NDArray[np.uint8]:
    """Returns the bytes of each row in one of ggml's types, such as Q4_K."""
    c, ffi = library.c, library.ffi
    code, (rows, width) = getattr(c, f"GGML_TYPE_{kind}"), weights.shape
    data = np.empty((rows, c.ggml_row_size(code, width)), np.uint8)
    c.ggml_quantize_chunk(code, ffi.from_buffer("float[]", weights), ffi.from_buffer(data), 0, rows, width, ffi.NULL)
    return data


def multiply(
    library: Library,
    kind: str,
    rows: NDArray[np.uint8],
    columns: NDArray[np.float32],
    *,
    repacked: bool = False,
    threads: int = 1,
) -> NDArray[np.float32]:
    """Multiplies the `rows` of a matrix by all `columns` in one op, and returns one vector for each column.

    The last axis of `columns` holds a column's values side by side. ggml gets the other axes with the strides that they
    have. With `repacked`, the matrix is stored in the interleaved layout that llama.cpp prefers on a CPU.
    """
    c, ffi = library.c, library.ffi
    code, width = getattr(c, f"GGML_TYPE_{kind}"), columns.shape[-1]
    if rows.shape[1] != c.ggml_row_size(code, width):
        raise ValueError(f"a row of {rows.shape[1]} bytes does not hold {width} weights in {kind}")
    result = np.full((*columns.shape[:-1], len(rows)), np.nan, np.float32)
    with ExitStack() as stack:
        backend = c.ggml_backend_init_by_type(c.GGML_BACKEND_DEVICE_TYPE_CPU, ffi.NULL)
        stack.callback(c.ggml_backend_free, backend)
        device = c.ggml_backend_get_device(backend)
        _function(library, device, "ggml_backend_set_n_threads")(backend, threads)
        size = _GRAPH_NODES * c.ggml_tensor_overhead() + c.ggml_graph_overhead_custom(_GRAPH_NODES, False)
        params = ffi.new("struct ggml_init_params *", {"mem_size": size, "no_alloc": True})
        context = c.ggml_init(params[0])
        stack.callback(c.ggml_free, context)

        matrix = c.ggml_new_tensor_2d(context, code, width, len(rows))
        storage = _repacking_storage(library, device) if repacked else c.ggml_backend_dev_buffer_type(device)
        stack.callback(c.ggml_backend_buffer_free, c.ggml_backend_alloc_ctx_tensors_from_buft(context, storage))
        if repacked and not matrix.extra:
            raise NativeError(f"ggml does not repack {len(rows)} rows of {kind} on this CPU.")
        c.ggml_backend_tensor_set(matrix, ffi.from_buffer(rows), 0, rows.size)

        given = c.ggml_new_tensor(context, c.GGML_TYPE_F32, columns.ndim, columns.shape[::-1])
        given.nb[0 : columns.ndim] = columns.strides[::-1]
        product = c.ggml_mul_mat(context, matrix, given)
        given.data, product.data = (ffi.cast("void *", array.ctypes.data) for array in (columns, result))
        graph = c.ggml_new_graph_custom(context, _GRAPH_NODES, False)
        c.ggml_build_forward_expand(graph, product)
        if c.ggml_backend_graph_compute(backend, graph) != c.GGML_STATUS_SUCCESS:
            raise library.failure("ggml cannot compute the product")
    return result


def _function(library: Library, device: Any, name: str) -> Any:
    """Returns a function that a backend offers by name."""
    registry = library.c.ggml_backend_dev_backend_reg(device)
    return library.ffi.cast(f"{name}_t", library.c.ggml_backend_reg_get_proc_address(registry, name.encode()))


def _repacking_storage(library: Library, device: Any) -> Any:
    types = _function(library, device, "ggml_backend_dev_get_extra_bufts")(device)
    while types[0]:
        if library.ffi.string(library.c.ggml_backend_buft_name(types[0])) == b"CPU_REPACK":
            return types[0]
        types += 1
    raise NativeError("this build does not repack weights. Build it with GGML_CPU_REPACK.")

"""Runs one op on ggml's CPU backend, without a model."""

from contextlib import ExitStack

import numpy as np

SAME_BITS, ORDER, SPANS = 1 << 16, 6, 7
"""The flag and the indices of two sources that ggml-same-bits.h defines."""
_TYPES = {"float32": "F32", "float16": "F16", "int32": "I32"}


def quantized(library, kind, weights):
    """The bytes of each row in one of ggml's types, such as Q4_K."""
    c, ffi = library.c, library.ffi
    code, width = getattr(c, f"GGML_TYPE_{kind}"), weights.shape[-1]
    data = np.empty((*weights.shape[:-1], c.ggml_row_size(code, width)), np.uint8)
    source, importance = (ffi.from_buffer("float[]", each) for each in (weights, np.ones(width, np.float32)))
    c.ggml_quantize_chunk(code, source, ffi.from_buffer(data), 0, weights.size // width, width, importance)
    return data


def plain(library, kind, rows):
    """The values that such rows stand for."""
    c, ffi = library.c, library.ffi
    if kind == "F32":
        return rows.view(np.float32).astype(np.float64)
    traits = c.ggml_get_type_traits(getattr(c, f"GGML_TYPE_{kind}"))
    values = np.empty((*rows.shape[:-1], rows.shape[-1] // traits.type_size * traits.blck_size), np.float32)
    traits.to_float(ffi.from_buffer(rows), ffi.from_buffer("float[]", values), values.size)
    return values.astype(np.float64)


class Graph(ExitStack):
    def __init__(self, library):
        super().__init__()
        self.c, self.ffi = c, ffi = library.c, library.ffi
        self.backend = c.ggml_backend_init_by_type(c.GGML_BACKEND_DEVICE_TYPE_CPU, ffi.NULL)
        self.callback(c.ggml_backend_free, self.backend)
        self.context = c.ggml_init(ffi.new("struct ggml_init_params *", {"mem_size": 1 << 18, "no_alloc": True})[0])
        self.callback(c.ggml_free, self.context)
        self._device, self._arrays = c.ggml_backend_get_device(self.backend), []

    def _function(self, name):
        registry = self.c.ggml_backend_dev_backend_reg(self._device)
        return self.ffi.cast(f"{name}_t", self.c.ggml_backend_reg_get_proc_address(registry, name.encode()))

    def _new(self, array, kind):
        code = getattr(self.c, f"GGML_TYPE_{kind or _TYPES[array.dtype.name]}")
        width = array.shape[-1] * array.itemsize // self.c.ggml_type_size(code) * self.c.ggml_blck_size(code)
        return self.c.ggml_new_tensor(self.context, code, array.ndim, [width, *array.shape[-2::-1]])

    def tensor(self, array, kind=None):
        """A tensor that shares the array's memory and strides."""
        tensor = self._new(array, kind)
        tensor.nb[1 : array.ndim] = array.strides[-2::-1]
        tensor.data = self.ffi.cast("void *", array.ctypes.data)
        self._arrays.append(array)
        return tensor

    def repacked(self, rows, kind):
        """The first tensor of a graph may be stored in the layout that llama.cpp prefers on this CPU."""
        c, tensor, types = (
            self.c,
            self._new(rows, kind),
            self._function("ggml_backend_dev_get_extra_bufts")(self._device),
        )
        while self.ffi.string(c.ggml_backend_buft_name(types[0])) != b"CPU_REPACK":
            types += 1
        self.callback(c.ggml_backend_buffer_free, c.ggml_backend_alloc_ctx_tensors_from_buft(self.context, types[0]))
        assert tensor.extra
        c.ggml_backend_tensor_set(tensor, self.ffi.from_buffer(rows), 0, rows.size)
        return tensor

    def compute(self, node, *, threads, same_bits):
        result = np.full(list(node.ne)[::-1], -1, np.int32)  # As a float, that is NaN.
        node.data = self.ffi.cast("void *", result.ctypes.data)
        node.flags |= SAME_BITS * same_bits
        graph = self.c.ggml_new_graph_custom(self.context, 16, False)
        self.c.ggml_build_forward_expand(graph, node)
        self._function("ggml_backend_set_n_threads")(self.backend, threads)
        assert self.c.ggml_backend_graph_compute(self.backend, graph) == self.c.GGML_STATUS_SUCCESS
        return result if node.type == self.c.GGML_TYPE_I32 else result.view(np.float32)


def multiply(library, kind, rows, columns, *, repacked=False, experts=None, threads=1, same_bits=True):
    """One vector for each column, or for each of a token's `experts`."""
    with Graph(library) as graph:
        operands = graph.context, (graph.repacked if repacked else graph.tensor)(rows, kind), graph.tensor(columns)
        if experts is None:
            node, shape = graph.c.ggml_mul_mat(*operands), columns.shape[:-1]
        else:
            node, shape = graph.c.ggml_mul_mat_id(*operands, graph.tensor(experts)), experts.shape
        return graph.compute(node, threads=threads, same_bits=same_bits).reshape(*shape, -1)


def attend(
    library, q, k, v, mask, *, kind=None, order=None, span=300, bias=0, cap=0, sinks=None, threads=1, same_bits=True
):
    """q, k and v have a row for each head of each token or cell, and so has the result.

    The cells are at the positions that `order` gives them, or else at their own.
    """
    order = np.arange(len(k), dtype=np.int32) if order is None else order
    ends = [*range(span, len(order), span), len(order)]
    with Graph(library) as graph:
        operands = [graph.tensor(each.swapaxes(0, 1), None if each is q else kind) for each in (q, k, v)]
        node = graph.c.ggml_flash_attn_ext(graph.context, *operands, graph.tensor(mask), q.shape[-1] ** -0.5, bias, cap)
        if sinks is not None:
            graph.c.ggml_flash_attn_ext_add_sinks(node, graph.tensor(sinks))
        node.src[ORDER], node.src[SPANS] = graph.tensor(order), graph.tensor(np.array([len(ends), *ends], np.int32))
        return graph.compute(node, threads=threads, same_bits=same_bits)[0]


def top_k(library, scores, count, order):
    with Graph(library) as graph:
        node = graph.c.ggml_top_k(graph.context, graph.tensor(scores), count)
        node.src[ORDER] = graph.tensor(order)
        return graph.compute(node, threads=2, same_bits=True)[0, 0]


def convolve(library, inputs, weights, *, threads=1):
    """`inputs` has a row for each channel of each sequence, and the result has one for each token."""
    with Graph(library) as graph:
        node = graph.c.ggml_ssm_conv(graph.context, graph.tensor(inputs), graph.tensor(weights))
        return graph.compute(node, threads=threads, same_bits=True)[0]

"""Finds the devices that layers are offloaded to."""

from typing import Any

from llamaroll._errors import LlamarollError
from llamaroll.native.library import Library

_GGML_NAMES = {"cuda": ("CUDA",), "vulkan": ("Vulkan",), "metal": ("MTL", "Metal")}
_HINTS = {
    "vulkan": " ggml skips a software driver unless GGML_VK_VISIBLE_DEVICES=0 is set.",
    "rpc": " Only check, fuzz, repro, doctor, count and bench start an RPC server.",
}


class OffloadError(LlamarollError):
    """Layers were to go to a GPU, and there is none."""


def find(library: Library, rpc_server: str | None = None) -> list[Any]:
    """Returns the devices of an RPC server, given as HOST:PORT, or else those of the build's backend.

    The backend `cpu` accepts any GPU here, since a build can get one through a CMake setting of the user's.
    """
    if rpc_server:
        return _served_by(library, rpc_server)
    c, backend = library.c, library.build.backend
    devices = [
        device
        for device in map(c.ggml_backend_dev_get, range(c.ggml_backend_dev_count()))
        if backend == "cpu"
        or _text(library, c.ggml_backend_reg_name(c.ggml_backend_dev_backend_reg(device)))
        in _GGML_NAMES.get(backend, ())
    ]
    # As in llama.cpp, an integrated GPU is used only where there is no other.
    for kind in (c.GGML_BACKEND_DEVICE_TYPE_GPU, c.GGML_BACKEND_DEVICE_TYPE_IGPU):
        if found := [device for device in devices if c.ggml_backend_dev_type(device) == kind]:
            return found
    what = "GPU" if backend == "cpu" else f"GPU of the backend {backend}"
    raise OffloadError(
        f"layers were to be offloaded, but this build finds no {what}.{_HINTS.get(backend, '')} "
        "Choose the --backend of this machine's GPU, or pass --gpu-layers 0."
    )


def _served_by(library: Library, server: str) -> list[Any]:
    c = library.c
    if not (rpc := c.ggml_backend_reg_by_name(b"RPC")):
        raise OffloadError(f"{library.build.title} has no RPC backend. Build it with GGML_RPC=ON.")
    address = c.ggml_backend_reg_get_proc_address(rpc, b"ggml_backend_rpc_add_server")
    if not (served := library.ffi.cast("ggml_backend_reg_t (*)(const char *)", address)(server.encode())):
        raise OffloadError(f"{library.failure('the RPC server offers no device')}. Check that it is this library's.")
    return [c.ggml_backend_reg_dev_get(served, i) for i in range(c.ggml_backend_reg_dev_count(served))]


def describe(library: Library, device: Any) -> str:
    """Returns the device's name for a report. ggml describes an RPC device by its port, which changes in each run."""
    if library.build.backend == "rpc":
        return "this CPU, through an RPC server"
    return _text(library, library.c.ggml_backend_dev_description(device))


def memory(library: Library, device: Any) -> int:
    """Returns all of the device's memory, in bytes."""
    free, total = library.ffi.new("size_t *"), library.ffi.new("size_t *")
    library.c.ggml_backend_dev_memory(device, free, total)
    return int(total[0])


def _text(library: Library, pointer: Any) -> str:
    return str(library.ffi.string(pointer).decode(errors="replace"))

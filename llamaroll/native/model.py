"""A loaded model."""

import functools
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from llamaroll._errors import ConcurrentUseError
from llamaroll.build.placement import CPU, Placement
from llamaroll.native import devices, forking
from llamaroll.native.devices import OffloadError as OffloadError
from llamaroll.native.library import ClosedError, Handle, Library, NativeError


class Model(Handle):
    def __init__(
        self,
        library: Library,
        path: Path,
        placement: Placement = CPU,
        *,
        rpc_server: str | None = None,
        mtp: bool = False,
        header_only: bool = False,
    ) -> None:
        """Loads a model. Its offloaded layers go to the `rpc_server` if there is one, or else to the build's GPUs.

        With `header_only`, no weights are read. The model can then make contexts, but they cannot decode.
        """
        c, ffi = library.c, library.ffi
        params = c.llama_model_default_params()
        params.n_gpu_layers = gpu_layers = placement.gpu_layers
        if header_only and hasattr(params, "load_mode"):  # An older library loads the weights all the same.
            params.no_alloc, params.load_mode = True, c.LLAMA_LOAD_MODE_NONE
        if mtp and hasattr(params, "load_mtp"):
            params.load_mtp = True
        library.first_error = ""
        found = devices.find(library, rpc_server) if gpu_layers else []
        listed = ffi.new("ggml_backend_dev_t[]", [*found, ffi.NULL])
        if not gpu_layers or library.build.backend != "cpu":  # llama.cpp chooses if the user named no backend.
            params.devices = listed
        library.first_error = ""
        pointer = c.llama_model_load_from_file(bytes(path), params)
        if not pointer:
            raise library.failure("llama.cpp cannot load the model")
        super().__init__(pointer)
        self.library, self.path, self.placement = library, path, placement
        self.devices = tuple(devices.describe(library, device) for device in found)
        self._listed = listed  # llama.cpp keeps a copy of the parameters, which points to this.
        self._adapters: dict[Path, Any] = {}
        self.contexts: list[Handle] = []
        self._uses: dict[object, int] = {}
        """The thread of each `in_use` block that is open."""
        self._closing = self._forked = False
        self.freeing = threading.Condition()
        """This is held while the model or one of its contexts is freed."""
        forking.watchers.add(self)
        self.vocabulary: int = c.llama_vocab_n_tokens(c.llama_model_get_vocab(pointer))
        self.recurrent: bool = c.llama_model_is_recurrent(pointer) or self._is_hybrid()
        """Whether it keeps a running state, beside attention or alone."""
        self.sliding_window: int = c.llama_model_n_swa(pointer)
        self.trained_length: int = c.llama_model_n_ctx_train(pointer)
        diffuses = library.has("llama_model_is_diffusion") and c.llama_model_is_diffusion(pointer)
        self.generates: bool = not (c.llama_model_has_encoder(pointer) or diffuses)

    def _is_hybrid(self) -> bool:
        """An older library does not say. Each of its hybrids has a key for a scan or for a short convolution."""
        if self.library.has("llama_model_is_hybrid"):
            return bool(self.library.c.llama_model_is_hybrid(self.pointer))
        return self._has_key(rb"\.(ssm|shortconv)\.")

    def _has_key(self, pattern: bytes) -> bool:
        c, ffi = self.library.c, self.library.ffi
        key = ffi.new("char[256]")
        return any(
            c.llama_model_meta_key_by_index(self.pointer, i, key, len(key)) and re.search(pattern, ffi.string(key))
            for i in range(c.llama_model_meta_count(self.pointer))
        )

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keep `close` from freeing the model inside the block. Blocks may nest, and those of threads may overlap."""
        use, thread = object(), threading.get_ident()
        try:
            self._uses[use] = thread  # This comes before the check, so that `close` cannot miss a use.
            if self._closing and list(self._uses.values()).count(thread) == 1:
                self.require_open()
            yield
        finally:
            self._uses.pop(use, None)
            if self._closing:
                with self.freeing:
                    self.freeing.notify_all()

    @property
    def used_here(self) -> bool:
        return threading.get_ident() in list(self._uses.values())

    def require_open(self) -> None:
        if self._closing:
            raise ClosedError("this model is closed. Open a new one.")

    def require_own_devices(self) -> None:
        if self._forked and self.devices:
            raise NativeError('a forked process cannot use the GPU of its parent. Use the start method "spawn".')

    def after_fork(self) -> None:
        self._uses = {use: thread for use, thread in self._uses.items() if thread == threading.get_ident()}
        self.freeing, self._forked = threading.Condition(), True

    def close(self) -> None:
        """Refuse new uses, wait for those of other threads, and free the model."""
        if self.used_here:
            raise ConcurrentUseError("a model cannot be closed by a callback that it is running. Close it afterwards.")
        with self.freeing:
            self._closing = True
            self.freeing.wait_for(lambda: not self._uses)
            super().close()

    @functools.cached_property
    def has_mrope(self) -> bool:
        """Whether an input vector has a position of four numbers. Only such a model accepts gaps in its positions."""
        c = self.library.c
        return c.llama_model_rope_type(self.pointer) in (c.LLAMA_ROPE_TYPE_MROPE, c.LLAMA_ROPE_TYPE_IMROPE)

    @property
    def replay_is_free(self) -> bool:
        """Whether a decode takes no longer in replay mode than with no rollback, on each of the model's devices."""
        c = self.library.c
        return self.library.has("llama_model_get_replay_cost") and bool(
            c.llama_model_get_replay_cost(self.pointer, self.placement.kv_offload) == c.LLAMA_REPLAY_COST_FREE
        )

    @property
    def size(self) -> int:
        """The bytes that the weights take."""
        return int(self.library.c.llama_model_size(self.pointer))

    @functools.cached_property
    def long_rope_after(self) -> int:
        """The context length above which llama.cpp gives the model other RoPE factors, as Phi-3 has, or else 0."""
        scaling = f"{self._key('general.architecture')}.rope.scaling"
        switches = self._key(f"{scaling}.type") in ("", "longrope")
        return int(self._key(f"{scaling}.original_context_length") or 0) if switches else 0

    def _key(self, name: str) -> str:
        value = self.library.ffi.new("char[]", 128)
        self.library.c.llama_model_meta_val_str(self.pointer, name.encode(), value, len(value))
        return str(self.library.ffi.string(value).decode(errors="replace"))

    @functools.cached_property
    def narrow(self) -> bool:
        """Whether some weights are narrower than F32. A product with those rounds its input to a narrow type too."""
        c = self.library.c
        return bool(c.llama_model_size(self.pointer) < 4 * c.llama_model_n_params(self.pointer))

    @functools.cached_property
    def input_width(self) -> int:
        return int(self.library.c.llama_model_n_embd_inp(self.pointer))

    def identify(self, memos: Path) -> None:
        """Start to hash the weights in the background. The result for a large file is kept in the folder `memos`."""
        self.library.c.llama_model_identify(self.pointer, bytes(memos))

    def identity(self) -> str:
        """Wait for that hash. It is empty if the file has been written to since it was loaded."""
        text = self.library.ffi.new("char[33]")
        self.library.c.llama_model_get_identity(self.pointer, text)
        return str(self.library.ffi.string(text).decode())

    def adapter(self, path: Path) -> Any:
        """Load a LoRA adapter, once. llama.cpp frees it with the model."""
        if path not in self._adapters:
            if not (pointer := self.library.c.llama_adapter_lora_init(self.pointer, bytes(path))):
                raise self.library.failure(f"llama.cpp cannot load the adapter {path}")
            self._adapters[path] = pointer
        return self._adapters[path]

    def _free(self, pointer: Any) -> None:
        for context in list(self.contexts):
            context.close()
        self.library.c.llama_model_free(pointer)


def tensors_wanted(library: Library, keys_only: Path) -> dict[str, tuple[int, ...]]:
    """The name and shape of each tensor, optional ones included, that libllama makes for a GGUF's keys."""
    c, ffi = library.c, library.ffi
    shapes: dict[str, tuple[int, ...]] = {}

    def note(tensor: Any, _: Any) -> None:
        shapes[ffi.string(tensor.name).decode()] = tuple(tensor.ne)[: c.ggml_n_dims(tensor)]

    # `new` zeroes the other fields. A dict passed as the struct itself leaves garbage in them, and one is a pointer.
    reading = ffi.new("struct gguf_init_params *", {"no_alloc": True})
    keys = c.gguf_init_from_file(bytes(keys_only), reading[0])
    callback = ffi.callback("llama_model_set_tensor_data_t", note)
    params = c.llama_model_default_params()
    params.devices = _none = ffi.new("ggml_backend_dev_t[]", [ffi.NULL])  # A GPU would have to hold every weight.
    if hasattr(params, "load_mtp"):
        params.load_mtp = True
    library.first_error = ""
    model = c.llama_model_init_from_user(keys, callback, ffi.NULL, params)
    c.llama_model_free(model)
    c.gguf_free(keys)
    if not model:
        raise library.failure("llama.cpp rejects the keys")
    return shapes

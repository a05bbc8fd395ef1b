"""A loaded libllama."""

import ctypes
import functools
import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import TracebackType
from typing import Any, ClassVar, Self

from llamaroll._errors import LlamarollError
from llamaroll.build.result import Build
from llamaroll.native import declarations

log = logging.getLogger("llamaroll.llama")
"""Carries llama.cpp's messages, one record for each line."""
log.addHandler(logging.NullHandler())

_ESSENTIAL = ("llama_memory_seq_rm", "llama_memory_clear", "llama_model_n_swa")
"""The newest functions that the binding cannot do without. A library that lacks one is too old."""
_OMP_PAUSE_SOFT = 1


class NativeError(LlamarollError):
    """A call into libllama reported a failure."""


class RefusedError(NativeError):
    """libllama declined to take tokens back."""


class ClosedError(NativeError):
    """A model or a context was used after it was closed."""


class LackError(LlamarollError, AttributeError):
    """The library lacks a call, a flag or a field. That says nothing about how well it rolls back."""


class _Names:
    """The functions and constants of a library."""

    def __init__(self, opened: Any) -> None:
        self._opened = opened

    def __getattr__(self, name: str) -> Any:
        try:
            value = vars(self)[name] = getattr(self._opened, name)
        except AttributeError:
            raise LackError(f"this llama.cpp has no {name}") from None
        return value


class Library:
    current: ClassVar["Library | None"] = None

    @classmethod
    def load(cls, build: Build) -> "Library":
        if cls.current is None:
            cls.current = cls(build)
        elif cls.current.build != build:
            # The second would bind to the first one's ggml, since the SONAME is the same.
            raise NativeError(f"this process has loaded {cls.current.build.lib_dir}. Use one process per build.")
        return cls.current

    def __init__(self, build: Build) -> None:
        self.build = build
        self.ffi: Any = declarations.load(build)
        try:
            # A library built elsewhere may have no runpath. Its siblings are found if they are loaded already.
            siblings = set(build.lib_dir.glob("libggml-*.so")) - set(build.lib_dir.glob("libggml-cpu-*.so"))
            self._siblings = [self._open_sibling(path) for path in sorted(siblings)]
            self._siblings += [self._open_sibling(path) for path in build.lib_dir.glob("libggml.so")]
            self.c: Any = _Names(self.ffi.dlopen(str(build.library())))
        except OSError as error:
            cause = str(error).partition(".  Additionally")[0]
            raise NativeError(f"{cause}. Check that the library was built for this machine.") from None
        if missing := [name for name in _ESSENTIAL if not self.has(name)]:
            raise NativeError(f"{build.library()} has no {missing[0]}. Use a newer llama.cpp.")
        self.first_error = ""
        self.deferred: list[BaseException] = []
        """Exceptions raised in callbacks, which C cannot pass on. Ctrl-C often lands in a callback."""
        self._level = logging.INFO
        self._line = b""
        self._levels = {
            self.c.GGML_LOG_LEVEL_DEBUG: logging.DEBUG,
            self.c.GGML_LOG_LEVEL_INFO: logging.INFO,
            self.c.GGML_LOG_LEVEL_WARN: logging.WARNING,
            self.c.GGML_LOG_LEVEL_ERROR: logging.ERROR,
        }
        self._log_callback = self.ffi.callback("ggml_log_callback", self._on_log, onerror=self.defer)
        self._listener = self._log_callback, self.ffi.NULL
        self.c.llama_log_set(*self._listener)
        if not self.c.ggml_backend_reg_count():  # built with GGML_BACKEND_DL
            self.c.ggml_backend_load_all_from_path(bytes(build.lib_dir))
        if build.backend_library and not self.c.ggml_backend_load(bytes(build.backend_library)):
            raise NativeError(f"{self.failure('ggml cannot load its backend')}. Check the driver, or choose the CPU.")
        self.c.llama_backend_init()
        os.register_at_fork(before=self._end_thread_pool)

    def _end_thread_pool(self) -> None:
        """End this thread's OpenMP workers, which a forked child would wait for in vain. A decode starts new ones."""
        for path in (self.build.library(), *self.build.lib_dir.glob("libggml-cpu*.so")):
            with suppress(OSError, AttributeError):  # It is not loaded, or does not use OpenMP.
                ctypes.CDLL(str(path), os.RTLD_NOLOAD).omp_pause_resource_all(_OMP_PAUSE_SOFT)
                return

    @functools.cached_property
    def gates(self) -> Any:
        return self.ffi.dlopen(str(declarations.gates(self.build)))

    def log_warnings_only(self) -> None:
        """From now on, drop anything less than a warning before it reaches Python."""
        self._log_slot = self.ffi.new("ggml_log_callback *", self._log_callback)
        self._listener = self.gates.llamaroll_log_gate, self._log_slot
        self.c.llama_log_set(*self._listener)

    @contextmanager
    def overhearing(self, listen: Callable[[str], None]) -> Iterator[None]:
        """Inside the block, also give each of llama.cpp's messages to `listen`, whatever its level."""

        def on_message(level: int, text: Any, data: Any) -> None:
            listen(self.ffi.string(text).decode(errors="replace"))
            self._on_log(level, text, data)

        callback = self.ffi.callback("ggml_log_callback", on_message, onerror=self.defer)
        self.c.llama_log_set(callback, self.ffi.NULL)
        try:
            yield
        finally:
            self.c.llama_log_set(*self._listener)

    def _open_sibling(self, path: object) -> object:
        try:
            return self.ffi.dlopen(str(path))
        except OSError:
            return None  # an optional backend; if libllama needs it, loading that says so

    def defer(self, _: object, error: BaseException, __: object) -> None:
        if threading.current_thread() is threading.main_thread():  # where signal handlers run
            self.deferred.append(error)

    def raise_deferred(self) -> None:
        if self.deferred and threading.current_thread() is threading.main_thread():
            error, self.deferred = self.deferred[0], []
            raise error from None

    def has(self, name: str) -> bool:
        return hasattr(self.c, name)

    def failure(self, what: str) -> NativeError:
        """The error for a call that failed, with the reason that llama.cpp printed."""
        reason, self.first_error = self.first_error, ""
        return NativeError(f"{what} ({reason})" if reason else what)

    def _on_log(self, level: int, text: Any, _: Any) -> None:
        self._level = self._levels.get(level, self._level)
        if self._level < logging.WARNING and not log.isEnabledFor(self._level):
            return
        *lines, self._line = (self._line + self.ffi.string(text)).split(b"\n")
        for line in filter(None, lines):
            message = line.decode(errors="replace")
            if self._level == logging.ERROR:
                self.first_error = self.first_error or message
            log.log(self._level, "%s", message)


class Handle:
    """Owns one C pointer, until `close` or the end of a `with` block."""

    def __init__(self, pointer: Any) -> None:
        self._pointer = pointer

    @property
    def pointer(self) -> Any:
        if self._pointer is None:
            raise ClosedError(f"this {type(self).__name__.lower()} is closed. Open a new one.")
        return self._pointer

    def _free(self, pointer: Any) -> None:
        raise NotImplementedError

    def close(self) -> None:
        if self._pointer is not None:
            pointer, self._pointer = self._pointer, None
            self._free(pointer)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self.close()

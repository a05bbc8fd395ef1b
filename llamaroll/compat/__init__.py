"""A drop-in for llama-cpp-python's `Llama`, over the patched library. Import this before `llama_cpp`."""

import inspect
import sys

from llamaroll.compat._setup import prepare

prepare()

from llamaroll.compat._llama import Llama  # noqa: E402 (llama_cpp loads its library as it is imported)

__all__ = ["Llama", "install"]


def install() -> None:
    """Make `llama_cpp.Llama` the drop-in, so that other libraries use it. Call this before they load a model.

    It also reaches the modules that have already run `from llama_cpp import Llama`.
    """
    for module in list(sys.modules.values()):
        if inspect.getattr_static(module, "Llama", None) is Llama.__base__:  # getattr would load lazy modules
            module.Llama = Llama  # type: ignore[attr-defined]

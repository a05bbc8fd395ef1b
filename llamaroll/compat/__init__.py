"""A drop-in for llama-cpp-python's `Llama`, over the patched library. Import this before `llama_cpp`."""

from llamaroll.compat._setup import prepare

prepare()

from llamaroll.compat._llama import Llama  # noqa: E402 (llama_cpp loads its library as it is imported)

__all__ = ["Llama"]

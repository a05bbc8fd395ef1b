"""Exact rollback for recurrent and hybrid models in llama.cpp.

Start from `load`. The names here, those of `llamaroll.compat` and the commands are supported. The rest is internal.
"""

import importlib
import sys
from typing import TYPE_CHECKING

if sys.platform == "win32":
    raise ImportError("llamaroll does not support Windows. Run it under WSL 2, Linux or macOS.")

if TYPE_CHECKING:
    from llamaroll._public import *  # noqa: F403
else:  # The names are imported on first use, so that the command line starts without numpy.

    def __getattr__(name: str) -> object:
        if (name[0].isupper() or name in ("load", "__all__")) and hasattr(public := _public_names(), name):
            return getattr(public, name)
        raise AttributeError(f"module 'llamaroll' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return _public_names().__all__

    def _public_names() -> object:
        return importlib.import_module("llamaroll._public")

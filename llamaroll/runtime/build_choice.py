"""Chooses the build that a Python program gets, through `llamaroll.load` or through the drop-in."""

import logging
import os
from pathlib import Path

from llamaroll._errors import LlamarollError
from llamaroll.build import bundled
from llamaroll.build.choice import Choice
from llamaroll.build.gpu import with_gpu
from llamaroll.build.placement import ALL_LAYERS
from llamaroll.build.result import MANIFEST, Build
from llamaroll.native.library import Library

log = logging.getLogger(__name__)


def choose(
    *,
    folder: str | os.PathLike[str] | None = None,
    base: str | None = None,
    backend: str | None = None,
    offload: bool = False,
) -> Build:
    """Returns the build that the arguments name, or else the one that the process was given, or else the default.

    A build without patches does not rewind exactly, so it is never taken from the environment. With `offload`, the
    default is for this machine's GPU.
    """
    if folder:
        named = _at(Path(folder))
        if Library.current and Library.current.build.lib_dir == named.lib_dir:
            return Library.current.build
        return (offload and bundled.with_cuda(named)) or named
    if not (base or backend) and (found := given()):
        if found.patches or Library.current:
            return found
        log.warning("LLAMA_CPP_LIB_PATH names a build with no patches, so llamaroll.load uses the default build.")
    choice = Choice(base=base, backend=backend, gpu_layers=ALL_LAYERS if offload else 0)
    return with_gpu(choice).without_offload().build()


def given() -> Build | None:
    """Returns the build that this process has loaded, or else the one that `llamaroll run` or `llamaroll env` chose."""
    if Library.current:
        return Library.current.build
    folder = Path(os.environ.get("LLAMA_CPP_LIB_PATH", "")).parent
    if not (folder.name and (folder / MANIFEST).exists()):
        return None
    return (bundled.cuda_is_given() and bundled.with_cuda(_at(folder))) or _at(folder)


def _at(folder: Path) -> Build:
    try:
        return Build.at(folder.resolve())
    except (OSError, ValueError):
        raise LlamarollError(f"{folder} is not a build. Name the folder that `llamaroll build` prints.") from None

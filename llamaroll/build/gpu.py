"""Decides whether a user who names no backend gets this machine's GPU."""

import re
import shutil
import sys
from dataclasses import replace

from llamaroll import _places
from llamaroll.build import builder, bundled, cuda, nvidia
from llamaroll.build.choice import Choice
from llamaroll.build.options import NoCompilerError

_OWN_BACKEND = re.compile(r"GGML_(CUDA|HIP|MUSA|SYCL|VULKAN|METAL|OPENCL|CANN|OPENVINO|HEXAGON)[:=]")


def with_gpu(choice: Choice, programs: tuple[str, ...] = ()) -> Choice:
    """Returns the choice with the GPU's backend, where one can be had. A line on standard error says what was decided.

    `programs` are the CMake targets that the build must have.
    """
    decided = choice.backend or choice.lib or choice.gpu_layers == 0 or any(map(_OWN_BACKEND.match, choice.define))
    if decided or choice.sanitize:  # CUDA does not start under AddressSanitizer.
        return choice
    if other := _other_backend(choice, programs):
        print(f"Using the GPU through {other.title()}. For the CPU, pass --backend cpu.", file=sys.stderr)
        return replace(choice, backend=other)
    if not (cards := nvidia.visible_cards()):
        return choice
    names, on_cuda = " and the ".join(dict.fromkeys(card.name for card in cards)), replace(choice, backend="cuda")
    if obstacle := _obstacle(on_cuda, programs):
        print(f"Using the CPU and not the {names}: {obstacle}", file=sys.stderr)
        return choice
    print(
        f'Using the {names} through CUDA. For the CPU, pass --backend cpu or set CUDA_VISIBLE_DEVICES="".',
        file=sys.stderr,
    )
    return on_cuda


def _other_backend(choice: Choice, programs: tuple[str, ...]) -> str | None:
    """Metal is compiled only for layers that were asked for. Otherwise, the wheel's own backend may serve."""
    if sys.platform == "darwin" and choice.gpu_layers:
        return "metal"
    ready = bundled.build()
    fits = ready and ready.backend in ("metal", "vulkan") and choice.prebuilt(programs)
    return ready.backend if ready and fits else None


def _obstacle(choice: Choice, programs: tuple[str, ...]) -> str:
    """Returns why there can be no such build for the visible cards, and the next step, or nothing if there can."""
    if choice.prebuilt(programs):
        return ""
    options = choice.options(programs)
    nvcc = cuda.compiler(options.defines)
    if nvcc and (obstacle := nvcc.obstacle()):
        return f"{obstacle}. {_next_step(choice)}"
    try:
        options.machine()
    except NoCompilerError as error:
        obstacle = str(error) if nvcc else f"there is no CUDA compiler. {_next_step(choice)}"
    else:
        if not shutil.which("git"):
            obstacle = "building for it needs git. Install that."
        elif not _places.cache_is_writable():
            obstacle = "building for it needs a cache to write to. Name one in LLAMAROLL_CACHE."
        else:
            return ""
    return "" if any(builder.cached()) and builder.ready_made(choice.recipe(), options) else obstacle


def _next_step(choice: Choice) -> str:
    if cuda.obstacle("", cuda.WHEELS_RELEASE, cuda.WHEELS_ARCHITECTURES):
        return "Name the nvcc of a toolkit that suits this card and driver in CUDACXX, or try --backend vulkan."
    if replace(choice, backend=None).prebuilt():
        return f"Install the wheel {bundled.CUDA.name} of this release."
    return f"Run `{cuda.INSTALL}`."

"""The options and the environment for the backends that can be tested without a GPU."""

import os
import subprocess
from pathlib import Path

import platformdirs

# With glslang 16.6, the optimizer rejects two of ggml's shaders.
_PACKAGES = ("mesa-lavapipe", "shaderc", "glslang=16.3", "libvulkan-headers", "libvulkan-loader", "spirv-headers")
_DRIVER = "share/vulkan/icd.d/lvp_icd.*.json"


def _installed(name, *packages):
    """A folder with packages of conda-forge. It stays, so that the builds that use it stay cached."""
    prefix = platformdirs.user_cache_path("llamaroll-tests") / name
    if not (prefix / "complete").exists():
        subprocess.run(["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", *packages], check=True)
        (prefix / "complete").touch()
    return prefix


def cuda_headers():
    """The folders of cuBLAS's and NVML's headers. ggml includes them, and an installation of nvcc may lack them."""
    wanted = {"cublas": ("libcublas-dev=13.1", "cublas_v2.h"), "nvml": ("cuda-nvml-dev=13.1", "nvml.h")}
    return [next(_installed(name, "--no-deps", spec).rglob(file)).parent for name, (spec, file) in wanted.items()]


def _vulkan_prefix():
    """VULKAN_SDK if that has Mesa's software driver, or else an installation of our own."""
    if (given := os.environ.get("VULKAN_SDK")) and any(Path(given).glob(_DRIVER)):
        return Path(given)
    return _installed("vulkan", *_PACKAGES)


def environment(backend):
    if backend != "vulkan":
        return {}
    prefix = _vulkan_prefix()
    return {
        "VULKAN_SDK": str(prefix),
        "LD_LIBRARY_PATH": str(prefix / "lib"),
        "VK_DRIVER_FILES": str(next(prefix.glob(_DRIVER))),
        "GGML_VK_VISIBLE_DEVICES": "0",
        "GGML_VK_DISABLE_F16": "1",
        "GGML_VK_DISABLE_COOPMAT": "1",
        # Without this, the driver makes a folder in /tmp, and crashes if two workers do so at once.
        "XDG_RUNTIME_DIR": os.environ.get("XDG_RUNTIME_DIR", str(prefix)),
    }


def options(backend):
    compiler = ["-D", f"Vulkan_GLSLC_EXECUTABLE={_vulkan_prefix()}/bin/glslc"] if backend == "vulkan" else []
    return ["--backend", backend, *compiler]

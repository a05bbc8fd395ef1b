"""The workaround for GCC's `_tile_loadconfig`. It looks at compiled code, and so needs no CPU with AMX."""

import platform
import struct
from pathlib import Path

import pytest
import toy

FILES = {
    "ggml/CMakeLists.txt": "project(ggml C CXX)\nadd_subdirectory(src)\n",
    "ggml/src/CMakeLists.txt": (
        "add_library(ggml ggml-cpu/amx/mmq.cpp)\ntarget_compile_options(ggml PRIVATE -mamx-tile)\n"
    ),
    "ggml/src/ggml-cpu/amx/mmq.cpp": (
        "#include <immintrin.h>\n"
        "void configure() { unsigned config[16] = {1}; config[12] = 0x5eedc0de; _tile_loadconfig(config); }\n"
    ),
}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="AMX is an x86 extension")
def test_the_whole_tile_configuration_is_filled_in(project, tmp_path):
    top = "enable_language(CXX)\nadd_subdirectory(ggml)\ntarget_link_libraries(llama ggml)\n"
    for name, text in (toy.FILES | FILES | {"CMakeLists.txt": toy.FILES["CMakeLists.txt"] + top}).items():
        (path := tmp_path / "tree" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    [library] = Path(project.build("--source", tmp_path / "tree")["lib_dir"]).glob("libggml.*")
    assert struct.pack("<I", 0x5EEDC0DE) in library.read_bytes()

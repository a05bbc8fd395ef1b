# Included after ggml's project(). Keeps GCC from breaking ggml's matrix products on CPUs with AMX.
#
# Older releases, such as Debian 12's GCC 12.2, believe that _tile_loadconfig reads 8 bytes, where it reads 64, and so
# drop the code that fills in the rest. A quantized model then crashes at its first batch.
set(llamaroll_amx_source "${CMAKE_CURRENT_SOURCE_DIR}/src/ggml-cpu/amx/mmq.cpp")
set(llamaroll_amx_header "${CMAKE_BINARY_DIR}/llamaroll-amx.h")

if (CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 14 AND EXISTS "${llamaroll_amx_source}")
    file(CONFIGURE OUTPUT "${llamaroll_amx_header}" @ONLY CONTENT [[
#ifdef __AMX_TILE__
#include <immintrin.h>
#define _tile_loadconfig(config) __asm__ volatile ("ldtilecfg (%0)" :: "r" (config) : "memory")
#endif
]])
    cmake_language(DEFER CALL set_source_files_properties "${llamaroll_amx_source}" DIRECTORY src
        PROPERTIES COMPILE_OPTIONS "-include;${llamaroll_amx_header}")
endif()

# Included before ggml's project(). Lets CMake use NVIDIA's wheels in LLAMAROLL_CUDA_WHEELS as a toolkit.
set(CUDAToolkit_ROOT "${LLAMAROLL_CUDA_WHEELS}")

# A wheel holds no links, so each library has only its versioned name.
foreach (name IN ITEMS cudart cublas cublasLt)
    file(GLOB CUDA_${name}_LIBRARY "${LLAMAROLL_CUDA_WHEELS}/lib/lib${name}.so.*")
    if (NOT CUDA_${name}_LIBRARY)
        message(FATAL_ERROR "NVIDIA's wheels lack lib${name}. Install llamaroll's extra `cuda`.")
    endif()
endforeach()
set(CUDA_CUDART "${CUDA_cudart_LIBRARY}")

# nvcc looks for its libraries in lib64, which the wheels do not have.
set(ENV{CUDAFLAGS} "$ENV{CUDAFLAGS} -L\"${LLAMAROLL_CUDA_WHEELS}/lib\"")

# Otherwise nvcc takes `gcc`, which may be missing, or another compiler than that of the rest.
if (NOT CMAKE_CUDA_HOST_COMPILER AND NOT DEFINED ENV{CUDAHOSTCXX} AND NOT CMAKE_CXX_COMPILER_ARG1)
    set(CMAKE_CUDA_HOST_COMPILER "${CMAKE_CXX_COMPILER}")
endif()

# A toolkit has a stub of the driver's library to link against, and the wheels have none. This one is never installed.
file(READ "${LLAMAROLL_CUDA_WHEELS}/include/cuda.h" llamaroll_driver)
string(REGEX MATCHALL "cu[A-Z][A-Za-z0-9_]+" llamaroll_driver "${llamaroll_driver}")
list(REMOVE_DUPLICATES llamaroll_driver)
list(TRANSFORM llamaroll_driver REPLACE ".+" "int \\0(void) { return 34 /* CUDA_ERROR_STUB_LIBRARY */@end@ }\n")
list(JOIN llamaroll_driver "" llamaroll_driver)
string(REPLACE "@end@" ";" llamaroll_driver "${llamaroll_driver}")
file(CONFIGURE OUTPUT "${CMAKE_BINARY_DIR}/driver-stub/cuda.c" CONTENT "${llamaroll_driver}")
add_library(llamaroll-driver-stub SHARED "${CMAKE_BINARY_DIR}/driver-stub/cuda.c")
set_target_properties(llamaroll-driver-stub PROPERTIES
    OUTPUT_NAME cuda SUFFIX .so.1 LIBRARY_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}/driver-stub")
add_library(CUDA::cuda_driver ALIAS llamaroll-driver-stub)

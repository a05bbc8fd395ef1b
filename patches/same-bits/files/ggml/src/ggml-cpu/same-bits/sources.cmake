set(GGML_SAME_BITS_SOURCES
    ggml-cpu/same-bits/attention.cpp
    ggml-cpu/same-bits/convolution.cpp
    ggml-cpu/same-bits/product.cpp
    ggml-cpu/same-bits/quantized.cpp
    ggml-cpu/same-bits/same-bits.cpp
    )

list(APPEND GGML_CPU_SOURCES ${GGML_SAME_BITS_SOURCES})

if (NOT MSVC)
    set_source_files_properties(${GGML_SAME_BITS_SOURCES} PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
endif()

# otherwise the compiler could fuse two instances of a template differently
feature_cpu_sources(GNU_OPTION -ffp-contract=off
    ggml/src/ggml-cpu/same-bits/attention.cpp
    ggml/src/ggml-cpu/same-bits/convolution.cpp
    ggml/src/ggml-cpu/same-bits/product.cpp
    ggml/src/ggml-cpu/same-bits/quantized.cpp
    ggml/src/ggml-cpu/same-bits/same-bits.cpp
    )

feature_sources(llama
    src/llama-few-tokens.cpp
    src/llama-same-bits.cpp
    src/llama-same-bits-choice.cpp
    )

feature_sources(llama-common common/draft-bits.cpp)

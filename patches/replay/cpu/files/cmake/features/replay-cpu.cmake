feature_cpu_sources(
    ggml/src/ggml-cpu/replay.cpp
    ggml/src/ggml-cpu/replay-fused.cpp
    )

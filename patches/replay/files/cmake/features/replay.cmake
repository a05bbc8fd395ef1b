feature_header(ggml ggml/include/ggml-replay.h)

feature_sources(ggml-base
    ggml/src/ggml-replay.cpp
    ggml/src/ggml-replay-fuse.cpp
    ggml/src/ggml-replay-fused.cpp
    ggml/src/ggml-replay-trial.cpp
    )

feature_sources(llama
    src/llama-graph-replay.cpp
    src/llama-kv-cache-dsv4-ring.cpp
    src/llama-memory-fold.cpp
    src/llama-memory-replay.cpp
    src/llama-rewind.cpp
    )

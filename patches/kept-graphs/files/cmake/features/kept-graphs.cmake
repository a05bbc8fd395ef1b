feature_sources(llama src/llama-graph-keeper.cpp)

feature_header(llama include/llama-identity.h)

feature_sources(llama src/llama-model-identity.cpp)

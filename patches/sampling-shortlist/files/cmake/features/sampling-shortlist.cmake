feature_sources(llama-common common/sampling-shortlist.cpp)

feature_header(llama include/llama-pace.h)

feature_sources(llama src/llama-pace.cpp)

feature_sources(llama-common
    common/mtp-depth.cpp
    common/rollback.cpp
    )

feature_sources(server-context tools/server/server-draft-pacer.cpp)

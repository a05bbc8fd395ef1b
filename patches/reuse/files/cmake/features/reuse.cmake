feature_sources(server-context
    tools/server/server-checkpoint-policy.cpp
    tools/server/server-reuse.cpp
    )

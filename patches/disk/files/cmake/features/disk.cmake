feature_sources(llama src/llama-state-cells.cpp)

feature_sources(server-context
    tools/server/server-disk.cpp
    tools/server/server-disk-file.cpp
    tools/server/server-disk-load.cpp
    tools/server/server-disk-save.cpp
    tools/server/server-disk-settings.cpp
    tools/server/server-disk-store.cpp
    tools/server/server-disk-tree.cpp
    )

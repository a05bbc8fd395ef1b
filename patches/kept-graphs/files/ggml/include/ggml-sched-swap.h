#pragma once

#include "ggml-backend.h"

#ifdef __cplusplus
extern "C" {
#endif

// a small scheduler that only holds graphs for another. free it as any other
GGML_API ggml_backend_sched_t ggml_backend_sched_new_holder(ggml_backend_sched_t sched);

// exchanges the graphs that a scheduler and its holder have split, but not their compute buffers
// so the holder can keep a graph that the scheduler has allocated, until that is to run it again
// that graph is lost when those buffers change their size, or if they reset their tensors for a new graph
GGML_API void ggml_backend_sched_swap_graph(ggml_backend_sched_t a, ggml_backend_sched_t b);

#ifdef __cplusplus
}
#endif

#pragma once

// the same bits for a token's logits, whatever the batch, the threads and the layout of the cache

#include "ggml-backend.h"
#include "llama.h"

class llm_graph_result;

// whether a context can have them
bool llama_same_bits_possible(const llama_model & model);

// whether a new context should: as LLAMA_SAME_BITS says, or else for a recurrent state, where they cost no time
bool llama_same_bits_wanted(const llama_model & model, const llama_context_params & params);

// flags the nodes of a graph that is built, and gives attention the order of its cells
void llama_same_bits_apply(llm_graph_result & res, llama_memory_i * memory, ggml_backend_sched_t sched,
                           ggml_backend_t backend_cpu);

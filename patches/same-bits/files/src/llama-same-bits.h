#pragma once

// the same bits for a token's logits, whatever the batch, the threads and the layout of the cache

#include "ggml-backend.h"
#include "llama.h"

class llm_graph_result;
struct llama_cparams;

// sets the defaults of a new context: as LLAMA_SAME_BITS says, or else on for a recurrent state, where they cost no time
void llama_same_bits_choose(const llama_model & model, const llama_context_params & params, llama_cparams & cparams);

// where they are off, the CPU can still have our faster products. this flags those of a graph that is allocated
void llama_own_products_apply(ggml_cgraph * gf, ggml_backend_sched_t sched, ggml_backend_t backend_cpu);

// flags the nodes of a graph that is built, and gives attention the order of its cells
void llama_same_bits_apply(llm_graph_result & res, llama_memory_i * memory, ggml_backend_sched_t sched,
                           ggml_backend_t backend_cpu);

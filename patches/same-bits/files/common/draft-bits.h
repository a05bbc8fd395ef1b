#pragma once

// the same bits in the tools: all of them on a CPU, and on a GPU those of llama_set_same_draft_bits

#include "common.h"

// sets what --same-bits asks for, or its default. returns false if the context cannot have what the user has asked for
bool common_set_same_bits(const common_params & params, llama_context * ctx);

// cuts a draft to what that promise covers. it follows a sampled token, and n_cells before that
int32_t common_same_bits_limit_draft(const llama_context * ctx, int32_t n_cells, int32_t n_draft);

// defined in common.cpp, which probes contexts too
void common_batch_set_zero_state(common_batch & batch, const llama_model * model, std::vector<float> & zeros);

#pragma once

// what a model's GPUs do with a batch of a few tokens, see ggml-few-tokens.h

#include "llama.h"

struct llama_cparams;
struct llama_ubatch;

// whether every layer and the output are on a GPU
LLAMA_API bool llama_model_is_offloaded(const struct llama_model * model);

// whether most of the matrices on GPUs have a kernel that needs about as long for 8 tokens as for one
// experts do not count, since each token reads its own
LLAMA_API bool llama_model_has_few_tokens_kernel(const struct llama_model * model);

// see llama_set_same_draft_bits
bool llama_same_draft_bits_possible(const llama_model & model, const llama_cparams & cparams);

// flags the nodes of a graph that is built, if the promise covers its ubatch
void llama_same_draft_bits_apply(ggml_cgraph * gf, const llama_ubatch & ubatch);

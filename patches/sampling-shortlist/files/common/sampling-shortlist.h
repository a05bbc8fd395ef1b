#pragma once

#include "llama.h"

#include <vector>

struct common_params_sampling;

// most chains start with top-k, which keeps a few dozen of some 250,000 candidates. building the others and passing them
// through the samplers before top-k takes longer than a GPU needs for several layers
//
// top-k walks the candidates in order, and ignores any that does not beat the k-th best so far. a shortlist leaves out
// only such candidates, so top-k does just what it would have done, and even breaks ties in the same way
struct common_shortlist {
    common_shortlist(const common_params_sampling & params, const llama_vocab * vocab);

    // fills cur with what the chain could keep, or returns false if it needs all candidates
    bool fill(llama_sampler * chain, const float * logits, int32_t n_vocab, std::vector<llama_token_data> & cur) const;

  private:
    // k, and as many more as the biases and the penalties can lower; 0 if there is no shortlist
    size_t n_best = 0;

    // in order
    std::vector<llama_token> biased;
};

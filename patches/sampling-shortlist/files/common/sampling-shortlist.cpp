#include "sampling-shortlist.h"

#include "common.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <queue>

// above this, top-k sorts into buckets, where the order of ties depends on all candidates
static constexpr int32_t MAX_K = 128;

// beyond these a shortlist saves little. the sampler for biases would also compare each with each candidate
static constexpr int32_t MAX_PENALIZED = 1024;
static constexpr size_t  MAX_BIASED    = 64;

// logits that are compared at once
static constexpr int32_t N_BLOCK = 64;

common_shortlist::common_shortlist(const common_params_sampling & params, const llama_vocab * vocab) {
    int32_t n_suppressed = 0;

    const llama_token * suppressed = llama_vocab_get_suppress_tokens(vocab, &n_suppressed);

    biased.assign(suppressed, suppressed + n_suppressed);

    for (const auto & bias : params.logit_bias) {
        biased.push_back(bias.token);
    }

    std::sort(biased.begin(), biased.end());

    const bool is_penalized =
        params.penalty_repeat != 1.0f || params.penalty_freq != 0.0f || params.penalty_present != 0.0f;
    const bool is_lowered =
        params.penalty_repeat >= 1.0f && params.penalty_freq >= 0.0f && params.penalty_present >= 0.0f;

    const int32_t n_penalized = is_penalized ? params.penalty_last_n : 0;

    // in a shortlist, only the first of two biases for a token would count
    if (params.top_k > 0 && params.top_k <= MAX_K && is_lowered && n_penalized >= 0 && n_penalized <= MAX_PENALIZED &&
        biased.size() <= MAX_BIASED && std::adjacent_find(biased.begin(), biased.end()) == biased.end()) {
        n_best = params.top_k + n_penalized + biased.size();
    }
}

// a sampler that does nothing has a name that starts with '?'. one on a backend has another name too
static bool starts_with_top_k(llama_sampler * chain) {
    for (int i = 0; i < llama_sampler_chain_n(chain); ++i) {
        const std::string_view name = llama_sampler_name(llama_sampler_chain_get(chain, i));

        if (name[0] != '?' && name != "logit-bias" && name != "penalties") {
            return name == "top-k";
        }
    }

    return false;
}

bool common_shortlist::fill(llama_sampler * chain, const float * logits, int32_t n_vocab,
                            std::vector<llama_token_data> & cur) const {
    // a NaN among the first would leave top-k without an order
    if (n_best == 0 || n_best >= (size_t) n_vocab || !starts_with_top_k(chain) ||
        std::any_of(logits, logits + n_best, [](float x) { return std::isnan(x); })) {
        return false;
    }

    std::priority_queue<float, std::vector<float>, std::greater<float>> best(logits, logits + n_best);

    cur.clear();

    llama_token id = 0;

    for (; (size_t) id < n_best; ++id) {
        cur.push_back({ id, logits[id], 0.0f });
    }

    auto next_biased = std::lower_bound(biased.begin(), biased.end(), id);

    while (id < n_vocab) {
        const llama_token end = std::min(id + N_BLOCK, n_vocab);

        const float least = best.top();

        // without a branch, so that it is vectorized
        int n_better = 0;

        for (llama_token i = id; i < end; ++i) {
            n_better += logits[i] > least;
        }

        if (n_better == 0 && (next_biased == biased.end() || *next_biased >= end)) {
            id = end;
        }

        for (; id < end; ++id) {
            const bool is_biased = next_biased != biased.end() && *next_biased == id;
            const bool is_better = logits[id] > best.top();

            if (is_better) {
                best.pop();
                best.push(logits[id]);
            }

            if (is_better || is_biased) {
                cur.push_back({ id, logits[id], 0.0f });
            }

            next_biased += is_biased;
        }
    }

    return true;
}

#include "server-draft-pacer.h"

#include "../../src/llama-ext.h"
#include "../../src/llama-few-tokens.h"

#include <algorithm>

// a token of a prompt takes a fifth of a plain one on the CPUs that were measured
static constexpr server_draft_costs COSTS_CPU = { 0.2, 0.15 };

// Qwen3.5-27B and 35B-A3B on an H100
static constexpr server_draft_costs COSTS_GPU         = { 0.015, 1.4 };
static constexpr server_draft_costs COSTS_GPU_MIXTURE = { 0.07,  1.3 };

// a draft must promise this much
static constexpr double MIN_SPEEDUP = 1.1;

// always assumed, because a few right guesses in a row in free text are mostly luck
static constexpr double N_WRONG_PRIOR = 0.5;

// a text whose last tokens, this many, stand earlier in it is taken for a copy
static constexpr size_t N_COPIED = 8;

// whether the last n of tokens and sampled stand earlier in tokens
static bool is_repeated(const llama_tokens & tokens, llama_token sampled, size_t n) {
    for (size_t end = tokens.size(); end >= n; --end) {
        if (tokens[end - 1] == sampled && std::equal(tokens.begin() + end - n, tokens.begin() + end - 1, tokens.end() - (n - 1))) {
            return true;
        }
    }

    return false;
}

// where a part of the model stays on the CPU, that part takes most of the time
server_draft_costs server_draft_costs::of(const llama_model * model) {
    return !llama_model_is_offloaded(model) ? COSTS_CPU : llama_model_n_expert(model) > 0 ? COSTS_GPU_MIXTURE : COSTS_GPU;
}

int32_t server_draft_pacer::limit(int id_slot, int id_task, const llama_tokens & tokens, llama_token sampled, int32_t n_max, int32_t n_slots) {
    if (!enabled) {
        return n_max;
    }

    auto & rec = records[id_slot];

    if (rec.id_task != id_task) {
        rec = {};
        rec.id_task = id_task;
    }

    size_t n_same = 0;

    for (; n_same < rec.guess.size() && rec.i_guess + n_same <= tokens.size(); ++n_same) {
        if (rec.guess[n_same] != (rec.i_guess + n_same < tokens.size() ? tokens[rec.i_guess + n_same] : sampled)) {
            rec.n_right = 0.5*rec.n_right;
            rec.n_wrong = 0.5*rec.n_wrong + 1.0;
            break;
        }

        rec.n_right += 1.0;
    }

    if (rec.is_full && !rec.guess.empty()) {
        rec.n_failed = std::clamp(rec.n_failed + (2*n_same < rec.guess.size() ? 1 : -1), 0, 6);
    }

    rec.i_guess  = tokens.size() + 1;
    rec.is_probe = false;
    rec.is_full  = is_repeated(tokens, sampled, N_COPIED << rec.n_failed);

    // a draft that is cut would also go on from wherever the drafter finds its last few tokens
    if (rec.is_full) {
        return n_max;
    }

    // the other slots make a round longer, but draft too
    const double slope = costs.token*n_slots/(1.0 + costs.token*(n_slots - 1));

    int32_t best = 0;

    double best_rate = MIN_SPEEDUP;
    double chance    = 1.0; // that the first n tokens are right; each that is makes the next more likely
    double n_gained  = 1.0;

    for (int32_t n = 1; n <= n_max; ++n) {
        chance   *= (rec.n_right + n - 1)/(rec.n_right + n - 1 + rec.n_wrong + N_WRONG_PRIOR);
        n_gained += chance;

        // after a checkpoint, the right part of a failed draft is decoded again
        const double extra = n > n_window ? costs.checkpoint*(2.0 - chance) + slope*(n_gained - 1.0 - n*chance) : 0.0;
        const double rate  = n_gained/(1.0 + n*slope + extra);

        if (rate > best_rate) {
            best      = n;
            best_rate = rate;
        }
    }

    rec.is_probe = best == 0;

    return std::max(best, 1);
}

void server_draft_pacer::drafted(int id_slot, llama_tokens & draft) {
    if (enabled) {
        auto & rec = records[id_slot];

        rec.guess = draft;

        if (rec.is_probe) {
            draft.clear();
        }
    }
}

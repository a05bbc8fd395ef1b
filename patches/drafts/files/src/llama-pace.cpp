#include "llama-pace.h"

#include "llama-ext.h"
#include "llama-few-tokens.h"

// a draft must promise this much
static constexpr double MIN_SPEEDUP = 1.1;

// always assumed, because a few right guesses in a row in free text are mostly luck
static constexpr double N_WRONG_PRIOR = 0.5;

// how much of the record survives a wrong guess. a text can change from copied to free at any token
static constexpr double KEPT = 0.5;

llama_pace llama_pace_init(const llama_model * model, int32_t n_window, double cost_drafting) {
    // a token of a prompt takes a fifth of a plain one on the CPUs that were measured
    llama_pace res = { 0.2, cost_drafting, 0.15, n_window, 1.0, 0.5 };

    // Qwen3.5-35B-A3B and 27B on an H100. where a part of the model stays on the CPU, that part takes most of the time
    if (llama_model_is_offloaded(model)) {
        const bool is_mixture = llama_model_n_expert(model) > 0;

        res.cost_token      = is_mixture ? 0.07 : 0.015;
        res.cost_checkpoint = is_mixture ? 1.3 : 1.4;
    }

    return res;
}

int32_t llama_pace_get_depth(const llama_pace * pace, int32_t n_max, int32_t n_seqs) {
    // the other sequences make a round longer, but draft too
    const double slope = pace->cost_token * n_seqs / (1.0 + pace->cost_token * (n_seqs - 1));

    int32_t best = 0;

    double best_rate = MIN_SPEEDUP;
    double chance    = 1.0; // that the first n tokens are right; each that is makes the next more likely
    double n_gained  = 1.0;

    for (int32_t n = 1; n <= n_max; ++n) {
        chance *= (pace->n_right + n - 1) / (pace->n_right + n - 1 + pace->n_wrong + N_WRONG_PRIOR);
        n_gained += chance;

        double cost = 1.0 + n * (slope + pace->cost_drafting);

        // after a checkpoint, the right part of a failed draft is decoded again
        if (n > pace->n_window) {
            cost += pace->cost_checkpoint * (2.0 - chance) + slope * (n_gained - 1.0 - n * chance);
        }

        if (n_gained / cost > best_rate) {
            best      = n;
            best_rate = n_gained / cost;
        }
    }

    return best;
}

void llama_pace_update(llama_pace * pace, int32_t n_right, bool is_wrong) {
    pace->n_right += n_right;

    if (is_wrong) {
        pace->n_right = KEPT * pace->n_right;
        pace->n_wrong = KEPT * pace->n_wrong + 1.0;
    }
}

#include "mtp-depth.h"

#include "../src/llama-ext.h"
#include "../src/llama-few-tokens.h"

#include <algorithm>

static const int32_t DEPTH_USUAL = common_params_speculative_draft().n_max;

// on an H100, a dense model verifies 8 tokens in the time of one, 16 in 1.2 times that, and 32 in 2.6 times
static constexpr int32_t N_CHEAP = 16;

// each token of the depth would then take a whole state
static bool takes_snapshots(const common_params_speculative & spec, const llama_model * model,
                            const llama_context_params & cparams) {
    return (llama_model_is_recurrent(model) || llama_model_is_hybrid(model)) &&
           (!(spec.gdn_auto || spec.gdn_replay) ||
            llama_model_get_replay_cost(model, cparams.offload_kqv) != LLAMA_REPLAY_COST_FREE);
}

void common_mtp_depth_choose(common_params_speculative & spec, const llama_model * model,
                             llama_context_params & cparams) {
    if (!spec.draft.n_max_by_model || spec.draft.n_max == 0) {
        return;
    }

    // without that kernel a batch of 4 takes much longer than one of 3. with it, a further token takes 0.015 of a plain
    // one, unless it brings its own experts or passes through layers on the CPU
    const bool is_cheap =
        llama_model_n_expert(model) == 0 && llama_model_is_offloaded(model) && !takes_snapshots(spec, model, cparams);

    // never more than before, since the caller has set its limit on outputs by that
    spec.draft.n_max = std::min(spec.draft.n_max, !llama_model_has_few_tokens_kernel(model) ? 2
                                                  : is_cheap                                ? COMMON_MTP_DEPTH_MAX
                                                                                            : DEPTH_USUAL);

    cparams.n_rs_seq = spec.need_n_rs_seq();
}

int32_t common_mtp_depth_limit(const common_params_speculative & spec, int32_t n_slots, int32_t n_draft) {
    // an n-gram drafter beside the head has its own length
    const bool is_alone = std::all_of(spec.types.begin(), spec.types.end(), [](auto type) {
        return type == COMMON_SPECULATIVE_TYPE_NONE || type == COMMON_SPECULATIVE_TYPE_DRAFT_MTP;
    });

    return spec.draft.n_max_by_model && is_alone ? std::min(n_draft, std::max(DEPTH_USUAL, N_CHEAP / n_slots - 1))
                                                 : n_draft;
}

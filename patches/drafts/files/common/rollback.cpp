// how a context takes tokens back, if the user has not said

#include "../src/llama-few-tokens.h"
#include "common.h"
#include "mtp-depth.h"
#include "speculative.h"

#include <algorithm>

// up to this, a window needs no second state
static constexpr int32_t N_NARROW = 16;

// a checkpoint moves each state to the host and back, and after a rejected draft its first tokens are decoded again
static llama_replay_cost get_worthwhile_cost(const common_params_speculative & spec) {
    const auto & types = spec.types;

    // a draft model would need one in every round
    if (std::count(types.begin(), types.end(), COMMON_SPECULATIVE_TYPE_DRAFT_SIMPLE) > 0) {
        return LLAMA_REPLAY_COST_PORTABLE;
    }

    // n-gram drafts leave many plain tokens. a head has snapshots, which take fewer launches than the portable form
    return common_speculative_n_max(&spec) > 0 && spec.need_n_rs_seq() == 0 ? LLAMA_REPLAY_COST_SMALL : LLAMA_REPLAY_COST_FREE;
}

static llama_context * init_context(const common_params & params, llama_model * model, llama_context_params cparams, int32_t n_window) {
    const auto & spec = params.speculative;

    const bool is_chosen = !spec.gdn_auto || getenv("LLAMA_GDN_REPLAY") || getenv("LLAMA_RS_WINDOW");

    // a window would enlarge a smaller ubatch
    if (is_chosen || cparams.embeddings || n_window <= 0 || n_window >= (int64_t) std::min(cparams.n_batch, cparams.n_ubatch) ||
        llama_model_get_replay_cost(model, cparams.offload_kqv) > get_worthwhile_cost(spec)) {
        return llama_init_from_model_rs(model, cparams, spec.rs_mode());
    }

    cparams.n_rs_seq = n_window;

    return llama_init_from_model_rs(model, cparams, LLAMA_RS_MODE_REPLAY);
}

// each token of the window is run again in every decode: with AVX2, 4 of them cost nothing, 8 cost 2% and 16 cost 14%
// a draft model repays that in each round. n-gram drafts are rare, so on a CPU a long one gets a checkpoint instead
// on a GPU those steps are cheap, and a checkpoint takes longer than a round
static int32_t get_target_window(const common_params & params, const llama_model * model) {
    const auto & spec = params.speculative;

    const bool is_gpu = llama_model_is_offloaded(model) && !params.no_kv_offload;

    const int32_t n_draft = is_gpu ? common_speculative_n_max(&spec) : spec.has_dft() ? spec.draft.n_max : 0;

    return spec.rs_window >= 0 ? spec.rs_window : std::max<int32_t>({ 4, std::min(n_draft, N_NARROW), (int32_t) spec.need_n_rs_seq() });
}

std::function<llama_context *(llama_model *, llama_context_params)> common_target_init(const common_params & params) {
    return [&params](llama_model * model, llama_context_params cparams) {
        common_params chosen = params;

        common_mtp_depth_choose(chosen.speculative, model, cparams);

        return init_context(chosen, model, cparams, get_target_window(chosen, model));
    };
}

std::function<llama_context *(llama_model *, llama_context_params)> common_draft_init(const common_params & params) {
    return [&params](llama_model * model, llama_context_params cparams) {
        llama_context * ctx = init_context(params, model, cparams, common_speculative_n_max(&params.speculative) + 1);

        if (ctx && llama_get_rs_mode(ctx) == LLAMA_RS_MODE_SNAPSHOTS) {
            // the model cannot replay, so it keeps its checkpoints
            llama_free(ctx);
            ctx = llama_init_from_model_rs(model, cparams, LLAMA_RS_MODE_NONE);
        }

        return ctx;
    };
}

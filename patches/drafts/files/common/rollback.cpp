#include "rollback.h"

#include "../src/llama-few-tokens.h"
#include "log.h"
#include "mtp-depth.h"
#include "speculative.h"

#include <algorithm>
#include <cstring>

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
    return common_speculative_n_max(&spec) > 0 && spec.need_n_rs_seq() == 0 ? LLAMA_REPLAY_COST_SMALL
                                                                            : LLAMA_REPLAY_COST_FREE;
}

static llama_context * init_context(const common_params & params, llama_model * model, llama_context_params cparams,
                                    int32_t n_window) {
    const auto & spec = params.speculative;

    const bool is_chosen = !spec.gdn_auto || getenv("LLAMA_GDN_REPLAY") || getenv("LLAMA_RS_WINDOW");

    // a window would enlarge a smaller ubatch
    if (is_chosen || cparams.embeddings || n_window <= 0 ||
        n_window >= (int64_t) std::min(cparams.n_batch, cparams.n_ubatch) ||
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

    return spec.rs_window >= 0 ? spec.rs_window
                               : std::max<int32_t>({ 4, std::min(n_draft, N_NARROW), (int32_t) spec.need_n_rs_seq() });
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

bool common_params_is_cpu(const common_params & params) {
    std::vector<ggml_backend_dev_t> devices = params.devices;

    for (size_t i = 0; params.devices.empty() && i < ggml_backend_dev_count(); ++i) {
        devices.push_back(ggml_backend_dev_get(i));
    }

    return params.n_gpu_layers == 0 || std::all_of(devices.begin(), devices.end(), [](ggml_backend_dev_t dev) {
               return !dev || ggml_backend_dev_type(dev) == GGML_BACKEND_DEVICE_TYPE_ACCEL ||
                      strcmp(ggml_backend_reg_name(ggml_backend_dev_backend_reg(dev)), "CPU") == 0;
           });
}

// each token of the window takes a whole state. nobody asked for that, so it is not fitted, and takes no device memory
void common_add_draft_window(const common_params & params, llama_context_params & cparams) {
    const auto & spec = params.speculative;

    if (spec.rs_window < 0 && cparams.n_rs_seq == 0 && spec.draft.n_max <= 4 && common_params_is_cpu(params) &&
        std::count(spec.types.begin(), spec.types.end(), COMMON_SPECULATIVE_TYPE_DRAFT_SIMPLE) > 0) {
        cparams.n_rs_seq = spec.draft.n_max;
    }
}

int32_t common_context_limit_draft(const llama_context * ctx, int32_t n_draft) {
    return ctx && llama_get_rs_mode(ctx) >= LLAMA_RS_MODE_REPLAY ? std::min<int32_t>(n_draft, llama_n_rs_seq(ctx))
                                                                 : n_draft;
}

uint32_t common_params_speculative::need_n_rs_seq() const {
    if (rs_window >= 0) {
        return rs_window;
    }

    if (gdn_replay && common_speculative_n_max(this) == 0) {
        return 8;
    }

    bool needs_rs_seq = std::any_of(types.begin(), types.end(), [&](auto t) {
        return t == COMMON_SPECULATIVE_TYPE_DRAFT_MTP || t == COMMON_SPECULATIVE_TYPE_DRAFT_EAGLE3 ||
               t == COMMON_SPECULATIVE_TYPE_DRAFT_DFLASH || t == COMMON_SPECULATIVE_TYPE_DRAFT_DSPARK ||
               t == COMMON_SPECULATIVE_TYPE_DRAFT_DFLASH2 || t == COMMON_SPECULATIVE_TYPE_DRAFT_LILICORR;
    });

    const int32_t n_ngram = gdn_replay ? common_speculative_n_max(this) : 0;

    return std::max(n_ngram, needs_rs_seq ? draft.n_max : 0);
}

// the depth, given the names of the backends that the main model may be offloaded to
static int32_t common_speculative_default_n_max(const common_params_speculative & spec, int32_t n_gpu_layers,
                                                const std::vector<std::string> & backends) {
    bool mtp   = false;
    bool other = false; // another type that shares draft.n_max

    for (const auto type : spec.types) {
        const bool is_mtp = type == COMMON_SPECULATIVE_TYPE_DRAFT_MTP;

        mtp |= is_mtp;
        other |= !is_mtp && string_starts_with(common_speculative_type_to_str(type), "draft-");
    }

    const bool cuda = n_gpu_layers != 0 && std::count(backends.begin(), backends.end(), "CUDA") > 0;

    // speed-up at depth 1, 2, 3: 1.33, 1.34, 1.14 on an H200, but 1.20, 1.27, 1.31 on Metal
    return mtp && !other && cuda && !spec.draft.n_max_set && spec.draft.n_min <= 2 ? 2 : spec.draft.n_max;
}

static void common_params_default_draft_n_max(common_params & params) {
    // listing the devices can initialize them, so first see whether they matter
    if (common_speculative_default_n_max(params.speculative, params.n_gpu_layers, { "CUDA" }) ==
        params.speculative.draft.n_max) {
        return;
    }

    std::vector<ggml_backend_dev_t> devices = params.devices;

    for (size_t i = 0; params.devices.empty() && i < ggml_backend_dev_count(); ++i) {
        devices.push_back(ggml_backend_dev_get(i));
    }

    std::vector<std::string> backends;

    for (auto * dev : devices) {
        if (dev) {
            backends.push_back(ggml_backend_reg_name(ggml_backend_dev_backend_reg(dev)));
        }
    }

    if (common_speculative_default_n_max(params.speculative, params.n_gpu_layers, backends) !=
        params.speculative.draft.n_max) {
        params.speculative.draft.n_max          = COMMON_MTP_DEPTH_MAX;
        params.speculative.draft.n_max_by_model = true;
    }
}

// the window for a replay log would take too much memory in the snapshots that the context falls back to
static void common_params_check_replay(common_params & params) {
    if (params.speculative.gdn_replay &&
        (params.split_mode == LLAMA_SPLIT_MODE_TENSOR || ggml_backend_reg_by_name("OPENVINO"))) {
        LOG_WRN("%s: ignoring --gdn-replay, which does not work with tensor split or OpenVINO\n", __func__);
        params.speculative.gdn_replay = false;
    }
}

void common_params_settle_drafts(common_params & params) {
    common_params_default_draft_n_max(params);
    common_params_check_replay(params);
}

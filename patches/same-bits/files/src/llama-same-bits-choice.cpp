// decides whether a context has the same bits, or at least our products

#include "llama-same-bits.h"

#include "ggml-same-bits.h"

#include "llama-context.h"
#include "llama-few-tokens.h"
#include "llama-impl.h"
#include "llama-model.h"

#include <cstring>

static bool is_tuned(const ggml_tensor * weights) {
    const auto fn = (ggml_backend_same_bits_is_tuned_t) ggml_backend_reg_get_proc_address(
        ggml_backend_dev_backend_reg(ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU)),
        "ggml_backend_same_bits_is_tuned");

    return fn && fn(weights);
}

// each of these returns a cause, or null

static const char * why_impossible(const llama_model & model) {
    if (model.arch == LLM_ARCH_MINIMAX_M3 || model.arch == LLM_ARCH_GROK || llama_model_has_encoder(&model) ||
        !model.hparams.causal_attn) {
        return "this model attends in a way of its own";
    }

    return model.devices.empty() ? nullptr : "the model uses a device other than the CPU";
}

static const char * why_slower_weights(const llama_model & model) {
    size_t n_all   = 0;
    size_t n_plain = 0;

    for (const auto & [name, t] : model.tensors_by_name) {
        uint32_t il = 0;

        // a draft head has a context of its own, and never decides for the target
        const bool is_head = sscanf(name.c_str(), "blk.%u.", &il) == 1 && il >= model.hparams.n_layer();

        if (is_head || ggml_is_vector(t) || t->type == GGML_TYPE_I32 || (t == model.tok_embd && t != model.output)) {
            continue;
        }

        const bool is_plain = !t->buffer || ggml_backend_buffer_is_host(t->buffer);

        if (!is_tuned(t)) {
            return is_plain || strcmp(ggml_backend_buffer_name(t->buffer), "CPU_REPACK") == 0
                       ? "they would be slower without AVX2, or NEON with dotprod"
                       : "they would be slower with weights that are laid out for AMX or KleidiAI";
        }

        // BLAS multiplies no experts
        if (name.find("_exps") == std::string::npos) {
            n_all += ggml_nbytes(t);
            n_plain += is_plain ? ggml_nbytes(t) : 0;
        }
    }

    // it takes the large products, unless the weights are repacked
    if (ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_ACCEL) && n_plain > n_all / 10) {
        return "they would be slower than BLAS";
    }

    return nullptr;
}

static const char * why_slower_cache(const llama_model & model, const llama_context_params & params) {
    if (llm_arch_is_recurrent(model.arch)) {
        return nullptr;
    }

    for (const ggml_type type : { params.type_k, params.type_v }) {
        if (type != GGML_TYPE_F16 && type != GGML_TYPE_Q8_0 && type != GGML_TYPE_Q4_0) {
            return "they would be slower with a cache that is not F16, Q8_0 or Q4_0";
        }
    }

    return params.flash_attn_type == LLAMA_FLASH_ATTN_TYPE_DISABLED ? "they would be slower with flash attention off"
                                                                    : nullptr;
}

static const char * const TURNED_OFF = "they were turned off";

void llama_same_bits_choose(const llama_model & model, const llama_context_params & params, llama_cparams & cparams) {
    const char * env = getenv("LLAMA_SAME_BITS");

    const bool is_on  = env && strcmp(env, "1") == 0;
    const bool is_off = env && strcmp(env, "0") == 0;

    if (env && *env && !is_on && !is_off) {
        LLAMA_LOG_WARN("%s: ignoring LLAMA_SAME_BITS=%s, expected 0 or 1\n", __func__, env);
    }

    const bool has_state =
        !model.hparams.vocab_only && (llm_arch_is_recurrent(model.arch) || llm_arch_is_hybrid(model.arch) ||
                                      llm_arch_supports_rs_rollback(model.arch));

    const char * cause = is_off ? TURNED_OFF : why_impossible(model);

    if (!cause && !is_on) {
        cause = has_state ? why_slower_weights(model) : "a model without a recurrent state has them only on request";
        cause = cause ? cause : why_slower_cache(model, params);
    }

    cparams.same_bits       = !cause;
    cparams.same_bits_cause = cause;
    cparams.own_products    = is_on || (has_state && !is_off);
}

void llama_own_products_apply(ggml_cgraph * gf, ggml_backend_sched_t sched, ggml_backend_t backend_cpu) {
    for (int i = 0; i < ggml_graph_n_nodes(gf); ++i) {
        ggml_tensor * node = ggml_graph_node(gf, i);

        if (node->op != GGML_OP_MUL_MAT && node->op != GGML_OP_MUL_MAT_ID) {
            continue;
        }

        const ggml_tensor * weights = node->src[0];

        if (ggml_backend_sched_get_tensor_backend(sched, node) == backend_cpu && weights->buffer &&
            ggml_backend_buffer_get_usage(weights->buffer) == GGML_BACKEND_BUFFER_USAGE_WEIGHTS &&
            node->src[1]->type == GGML_TYPE_F32 && is_tuned(weights)) {
            node->flags |= GGML_TENSOR_FLAG_SAME_BITS;
        }
    }
}

bool llama_context::set_same_bits(bool value) {
    const char * cause = value ? why_impossible(model) : TURNED_OFF;

    sched_need_reserve |= cparams.same_bits != !cause || cparams.own_products != value;

    cparams.same_bits_cause = cause;
    cparams.own_products    = value;

    return cparams.same_bits = !cause;
}

bool llama_context::set_same_draft_bits(bool value) {
    value = value && llama_same_draft_bits_possible(model, cparams);

    sched_need_reserve |= value != cparams.same_draft_bits;

    return cparams.same_draft_bits = value;
}

bool llama_set_same_bits(llama_context * ctx, bool same_bits) {
    return ctx->set_same_bits(same_bits);
}

bool llama_get_same_bits(const llama_context * ctx) {
    return ctx->get_cparams().same_bits;
}

const char * llama_get_same_bits_cause(const llama_context * ctx) {
    return ctx->get_cparams().same_bits_cause;
}

bool llama_set_same_draft_bits(llama_context * ctx, bool same_bits) {
    return ctx->set_same_draft_bits(same_bits);
}

bool llama_get_same_draft_bits(const llama_context * ctx) {
    return ctx->get_cparams().same_draft_bits;
}

#include "llama-few-tokens.h"

#include "ggml-few-tokens.h"
#include "ggml-same-bits.h"

#include "llama-batch.h"
#include "llama-cparams.h"
#include "llama-model.h"

#include <algorithm>

// the GPU that has a tensor, or null
static ggml_backend_dev_t get_device(const llama_model & model, const ggml_tensor * t) {
    ggml_backend_buffer_type_t buft = t->buffer ? ggml_backend_buffer_get_type(t->buffer) : nullptr;

    for (const auto & device : model.devices) {
        if (ggml_backend_dev_buffer_type(device.dev) == buft) {
            return device.dev;
        }
    }

    return nullptr;
}

static ggml_few_tokens get_few_tokens(ggml_backend_dev_t dev, const ggml_tensor * t) {
    ggml_backend_reg_t reg = ggml_backend_dev_backend_reg(dev);

    const auto fn =
        reg ? (ggml_backend_few_tokens_t) ggml_backend_reg_get_proc_address(reg, "ggml_backend_few_tokens") : nullptr;

    return fn ? fn(dev, t) : GGML_FEW_TOKENS_NONE;
}

bool llama_model_is_offloaded(const llama_model * model) {
    return !model->devices.empty() && model->n_gpu_layers() > model->hparams.n_layer_all &&
           !model->has_tensor_overrides();
}

bool llama_model_has_few_tokens_kernel(const llama_model * model) {
    size_t size_fast = 0;
    size_t size_slow = 0;

    for (const auto & [_, t] : model->tensors_by_name) {
        if (ggml_backend_dev_t dev = get_device(*model, t); dev && ggml_n_dims(t) == 2) {
            (get_few_tokens(dev, t) == GGML_FEW_TOKENS_FAST ? size_fast : size_slow) += ggml_nbytes(t);
        }
    }

    return size_fast > 3 * size_slow;
}

bool llama_same_draft_bits_possible(const llama_model & model, const llama_cparams & cparams) {
    const auto & hp = model.hparams;

    // these choose their cells, or their kernel for attention, by the batch
    const bool is_other =
        hp.is_mla() || hp.is_swa_any() || hp.indexer_top_k > 0 || llama_model_has_encoder(&model) || !hp.causal_attn;

    if (is_other || !llama_model_is_offloaded(&model) || !cparams.offload_kqv ||
        !(cparams.flash_attn || llm_arch_is_recurrent(model.arch))) {
        return false;
    }

    return model.split_mode() != LLAMA_SPLIT_MODE_TENSOR &&
           std::all_of(model.tensors_by_name.begin(), model.tensors_by_name.end(), [&](const auto & named) {
               const ggml_tensor * t = named.second;

               ggml_backend_dev_t dev = get_device(model, t);

               const bool is_experts = hp.n_expert > 1 && t->ne[2] == hp.n_expert;

               return !dev ||
                      (get_few_tokens(dev, t) != GGML_FEW_TOKENS_NONE && (!is_experts || ggml_is_quantized(t->type)));
           });
}

void llama_same_draft_bits_apply(ggml_cgraph * gf, const llama_ubatch & ubatch) {
    for (int i = 0; i < ggml_graph_n_nodes(gf) && ubatch.n_tokens <= GGML_FEW_TOKENS && ubatch.n_seqs_unq == 1; ++i) {
        ggml_graph_node(gf, i)->flags |= GGML_TENSOR_FLAG_SAME_BITS;
    }
}

#include "draft-bits.h"

#include "../src/llama-few-tokens.h"
#include "ggml-few-tokens.h"
#include "log.h"
#include "speculative.h"

#include <algorithm>

// attention pads its cells to a multiple of this, and shares them out by their padded number
static constexpr int32_t N_PADDED = 256;

// a model that drafts verifies a batch in every round, and such a batch takes no longer with the same bits. n-gram
// drafts leave many plain tokens, which can take longer, and their long drafts would be cut
static bool is_free(const common_params & params, const llama_model * model) {
    const auto & spec = params.speculative;

    // a plain token would convert all of a quantized cache. a callback would see the trial's tokens
    if (ggml_is_quantized(params.cache_type_k) || ggml_is_quantized(params.cache_type_v) || params.cb_eval) {
        return false;
    }

    const auto is_ngram = [](auto type) { return string_starts_with(common_speculative_type_to_str(type), "ngram"); };

    const int32_t n_draft = common_speculative_n_max(&spec);

    // without the kernel for a few tokens, more than 4 read the weights twice
    return n_draft > 0 && n_draft < (llama_model_has_few_tokens_kernel(model) ? GGML_FEW_TOKENS : 4) &&
           std::none_of(spec.types.begin(), spec.types.end(), is_ngram);
}

// the logits of a few tokens after a prompt, in batches of n. empty on failure
static std::vector<float> decode_few(llama_context * ctx, int32_t n_tokens, int32_t n) {
    const llama_model * model = llama_get_model(ctx);

    const int32_t n_vocab  = llama_vocab_n_tokens(llama_model_get_vocab(model));
    const int32_t n_prompt = (int32_t) llama_n_ctx_seq(ctx) >= 2 * N_PADDED ? N_PADDED : N_PADDED / 2;

    std::vector<float> res;
    std::vector<float> zeros;

    common_batch batch(ctx);

    for (int32_t pos = 0; pos < n_prompt + n_tokens; pos += batch.size()) {
        const bool is_prompt = pos < n_prompt;

        batch.clear();

        while (batch.size() < (is_prompt ? std::min<int32_t>(llama_n_batch(ctx), n_prompt - pos) : n)) {
            batch.add((pos + batch.size()) * 7919 % n_vocab, pos + batch.size(), 0, !is_prompt);
        }

        common_batch_set_zero_state(batch, model, zeros);

        if (llama_process(ctx, LLAMA_PROCESS_TYPE_DECODE, batch.get()) != 0) {
            res.clear();
            break;
        }

        for (int32_t i = 0; i < n && !is_prompt; ++i) {
            if (const float * kept = llama_get_sampled_logits_ith(ctx, i)) {
                // a sampler on the device leaves only some, in any order
                const auto first = res.insert(res.end(), kept, kept + llama_get_sampled_logits_count_ith(ctx, i));

                std::sort(first, res.end());
            } else if (const float * logits = llama_get_logits_ith(ctx, i)) {
                res.insert(res.end(), logits, logits + n_vocab);
            }
        }
    }

    llama_synchronize(ctx);
    llama_memory_clear(llama_get_memory(ctx), true);
    llama_perf_context_reset(ctx);

    return res;
}

// the promise rests on kernels that are chosen by card and format, so it is tried on the ones at hand
static bool is_kept(const common_params & params, llama_context * ctx) {
    const int32_t n_widest = std::min<int32_t>({
        GGML_FEW_TOKENS,
        common_speculative_n_max(&params.speculative) + 1,
        (int32_t) llama_n_ubatch(ctx),
        params.n_outputs_max > 0 ? params.n_outputs_max : INT32_MAX,
        params.sampling.backend_sampling ? params.n_outputs_max_per_seq : INT32_MAX,
    });

    const std::vector<float> plain = n_widest > 1 ? decode_few(ctx, n_widest, 1) : std::vector<float>();

    for (int32_t n = 2; n <= n_widest; ++n) {
        const std::vector<float> drafted = decode_few(ctx, n, n);

        if (drafted.empty() || drafted.size() > plain.size() ||
            !std::equal(drafted.begin(), drafted.end(), plain.begin())) {
            return false;
        }
    }

    return true;
}

bool common_set_same_bits(const common_params & params, llama_context * ctx) {
    if (params.same_bits >= 0 && llama_set_same_bits(ctx, params.same_bits) == (bool) params.same_bits) {
        return true;
    }

    const bool is_asked = params.same_bits > 0;

    if (params.embedding || !(is_asked || is_free(params, llama_get_model(ctx))) ||
        !llama_set_same_draft_bits(ctx, true)) {
        return !is_asked;
    }

    if (!is_kept(params, ctx)) {
        LOG_WRN(
            "%s: on this GPU, drafts round otherwise than plain tokens even with --same-bits, so they can change the text\n",
            __func__);

        llama_set_same_draft_bits(ctx, false);

        return !is_asked;
    }

    return true;
}

int32_t common_same_bits_limit_draft(const llama_context * ctx, int32_t n_cells, int32_t n_draft) {
    return llama_get_same_draft_bits(ctx)
               ? std::min({ n_draft, GGML_FEW_TOKENS - 1, N_PADDED - 1 - n_cells % N_PADDED })
               : n_draft;
}

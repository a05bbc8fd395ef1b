#pragma once

// how version 2 of the notes named what computed a slot file. it is only read

#include "server-slot-notes.h"

#include "../../src/llama-model-identity.h"

struct server_slot_origin_v2 {
    std::string settings;

    // about this much was read, in blocks from all over each tensor
    static constexpr size_t size_read  = 1024 * 1024 * 1024;
    static constexpr size_t size_block = 64 * 1024;

    static constexpr uint64_t size_projector = UINT64_C(4) * size_read;

    uint64_t size_model = 0;

    server_slot_origin_v2() = default;

    server_slot_origin_v2(const common_params & params, const llama_model * model, uint64_t sum) :
        size_model(llama_model_size(model)) {
        std::string text =
            string_format("%d %g %g %g %g %g %g %d", (int) params.rope_scaling_type, params.rope_freq_base,
                          params.rope_freq_scale, params.yarn_ext_factor, params.yarn_attn_factor,
                          params.yarn_beta_fast, params.yarn_beta_slow, params.yarn_orig_ctx);

        for (int32_t i = 0; i < llama_model_meta_count(model); ++i) {
            char key[256];
            char val[256];

            if (llama_model_meta_key_by_index(model, i, key, sizeof(key)) > 0 && strstr(key, ".rope.") &&
                llama_model_meta_val_str_by_index(model, i, val, sizeof(val)) > 0) {
                sum += server_slot_sum::of(std::string(key) + "=" + val);
            }
        }

        for (const auto & kv : params.kv_overrides) {
            if (kv.key[0] && !string_starts_with(kv.key, "tokenizer.") && !string_starts_with(kv.key, "general.") &&
                !strstr(kv.key, ".context_length")) {
                sum +=
                    server_slot_sum::of(std::string(kv.key) + "=" +
                                        (kv.tag == LLAMA_KV_OVERRIDE_TYPE_INT     ? std::to_string(kv.val_i64)
                                         : kv.tag == LLAMA_KV_OVERRIDE_TYPE_FLOAT ? string_format("%.17g", kv.val_f64)
                                         : kv.tag == LLAMA_KV_OVERRIDE_TYPE_BOOL  ? std::to_string(kv.val_bool)
                                                                                  : std::string(kv.val_str)));
            }
        }

        if (!params.control_vectors.empty()) {
            text += string_format(" %d %d", params.control_vector_layer_start, params.control_vector_layer_end);
        }

        settings = std::to_string(server_slot_sum::of(text, sum));
    }

    static std::string sum_weights(const llama_identity & identity, uint64_t size) {
        uint64_t res = 0;

        for (const auto & t : identity.get_tensors()) {
            uint64_t sum = server_slot_sum::of(t.name);

            for (size_t i = 0; i < t.size; i += size_block * (1 + size / size_read)) {
                identity.read(t, i, std::min(size_block, t.size - i),
                              [&](const void * data, size_t n) { sum = XXH3_64bits_withSeed(data, n, sum); });
            }

            res += sum;
        }

        return std::to_string(res);
    }
};

// model: deepseek4-moe

#include "helpers.h"

struct case_dsv4_shared_quantized : arch_test {
    case_dsv4_shared_quantized() : arch_test(TEST_GROUP_RS, "deepseek4", "dsv4-shared-quantized",
            "write shared tokens to all their streams with one op") {
        opts.fa     = LLAMA_FLASH_ATTN_TYPE_ENABLED;
        opts.type_k = GGML_TYPE_Q8_0;
        opts.type_v = GGML_TYPE_Q8_0;
    }

    case_result check(const ctx_trial & t) const override {
        CTX_REQUIRE(decode_spans(t, { { 0, 0, 5, { 0, 1 } } }) == 0, "the decode failed");

        CTX_STEP(seqs_end_at(t, { 4, 4 }));
        const llama_token token = gen_token(t.n_vocab, 0, 5);
        CTX_REQUIRE(decode_one(t.ctx, token, 5, 1), "seq 1 cannot continue");
        return case_result::pass();
    }
};

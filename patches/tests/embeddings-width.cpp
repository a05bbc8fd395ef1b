// model: qwen4exp-moe

#include "helpers.h"

struct case_embeddings_width : arch_test {
    case_embeddings_width() : arch_test(TEST_GROUP_RS, "qwen4exp", "embeddings-width",
            "pad embeddings that are narrower than n_embd_out") {}

    case_result check(const ctx_trial & t) const override {
        CTX_REQUIRE(embed_spans(t, { { 0, 0, 3, { 0 } } }) == 0, "the decode failed");

        CTX_STEP(seqs_end_at(t, { 2 }));
        return continues_like_fresh(t, 0, 0, { { 0, 3 } });
    }
};

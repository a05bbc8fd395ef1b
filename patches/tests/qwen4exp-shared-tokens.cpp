// model: qwen4exp-moe

#include "helpers.h"

struct case_qwen4exp_shared_tokens : arch_test {
    case_qwen4exp_shared_tokens() : arch_test(TEST_GROUP_RS, "qwen4exp", "qwen4exp-shared-tokens",
            "accept tokens that several sequences share") {
        opts.kv_unified = 1;
    }

    case_result check(const ctx_trial & t) const override {
        CTX_STEP(decode_ranges(t, 0, { { 0, 21 } }));
        CTX_STEP(copy_by_state(t, 0, 2));
        CTX_REQUIRE(decode_spans(t, { { 0, 21, 26, { 0, 2 } } }) == 0, "the decode failed");

        CTX_STEP(seqs_end_at(t, { 25, -1, 25 }));
        return continues_like_fresh(t, 2, 0, { { 0, 21 }, { 21, 26 } });
    }
};

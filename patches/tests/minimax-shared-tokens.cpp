// model: minimax-01-moe

#include "helpers.h"

struct case_minimax_shared_tokens : arch_test {
    case_minimax_shared_tokens() : arch_test(TEST_GROUP_RS, "minimax-01", "minimax-shared-tokens",
            "index the decay inputs by sequence set") {
        opts.kv_unified = 1;
    }

    case_result check(const ctx_trial & t) const override {
        CTX_REQUIRE(decode_spans(t, { { 0, 0, 3, { 0, 1 } }, { 2, 0, 3, { 2 } } }) == 0, "the decode failed");

        CTX_STEP(seqs_end_at(t, { 2, 2, 2 }));
        return continues_like_fresh(t, 2, 2, { { 0, 3 } });
    }
};

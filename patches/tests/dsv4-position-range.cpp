// model: deepseek4-moe

#include "helpers.h"

struct case_dsv4_position_range : arch_test {
    case_dsv4_position_range() : arch_test(TEST_GROUP_RS, "deepseek4", "dsv4-position-range",
            "refuse positions that the compressed caches do not cover") {}

    case_result check(const ctx_trial & t) const override {
        CTX_STEP(decode_ranges(t, 1, { { 0, 90 } }));
        CTX_REQUIRE(!decode_gen(t.ctx, t.n_vocab, 0, 1024, 1033), "the decode of seq 0 was not refused");

        CTX_STEP(seqs_end_at(t, { -1, 89 }));
        return continues_like_fresh(t, 0, 0, {});
    }
};

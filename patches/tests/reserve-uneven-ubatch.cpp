// model: kimi-linear-moe

#include "helpers.h"

struct case_reserve_uneven_ubatch : arch_test {
    case_reserve_uneven_ubatch() : arch_test(TEST_GROUP_RS, "kimi-linear", "reserve-uneven-ubatch",
            "reserve a whole number of tokens per stream") {
        opts.n_ctx     = 768;
        opts.n_seq_max = 3;
    }

    case_result check(const ctx_trial & t) const override {
        CTX_STEP(decode_ranges(t, 0, { { 0, 9 } }));

        CTX_STEP(seqs_end_at(t, { 8 }));
        return continues_like_fresh(t, 0, 0, { { 0, 9 } });
    }
};

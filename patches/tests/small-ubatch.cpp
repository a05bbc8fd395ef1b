// model: lfm3-dense

#include "helpers.h"

struct case_small_ubatch : arch_test {
    case_small_ubatch() : arch_test(TEST_GROUP_RS, "lfm3", "small-ubatch",
            "make room in the ubatch for the rollback window") {
        opts.n_ubatch = 4;
        opts.n_rs_seq = 4;
    }

    case_result check(const ctx_trial & t) const override {
        CTX_STEP(decode_ranges(t, 0, { { 0, 9 } }));

        CTX_STEP(seqs_end_at(t, { 8 }));
        return continues_like_fresh(t, 0, 0, { { 0, 9 } });
    }
};

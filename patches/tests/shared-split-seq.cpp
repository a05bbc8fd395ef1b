// model: lfm3-dense

#include "helpers.h"

struct case_shared_split_seq : arch_test {
    case_shared_split_seq() : arch_test(TEST_GROUP_RS, "lfm3", "shared-split-seq",
            "keep one sequence set in a split_seq ubatch") {
        opts.kv_unified = 1;
    }

    case_result check(const ctx_trial & t) const override {
        CTX_REQUIRE(embed_spans(t, { { 0, 0, 3, { 0, 1 } }, { 0, 3, 5, { 1 } } }) == 0, "the decode failed");

        CTX_STEP(seqs_end_at(t, { 2, 4 }));
        return continues_like_fresh(t, 0, 0, { { 0, 3 } });
    }
};

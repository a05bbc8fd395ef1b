// model: lfm3-dense

#include "helpers.h"

struct case_shared_token_order : arch_test {
    case_shared_token_order() : arch_test(TEST_GROUP_RS, "lfm3", "shared-token-order",
            "sort the sequence ids of a token") {
        opts.n_rs_seq   = 4;
        opts.kv_unified = 1;
    }

    case_result check(const ctx_trial & t) const override {
        CTX_STEP(decode_ranges(t, 0, { { 0, 9 }, { 9, 14 } }));
        CTX_REQUIRE(llama_memory_seq_rm(t.mem, 0, 11, -1), "the rollback of seq 0 failed");
        CTX_STEP(copy_by_state(t, 0, 1));
        CTX_REQUIRE(decode_spans(t, { { 0, 11, 12, { 0, 1 } } }) == 0, "the decode failed");

        CTX_STEP(seqs_end_at(t, { 11, 11 }));
        return continues_like_fresh(t, 0, 0, { { 0, 9 }, { 9, 11 }, { 11, 12 } });
    }
};

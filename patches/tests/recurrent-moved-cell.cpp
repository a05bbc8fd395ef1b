// model: lfm3-dense

#include "helpers.h"

struct case_recurrent_moved_cell : arch_test {
    case_recurrent_moved_cell() : arch_test(TEST_GROUP_RS, "lfm3", "recurrent-moved-cell",
            "move the rollback snapshots with their cell") {
        opts.n_rs_seq = 4;
    }

    case_result check(const ctx_trial & t) const override {
        CTX_STEP(decode_ranges(t, 0, { { 0, 9 }, { 9, 13 } }));
        CTX_STEP(decode_ranges(t, 2, { { 0, 9 }, { 9, 13 } }));
        CTX_STEP(decode_ranges(t, 1, { { 0, 9 }, { 9, 13 } }));
        CTX_REQUIRE(decode_spans(t, { { 0, 13, 14, { 0 } }, { 1, 13, 14, { 1 } } }) == 0, "the decode failed");
        CTX_REQUIRE(llama_memory_seq_rm(t.mem, 2, 11, -1), "the rollback of seq 2 failed");

        CTX_STEP(seqs_end_at(t, { 13, 13, 10 }));
        return continues_like_fresh(t, 2, 2, { { 0, 9 }, { 9, 11 } });
    }
};

// model: qwen35-dense

#include "helpers.h"

struct case_recurrent_rewind_positions : arch_test {
    case_recurrent_rewind_positions() : arch_test(TEST_GROUP_RS, "qwen35", "recurrent-rewind-positions",
            "roll back only over consecutive positions") {
        opts.n_rs_seq = 4;
    }

    case_result check(const ctx_trial & t) const override {
        CTX_STEP(decode_ranges(t, 0, { { 0, 9 } }));
        CTX_REQUIRE(decode_spans(t, { { 0, 9, 12, { 0 } }, { 0, 13, 14, { 0 } } }) == 0, "the decode failed");
        CTX_REQUIRE(!llama_memory_seq_rm(t.mem, 0, 12, -1), "the rollback of seq 0 was not refused");

        CTX_STEP(seqs_end_at(t, { 13 }));
        return continues_like_fresh(t, 0, 0, { { 0, 9 }, { 9, 12 }, { 13, 14 } });
    }
};

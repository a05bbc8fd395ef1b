// model: lfm3-dense

#include "helpers.h"

struct case_recurrent_stale_rewind : arch_test {
    case_recurrent_stale_rewind() : arch_test(TEST_GROUP_RS, "lfm3", "recurrent-stale-rewind",
            "drop a pending rollback with its sequence") {
        opts.n_rs_seq   = 4;
        opts.kv_unified = 1;
    }

    case_result check(const ctx_trial & t) const override {
        CTX_STEP(decode_ranges(t, 0, { { 0, 8 } }));
        CTX_STEP(decode_ranges(t, 1, { { 0, 8 }, { 8, 12 } }));
        CTX_REQUIRE(llama_memory_seq_rm(t.mem, 1, 10, -1), "the rollback of seq 1 failed");
        llama_memory_seq_keep(t.mem, 0);

        CTX_STEP(seqs_end_at(t, { 7, -1 }));
        return continues_like_fresh(t, 1, 1, {});
    }
};

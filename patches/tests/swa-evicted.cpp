// model: gemma3-dense

#include "helpers.h"

struct case_swa_evicted : arch_test {
    case_swa_evicted() : arch_test(TEST_GROUP_STATE, "gemma3", "swa-evicted",
            "refuse to go back into evicted SWA cells") {
        opts.n_ctx = 2048;
    }

    case_result check(const ctx_trial & t) const override {
        CTX_STEP(decode_ranges(t, 0, { { 0, 300 } }));
        CTX_REQUIRE(!llama_memory_seq_rm(t.mem, 0, 30, -1), "the rollback of seq 0 was not refused");

        CTX_STEP(seqs_end_at(t, { 299 }));
        return continues_like_fresh(t, 0, 0, { { 0, 300 } });
    }
};

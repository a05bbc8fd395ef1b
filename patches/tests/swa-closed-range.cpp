// model: gemma3-dense

#include "helpers.h"

struct case_swa_closed_range : arch_test {
    case_swa_closed_range() : arch_test(TEST_GROUP_STATE, "gemma3", "swa-closed-range",
            "check the SWA window for any range that takes the last token") {}

    case_result check(const ctx_trial & t) const override {
        CTX_STEP(decode_ranges(t, 0, { { 0, 60 } }));
        CTX_STEP(copy_by_state(t, 0, 1));
        CTX_REQUIRE(!llama_memory_seq_rm(t.mem, 1, 57, 70), "removing [57, 70) of seq 1 was not refused");

        CTX_STEP(seqs_end_at(t, { 59, 59 }));
        return continues_like_fresh(t, 1, 0, { { 0, 60 } });
    }
};

// model: deepseek4-moe

#include "helpers.h"

struct case_dsv4_pending_copy : arch_test {
    case_dsv4_pending_copy() : arch_test(TEST_GROUP_RS, "deepseek4", "dsv4-pending-copy",
            "do not clear data that a pending copy reads") {}

    case_result check(const ctx_trial & t) const override {
        CTX_STEP(decode_ranges(t, 0, { { 0, 9 } }));
        llama_memory_seq_cp(t.mem, 0, 1, -1, -1);
        CTX_REQUIRE(llama_memory_seq_rm(t.mem, 0, -1, -1), "removing seq 0 failed");

        CTX_STEP(seqs_end_at(t, { -1, 8 }));
        return continues_like_fresh(t, 1, 0, { { 0, 9 } });
    }
};

// model: llama-dense

#include "helpers.h"

struct case_device_restore_stale : arch_test {
    case_device_restore_stale() : arch_test(TEST_GROUP_STATE, "llama", "device-restore-stale",
            "refuse an on-device state that is stale or damaged") {}

    case_result check(const ctx_trial & t) const override {
        CTX_STEP(decode_ranges(t, 0, { { 0, 9 } }));

        std::vector<uint8_t> state_first;
        CTX_REQUIRE(get_seq_state(t.ctx, 0, LLAMA_STATE_SEQ_FLAGS_ON_DEVICE, state_first), "saving seq 0 failed");
        CTX_REQUIRE(llama_memory_seq_rm(t.mem, 0, -1, -1), "removing seq 0 failed");
        CTX_STEP(decode_ranges(t, 0, { { 0, 9 } }));

        std::vector<uint8_t> state_second;
        CTX_REQUIRE(get_seq_state(t.ctx, 0, LLAMA_STATE_SEQ_FLAGS_ON_DEVICE, state_second), "saving seq 0 failed");
        CTX_REQUIRE(!set_seq_state(t.ctx, 1, LLAMA_STATE_SEQ_FLAGS_ON_DEVICE, state_first), "restoring into seq 1 was not refused");

        CTX_STEP(seqs_end_at(t, { 8, -1 }));
        return continues_like_fresh(t, 1, 1, {});
    }
};

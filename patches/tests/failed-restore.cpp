// model: llama-dense

#include "helpers.h"

struct case_failed_restore : arch_test {
    case_failed_restore() : arch_test(TEST_GROUP_STATE, "llama", "failed-restore",
            "leave the destination of a failed restore empty") {}

    case_result check(const ctx_trial & t) const override {
        CTX_STEP(decode_ranges(t, 0, { { 0, 9 }, { 9, 14 } }));
        CTX_REQUIRE(llama_memory_seq_rm(t.mem, 0, 12, -1), "the rollback of seq 0 failed");

        std::vector<uint8_t> state;
        CTX_REQUIRE(get_seq_state(t.ctx, 0, LLAMA_STATE_SEQ_FLAGS_ON_DEVICE, state), "saving seq 0 failed");
        CTX_REQUIRE(set_seq_state(t.ctx, 1, LLAMA_STATE_SEQ_FLAGS_ON_DEVICE, state), "restoring into seq 1 failed");
        CTX_REQUIRE(decode_spans(t, { { 0, 12, 14, { 1 } } }) == 0, "the decode failed");
        CTX_REQUIRE(!llama_state_seq_set_data_ext(t.ctx, state.data(), 0, 1, LLAMA_STATE_SEQ_FLAGS_ON_DEVICE), "restoring a truncated state into seq 1 was not refused");

        CTX_STEP(seqs_end_at(t, { 11, -1 }));
        return continues_like_fresh(t, 1, 1, {});
    }
};

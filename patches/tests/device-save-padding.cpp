// model: llama-dense

#include "helpers.h"

struct case_device_save_padding : arch_test {
    case_device_save_padding() : arch_test(TEST_GROUP_STATE, "llama", "device-save-padding",
            "size the device state buffer with its padding") {
        opts.kv_unified = 1;
    }

    case_result check(const ctx_trial & t) const override {
        CTX_STEP(decode_ranges(t, 1, { { 0, 8 } }));

        std::vector<uint8_t> state;
        CTX_REQUIRE(get_seq_state(t.ctx, 1, LLAMA_STATE_SEQ_FLAGS_ON_DEVICE, state), "saving seq 1 failed");
        CTX_REQUIRE(llama_memory_seq_rm(t.mem, 1, -1, -1), "removing seq 1 failed");
        CTX_STEP(decode_ranges(t, 1, { { 0, 1 } }));
        CTX_STEP(decode_ranges(t, 0, { { 0, 1 } }));
        CTX_STEP(decode_ranges(t, 1, { { 1, 3 } }));
        CTX_STEP(decode_ranges(t, 0, { { 1, 2 } }));
        CTX_STEP(decode_ranges(t, 1, { { 3, 8 } }));
        CTX_REQUIRE(get_seq_state(t.ctx, 1, LLAMA_STATE_SEQ_FLAGS_ON_DEVICE, state), "saving seq 1 failed");

        CTX_STEP(seqs_end_at(t, { 1, 7 }));
        return continues_like_fresh(t, 1, 1, { { 0, 1 }, { 1, 3 }, { 3, 8 } });
    }
};

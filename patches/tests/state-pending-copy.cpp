// model: llama-dense

#include "helpers.h"

struct case_state_pending_copy : arch_test {
    case_state_pending_copy() : arch_test(TEST_GROUP_STATE, "llama", "state-pending-copy",
            "finish pending copies before a save or a restore") {}

    case_result check(const ctx_trial & t) const override {
        CTX_STEP(decode_ranges(t, 0, { { 0, 9 } }));
        llama_memory_seq_cp(t.mem, 0, 1, -1, -1);
        CTX_STEP(copy_by_state(t, 1, 2));

        CTX_STEP(seqs_end_at(t, { 8, 8, 8 }));
        return continues_like_fresh(t, 2, 0, { { 0, 9 } });
    }
};

// model: llama-dense

#include "helpers.h"

struct case_fork_range : arch_test {
    case_fork_range() : arch_test(TEST_GROUP_STATE, "llama", "fork-range",
            "honour the range of seq_cp, or copy nothing") {}

    case_result check(const ctx_trial & t) const override {
        CTX_STEP(decode_ranges(t, 0, { { 0, 32 } }));
        llama_memory_seq_cp(t.mem, 0, 1, 0, 16);

        CTX_STEP(seqs_end_at(t, { 31, 15 }));
        return continues_like_fresh(t, 1, 0, { { 0, 16 } });
    }
};

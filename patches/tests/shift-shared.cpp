// model: lfm3-dense

#include "helpers.h"

struct case_shift_shared : arch_test {
    case_shift_shared() : arch_test(TEST_GROUP_RS, "lfm3", "shift-shared",
            "refuse to shift cells that another sequence shares") {}

    case_result check(const ctx_trial & t) const override {
        CTX_STEP(decode_ranges(t, 0, { { 0, 5 } }));
        llama_memory_seq_cp(t.mem, 0, 1, -1, -1);
        llama_memory_seq_add(t.mem, 0, 2, -1, 3);

        CTX_STEP(seqs_end_at(t, { 4, 4 }));
        return continues_like_fresh(t, 0, 0, { { 0, 5 } });
    }
};

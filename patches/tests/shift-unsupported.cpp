// model: qwen35-dense

#include "helpers.h"

struct case_shift_unsupported : arch_test {
    case_shift_unsupported() : arch_test(TEST_GROUP_RS, "qwen35", "shift-unsupported",
            "refuse to shift a memory that cannot shift") {}

    case_result check(const ctx_trial & t) const override {
        CTX_STEP(decode_ranges(t, 0, { { 0, 5 } }));
        llama_memory_seq_add(t.mem, 0, 2, -1, -1);

        CTX_STEP(seqs_end_at(t, { 4 }));
        return continues_like_fresh(t, 0, 0, { { 0, 5 } });
    }
};

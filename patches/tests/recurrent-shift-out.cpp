// model: lfm3-dense

#include "helpers.h"

struct case_recurrent_shift_out : arch_test {
    case_recurrent_shift_out() : arch_test(TEST_GROUP_RS, "lfm3", "recurrent-shift-out",
            "remove a recurrent state that is shifted below position 0") {}

    case_result check(const ctx_trial & t) const override {
        CTX_STEP(decode_ranges(t, 0, { { 0, 3 } }));
        llama_memory_seq_add(t.mem, 0, 0, -1, -5);

        CTX_STEP(seqs_end_at(t, { -1 }));
        return continues_like_fresh(t, 0, 0, {});
    }
};

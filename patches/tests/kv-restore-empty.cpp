// model: llama-dense

#include "helpers.h"

struct case_kv_restore_empty : arch_test {
    case_kv_restore_empty() : arch_test(TEST_GROUP_STATE, "llama", "kv-restore-empty",
            "let an empty state replace a sequence") {}

    case_result check(const ctx_trial & t) const override {
        CTX_STEP(decode_ranges(t, 0, { { 0, 9 } }));
        CTX_STEP(copy_by_state(t, 1, 0));

        CTX_STEP(seqs_end_at(t, { -1, -1 }));
        return continues_like_fresh(t, 0, 0, {});
    }
};

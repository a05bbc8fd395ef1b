// model: llama-dense

#include "helpers.h"

struct case_kv_keep_streams : arch_test {
    case_kv_keep_streams() : arch_test(TEST_GROUP_STATE, "llama", "kv-keep-streams",
            "make seq_keep empty the other streams") {}

    case_result check(const ctx_trial & t) const override {
        CTX_STEP(decode_ranges(t, 0, { { 0, 8 } }));
        CTX_STEP(decode_ranges(t, 1, { { 0, 8 } }));
        llama_memory_seq_keep(t.mem, 0);

        CTX_STEP(seqs_end_at(t, { 7, -1 }));
        return continues_like_fresh(t, 0, 0, { { 0, 8 } });
    }
};

// model: llama-dense

#include "helpers.h"

struct case_kv_shared_streams : arch_test {
    case_kv_shared_streams() : arch_test(TEST_GROUP_STATE, "llama", "kv-shared-streams",
            "refuse a token that belongs to several streams") {}

    case_result check(const ctx_trial & t) const override {
        CTX_STEP(decode_ranges(t, 0, { { 0, 2 } }));
        llama_memory_seq_cp(t.mem, 0, 1, -1, -1);
        CTX_REQUIRE(embed_spans(t, { { 0, 2, 4, { 0, 1 } } }) != 0, "the batch was not refused");

        CTX_STEP(seqs_end_at(t, { 1, 1 }));
        return continues_like_fresh(t, 1, 0, { { 0, 2 } });
    }
};

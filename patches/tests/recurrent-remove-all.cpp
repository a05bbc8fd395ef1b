// model: lfm3-dense

#include "helpers.h"

struct case_recurrent_remove_all : arch_test {
    case_recurrent_remove_all() : arch_test(TEST_GROUP_RS, "lfm3", "recurrent-remove-all",
            "let seq_rm remove all recurrent sequences") {
        opts.n_rs_seq = 4;
    }

    case_result check(const ctx_trial & t) const override {
        CTX_REQUIRE(decode_spans(t, { { 0, 0, 9, { 0 } }, { 1, 0, 9, { 1 } } }) == 0, "the decode failed");
        CTX_STEP(decode_ranges(t, 1, { { 9, 13 } }));
        CTX_REQUIRE(llama_memory_seq_rm(t.mem, 1, 11, -1), "the rollback of seq 1 failed");
        CTX_REQUIRE(llama_memory_seq_rm(t.mem, -1, -1, -1), "removing all seqs failed");

        CTX_STEP(seqs_end_at(t, { -1, -1 }));
        return continues_like_fresh(t, 1, 1, {});
    }
};
